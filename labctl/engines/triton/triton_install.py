"""Installs Triton on this machine, and the libraries that its image lacks on the share."""

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from labctl.core.errors import InputError
from labctl.files.atomic import digest
from labctl.system import programs

_TORCH = "2.13.0"
# Triton's Python backend reads arrays only in the layout of numpy 1.
_LIBRARIES = ("numpy==1.26.4", "transformers==5.27.1", "peft==0.22.0", "bitsandbytes==0.51.0", "accelerate==1.16.0")
_WHEEL, _PYTHON = "nvidia-pytriton==0.7.0", "3.11"
# The version of Python in NVIDIA's image.
_IMAGE_PYTHON = "3.12"
LIBRARIES_FOLDER = f"triton-libraries-{digest(_IMAGE_PYTHON, _TORCH, *_LIBRARIES)}"
# The model's files have been downloaded already, and a model's own code must not download more.
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def on_this_machine(on_gpu: bool, say: Callable[[str], None]) -> tuple[list[str], dict[str, str]]:
    """The command and the environment of a Triton from NVIDIA's wheel, which is installed on first use."""
    if sys.platform != "linux":
        raise InputError("Triton runs only on Linux; on this machine, use llama.cpp or --url")
    packages = Path("lib", f"python{_PYTHON}", "site-packages")
    server = packages / "pytriton" / "tritonserver"

    def install(prefix: Path) -> None:
        # conda-forge's Python has the shared library that Triton needs, and its torch for CPUs is a twentieth the size.
        conda_torch, pip_torch = ([], [f"torch=={_TORCH}"]) if on_gpu else ([f"pytorch-cpu={_TORCH}"], [])
        programs.install_from_conda([f"python={_PYTHON}", "pip", "numpy<2", *conda_torch], prefix)
        programs.pip(prefix / "bin" / "python", _WHEEL, *_LIBRARIES, *pip_torch)
        stub = prefix / server / "python_backend_stubs" / _PYTHON / "triton_python_backend_stub"
        shutil.copy(stub, prefix / server / "backends" / "python")

    name = f"triton-{digest(_WHEEL, _TORCH, *_LIBRARIES)}-{'cuda' if on_gpu else 'cpu'}"
    prefix = programs.once(name, install, "Triton", "from conda-forge and NVIDIA's wheel", say)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "HF_TOKEN"))}
    libraries = [prefix / "lib", prefix / packages / "nvidia_pytriton.libs", inherited.get("LD_LIBRARY_PATH")]
    own = {
        "PATH": f"{prefix / 'bin'}:{inherited.get('PATH', '')}",
        "LD_LIBRARY_PATH": ":".join(map(str, filter(None, libraries))),
        "PYTHONNOUSERSITE": "1",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    }
    command = [str(prefix / server / "bin" / "tritonserver"), f"--backend-directory={prefix / server / 'backends'}"]
    return command, inherited | own | ENVIRONMENT


def libraries_for_the_image(say: Callable[[str], None]) -> Path:
    """NVIDIA's image has Triton, but not torch. Pods load that and the other libraries from this folder."""

    def install(folder: Path) -> None:
        wheels = (f"--target={folder}", f"--python-version={_IMAGE_PYTHON}", "--only-binary=:all:", "--no-cache-dir")
        programs.pip(Path(sys.executable), *wheels, f"torch=={_TORCH}", *_LIBRARIES)

    return programs.once(LIBRARIES_FOLDER, install, "torch for Triton", "with pip", say)
