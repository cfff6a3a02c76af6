"""Outside programs: the one on PATH, or else a pinned build from conda-forge in the user's cache."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import platformdirs

from labctl.core.errors import LabError

# Each program's package and version.
_PACKAGES = {"llama-server": ("llama.cpp", "9222")}


def cache_folder() -> Path:
    return Path(os.environ.get("LABCTL_CACHE") or platformdirs.user_cache_dir("labctl")).absolute()


def find(program: str, say: Callable[[str], None], variant: str = "") -> Path:
    """`variant` keeps apart builds that suit different hardware, should one home serve several machines."""
    if found := shutil.which(program):
        return Path(found)
    import filelock

    package, version = _PACKAGES[program]
    prefix = cache_folder() / "programs" / "-".join(filter(None, (package, version, variant)))
    installed = prefix / ".installed"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{prefix}.lock"):
        if not installed.exists():
            say(f"{program} is not on PATH: installing {package} {version} from conda-forge into {prefix}")
            shutil.rmtree(prefix, ignore_errors=True)
            try:
                _install(f"{package}=={version}", prefix)
            except Exception as error:  # rattler's errors share no base class.
                raise LabError(f"cannot install {package}: {error}; put {program} on PATH instead") from error
            installed.touch()
    return prefix / "bin" / program


def _install(requirement: str, prefix: Path) -> None:
    import asyncio

    import rattler

    downloads = cache_folder() / "downloads"

    async def install() -> None:
        # The virtual packages tell the solver of this machine's CUDA driver, and so pick the build.
        packages = await rattler.solve(
            ["conda-forge"],
            [requirement],
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(packages, prefix, cache_dir=downloads / "packages", show_progress=False)

    asyncio.run(install())
