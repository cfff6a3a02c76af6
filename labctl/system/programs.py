"""Outside programs: the one on PATH, or else a pinned build from conda-forge in the user's cache."""

import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import platformdirs

from labctl.core.errors import LabError
from labctl.system import processes

# Each program's package and version.
_PACKAGES = {
    "helm": ("kubernetes-helm", "4.2.0"),
    "kubectl": ("kubernetes-client", "1.34.3"),
    "llama-server": ("llama.cpp", "9222"),
    "tofu": ("opentofu", "1.11.5"),
}


def cache_folder() -> Path:
    return Path(os.environ.get("LABCTL_CACHE") or platformdirs.user_cache_dir("labctl")).absolute()


def find(program: str, say: Callable[[str], None], variant: str = "") -> Path:
    """`variant` keeps apart builds that suit different hardware, should one home serve several machines."""
    if found := shutil.which(program):
        return Path(found)
    package, version = _PACKAGES[program]
    name = "-".join(filter(None, (package, version, variant)))
    return from_conda(name, [f"{package}=={version}"], program, say) / "bin" / program


def from_conda(name: str, requirements: Sequence[str], program: str, say: Callable[[str], None]) -> Path:
    """The folder `name` in the cache, with the packages that `program` needs."""
    return once(name, lambda prefix: install_from_conda(requirements, prefix), program, "from conda-forge", say)


def once(name: str, install: Callable[[Path], None], program: str, source: str, say: Callable[[str], None]) -> Path:
    """The folder `name` in the cache, which `install` fills unless it has done so, to the end, before."""
    import filelock

    prefix = cache_folder() / "programs" / name
    installed = prefix / ".installed"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{prefix}.lock"):
        if not installed.exists():
            say(f"{program} is not on PATH: installing {name} {source} into {prefix}")
            shutil.rmtree(prefix, ignore_errors=True)
            try:
                install(prefix)
            except Exception as error:  # rattler's errors share no base class.
                raise LabError(f"cannot install {name}: {error}; put {program} on PATH instead") from error
            installed.touch()
    return prefix


def pip(python: Path, *arguments: str) -> None:
    processes.run([python, "-m", "pip", "install", "--quiet", *arguments], "run pip")


def install_from_conda(requirements: Sequence[str], prefix: Path) -> None:
    import asyncio

    import rattler

    downloads = cache_folder() / "downloads"

    async def install() -> None:
        # The virtual packages tell the solver of this machine's CUDA driver, and so pick the build.
        packages = await rattler.solve(
            [os.environ.get("LABCTL_CONDA_CHANNEL") or "conda-forge"],
            requirements,
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(packages, prefix, cache_dir=downloads / "packages", show_progress=False)

    asyncio.run(install())
