"""Finds an external program on PATH, or else installs a pinned version from conda-forge into the user's cache."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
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
    """`variant` separates the builds for different hardware, in case several machines share one home folder."""
    if path := shutil.which(program):
        return Path(path)
    package, version = _PACKAGES[program]
    name = "-".join(filter(None, (package, version, variant)))
    return from_conda(name, [f"{package}=={version}"], program, say) / "bin" / program


def from_conda(name: str, requirements: Sequence[str], program: str, say: Callable[[str], None]) -> Path:
    """The folder `name` in the cache, with the packages that `program` needs."""
    return once(name, lambda prefix: install_from_conda(requirements, prefix), program, "from conda-forge", say)


def once(name: str, install: Callable[[Path], None], program: str, source: str, say: Callable[[str], None]) -> Path:
    """The folder `name` in the cache, which `install` fills unless an earlier install completed."""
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
            except Exception as error:  # rattler's errors have no common base class.
                raise LabError(f"cannot install {name}: {error}; put {program} on PATH instead") from error
            installed.touch()
    return prefix


def pip(python: Path, *arguments: str, environment: Mapping[str, str] | None = None) -> None:
    processes.run([python, "-m", "pip", "install", "--quiet", *arguments], "run pip", env=environment)


def install_from_conda(requirements: Sequence[str], prefix: Path) -> None:
    import asyncio

    import rattler

    downloads = cache_folder() / "downloads"

    async def install() -> None:
        # The virtual packages describe this machine's CUDA driver, so the solver picks a matching build.
        packages = await rattler.solve(
            [os.environ.get("LABCTL_CONDA_CHANNEL") or "conda-forge"],
            requirements,
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(packages, prefix, cache_dir=downloads / "packages", show_progress=False)

    asyncio.run(install())
