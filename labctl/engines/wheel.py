"""An engine that is a Python package: from PATH, or else its makers' pinned wheel, which is built for CUDA 13."""

import os
import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from labctl.core.errors import InputError
from labctl.system import nvml, programs

_PYTHON = "3.13"
# What CUDA 13 needs.
_OLDEST_DRIVER, _OLDEST_COMPUTE_CAPABILITY = 580, (7, 5)
# The model's files have been downloaded already, and the engine's processes all run on this machine.
_LOCAL_ONLY = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
} | dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo")


@dataclass(frozen=True)
class Wheel:
    title: str
    # The name of the package, which is also that of its command.
    package: str
    version: str
    # The engine's own variables that keep it on loopback, and stop it from reporting its use.
    variables: Mapping[str, str]

    def is_pinned(self) -> bool:
        """Whether the engine that would start here is the release whose settings labctl knows."""
        if not (program := shutil.which(self.package)):
            return True
        # The command itself would take many seconds to print its version.
        prefix = Path(program).resolve().parents[1]
        found = prefix.glob(f"lib/python*/*-packages/{self.package}-*.dist-info")
        return self.version in [each.stem.partition("-")[2].partition("+")[0] for each in found]

    def check_machine(self) -> None:
        """Raises InputError if the engine is not on PATH, and its wheel would not run here."""
        if not shutil.which(self.package) and (reason := _why_no_cuda()):
            raise InputError(
                f"{self.package} is not on PATH, and labctl does not install {self.title} because {reason}; "
                f"put a {self.package} that runs on this machine on PATH, or leave out --engine to use llama.cpp"
            )

    def find(self, say: Callable[[str], None]) -> tuple[Path, dict[str, str]]:
        """The command and its environment. It is installed on first use."""
        # With an API key in its environment, the engine would refuse labctl's requests.
        secrets = ("HF_TOKEN", f"{self.package.upper()}_API_KEY")
        environment = {name: value for name, value in os.environ.items() if name not in secrets}
        if on_path := shutil.which(self.package):
            return Path(on_path), {**environment, **_LOCAL_ONLY, **self.variables}

        def install(prefix: Path) -> None:
            programs.install_from_conda([f"python={_PYTHON}", "pip"], prefix)
            wheel = (f"--only-binary={self.package}", f"{self.package}=={self.version}")
            programs.pip(prefix / "bin" / "python", "--no-cache-dir", *wheel, environment=own)

        own = {name: value for name, value in environment.items() if not name.startswith("PYTHON")}
        own["PYTHONNOUSERSITE"] = "1"
        name, source = f"{self.package}-{self.version}-cuda", "from its makers' wheel (about 10 GB)"
        folder = programs.once(name, install, self.package, source, say) / "bin"
        # The engine compiles kernels with tools that were installed beside it.
        own["PATH"] = f"{folder}:{own.get('PATH', '')}"
        return folder / self.package, {**own, **_LOCAL_ONLY, **self.variables}

    def users_variables(self) -> list[str]:
        """The names of the engine's own variables that the user has set."""
        ignored = (*self.variables, f"{self.package.upper()}_API_KEY")
        return sorted(
            name for name in os.environ if name.startswith(f"{self.package.upper()}_") and name not in ignored
        )


def _why_no_cuda() -> str | None:
    if sys.platform != "linux":
        return "its wheel runs only on Linux"
    if not (gpus := nvml.nvidia_gpus()):
        return "its wheel needs an NVIDIA GPU, and this machine shows none"
    if int((driver := nvml.driver_version()).partition(".")[0]) < _OLDEST_DRIVER:
        return f"its wheel needs NVIDIA driver {_OLDEST_DRIVER} or newer, and this machine has {driver}"
    if nvml.compute_capability(gpus[0]) < _OLDEST_COMPUTE_CAPABILITY:
        return f"its wheel needs a T4 or a newer GPU, and this machine has a {nvml.name_and_memory_mib(gpus[0])[0]}"
    return None
