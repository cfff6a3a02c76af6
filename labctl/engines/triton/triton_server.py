"""Triton: its settings, its model repository, and where it comes from."""

import json
import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from labctl.core.errors import InputError
from labctl.engines.base_settings import SlotSettings
from labctl.files.atomic import digest, write
from labctl.models.lora import Folders
from labctl.spec.search_space import Dimension, doubling
from labctl.spec.value_types import Choice
from labctl.system import programs

READY = "/v2/health/ready"
_TORCH = "2.13.0"
# Triton's Python backend reads arrays only as numpy 1 lays them out.
_LIBRARIES = ("numpy==1.26.4", "transformers==5.27.1", "peft==0.22.0", "bitsandbytes==0.51.0", "accelerate==1.16.0")
_WHEEL, _PYTHON = "nvidia-pytriton==0.7.0", "3.11"
# That of NVIDIA's image.
_IMAGE_PYTHON = "3.12"
_INPUTS = {
    "max_new_tokens": "INT32", "max_length": "INT32", "temperature": "FP32", "do_sample": "BOOL", "top_k": "INT32",
    "top_p": "FP32", "repetition_penalty": "FP32", "ignore_eos": "BOOL", "seed": "INT64", "stream": "BOOL",
}  # fmt: skip
_OUTPUTS = {"text_output": "STRING", "input_tokens": "INT32", "output_tokens": "INT32", "finish_reason": "STRING"}
# The model's files are there already, and a model's own code must fetch no more.
ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class Settings(SlotSettings):
    engine = "the Triton model"

    quantization: Choice[Literal["int4", "int8"]] | None = None
    dtype: Choice[Literal["auto", "float32", "float16", "bfloat16"]] = "auto"


def usual_space(on_gpu: bool) -> dict[str, Dimension]:
    return {"max_num_seqs": doubling(1, 256 if on_gpu else 32), "max_num_batched_tokens": doubling(256, 8192)}


def write_repository(repository: Path, name: str, folders: Folders, settings: Settings, trusts: bool) -> None:
    parameters = settings.model_dump(exclude_none=True) | {
        "base_model_path": folders.base,
        "is_adapter_model": json.dumps(bool(folders.adapter)),
        "adapter_model_path": folders.adapter or "",
        "tokenizer_path": folders.tokenizer,
        "quantization": settings.quantization or "",
        "trust_remote_code": json.dumps(trusts),
    }
    lines = [
        *('backend: "python"', "max_batch_size: 0", "model_transaction_policy {decoupled: true}"),
        "instance_group {count: 1, kind: KIND_MODEL}",
        'input {name: "text_input", data_type: TYPE_STRING, dims: [1]}',
        *(
            f'input {{name: "{each}", data_type: TYPE_{kind}, dims: [1], optional: true}}'
            for each, kind in _INPUTS.items()
        ),
        *(f'output {{name: "{each}", data_type: TYPE_{kind}, dims: [1]}}' for each, kind in _OUTPUTS.items()),
        *(
            f'parameters {{key: "{key}", value {{string_value: {_quoted(value)}}}}}'
            for key, value in parameters.items()
        ),
    ]
    write(repository / name / "config.pbtxt", "\n".join([*lines, ""]))
    ignored = shutil.ignore_patterns("__*")
    shutil.copytree(
        Path(__file__).with_name("triton_model"), repository / name / "1", ignore=ignored, dirs_exist_ok=True
    )


def _quoted(value: Any) -> str:
    return json.dumps(str(value), ensure_ascii=False)


def arguments(repository: Path, address: str, port: int) -> list[str]:
    """By default it would also open gRPC and metrics, on every address."""
    listening = [f"--http-address={address}", f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false"]
    return [f"--model-repository={repository}", *listening, "--disable-auto-complete-config", "--exit-timeout-secs=1"]


def loaded(log: str) -> tuple[float, str] | None:
    """The MiB that the weights take, and the kind of device that they are on."""
    found = re.findall(r"The weights take ([\d.]+) MiB on (\w+)", log)
    return (float(found[-1][0]), found[-1][1]) if found else None


def installed(on_gpu: bool, say: Callable[[str], None]) -> tuple[list[str], dict[str, str]]:
    """The command and the environment of a Triton from NVIDIA's wheel."""
    if sys.platform != "linux":
        raise InputError("Triton runs only on Linux; here, use llama.cpp or --url")
    packages = Path("lib", f"python{_PYTHON}", "site-packages")
    server = packages / "pytriton" / "tritonserver"

    def install(prefix: Path) -> None:
        # conda-forge's Python has the shared library that Triton needs, and its torch for CPUs is a twentieth the size.
        programs.install_from_conda(
            [f"python={_PYTHON}", "pip", "numpy<2", *[f"pytorch-cpu={_TORCH}"] * (not on_gpu)], prefix
        )
        programs.pip(prefix / "bin" / "python", _WHEEL, *_LIBRARIES, *[f"torch=={_TORCH}"] * on_gpu)
        stub = prefix / server / "python_backend_stubs" / _PYTHON / "triton_python_backend_stub"
        shutil.copy(stub, prefix / server / "backends" / "python")

    name = f"triton-{digest(_WHEEL, _TORCH, *_LIBRARIES)}-{'cuda' if on_gpu else 'cpu'}"
    prefix = programs.once(name, install, "Triton", "from conda-forge and NVIDIA's wheel", say)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "HF_TOKEN"))}
    libraries = [prefix / "lib", prefix / packages / "nvidia_pytriton.libs", inherited.get("LD_LIBRARY_PATH")]
    own = {
        "PATH": f"{prefix / 'bin'}:{inherited.get('PATH', '')}",
        "LD_LIBRARY_PATH": ":".join(map(str, filter(None, libraries))),
    }
    own |= {"PYTHONNOUSERSITE": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    command = [str(prefix / server / "bin" / "tritonserver"), f"--backend-directory={prefix / server / 'backends'}"]
    return command, inherited | own | ENVIRONMENT


def libraries_for_the_image(say: Callable[[str], None]) -> Path:
    """NVIDIA's image has Triton, but no torch. Pods take that, and the rest, from this folder on the share."""

    def install(folder: Path) -> None:
        wheels = (f"--target={folder}", f"--python-version={_IMAGE_PYTHON}", "--only-binary=:all:", "--no-cache-dir")
        programs.pip(Path(sys.executable), *wheels, f"torch=={_TORCH}", *_LIBRARIES)

    return programs.once(LIBRARIES_FOLDER, install, "torch for Triton", "with pip", say)


LIBRARIES_FOLDER = f"triton-libraries-{digest(_IMAGE_PYTHON, _TORCH, *_LIBRARIES)}"
