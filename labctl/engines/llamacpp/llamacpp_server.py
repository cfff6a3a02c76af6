"""llama.cpp's server: its devices, its settings under vLLM's names, and its life from start to stop."""

import json
import os
import re
import subprocess
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import PositiveInt

from labctl.core.errors import LabError
from labctl.engines.base_settings import SlotSettings
from labctl.engines.server_process import free_port, started_server
from labctl.serving.endpoint import Endpoint
from labctl.spec.search_space import Dimension, doubling
from labctl.spec.value_types import Choice

_DEVICE_LINE = re.compile(r"^\s+(\w+\d|Metal): (.+) \((\d+) MiB, \d+ MiB free\)", re.MULTILINE)


class Settings(SlotSettings):
    engine = "llama.cpp"

    ubatch_size: PositiveInt = 512
    tensor_parallel_size: PositiveInt = 1
    enable_prefix_caching: bool = True
    kv_cache_dtype: Choice[Literal["f16", "bf16", "f32", "q8_0", "q4_0"]] = "f16"
    quantization: Choice[Literal["f16", "q8_0", "q4_0"]] | None = None


def usual_space(on_gpu: bool, cores: int) -> dict[str, Dimension]:
    return {
        "max_num_seqs": doubling(1, 128 if on_gpu else 16),
        "max_num_batched_tokens": doubling(128, 4096),
        "ubatch_size": doubling(32, 1024),
    } | ({"threads": Dimension(low=1, high=cores)} if cores > 1 and not on_gpu else {})


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    memory_mib: int


def _environment() -> dict[str, str]:
    # llama-server reads any option from a LLAMA_ variable: it would run with settings that no one recorded.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    return inherited | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def _ask(program: Path, flag: str) -> str:
    result = subprocess.run([program, flag], env=_environment(), capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise LabError(f"`{program} {flag}` failed: {result.stderr.strip()[-500:]}")
    return result.stdout + result.stderr


def gpus(program: Path) -> list[Device]:
    """The GPUs that this build can use. Its list also holds BLAS, a device with no memory."""
    found = _DEVICE_LINE.findall(_ask(program, "--list-devices"))
    return [Device(name, description, int(memory)) for name, description, memory in found if int(memory)]


def version(program: Path) -> str:
    match = re.search(r"version: (.+)", _ask(program, "--version"))
    # conda-forge's builds all call themselves version 1; their package knows better.
    package = next(program.resolve().parents[1].glob("conda-meta/llama.cpp-*.json"), None)
    return package.stem.removeprefix("llama.cpp-") if package else match[1] if match else "unknown"


def arguments(settings: Settings, devices: Sequence[Device]) -> list[str]:
    """`settings` must be sized."""
    assert settings.max_num_seqs and settings.max_model_len
    options = {
        "--parallel": settings.max_num_seqs,
        "--ctx-size": settings.max_num_seqs * settings.max_model_len,  # It is divided among the slots.
        "--batch-size": settings.max_num_batched_tokens,
        "--ubatch-size": settings.ubatch_size,
        "--threads": settings.threads,
        "--cache-type-k": settings.kv_cache_dtype,
        "--cache-type-v": settings.kv_cache_dtype,
        # By default it would fill 8 GiB of memory with prompts that never come again.
        "--cache-ram": 1024 if settings.enable_prefix_caching else 0,
        "--device": ",".join(device.name for device in devices) or "none",
        # A model that does not fit must fail: half of it on the CPU would be measured as this GPU.
        "--n-gpu-layers": 999 if devices else 0,
    }
    flags = ["--metrics", "--no-webui", *([] if settings.enable_prefix_caching else ["--no-cache-prompt"])]
    return [str(word) for pair in options.items() if pair[1] is not None for word in pair] + flags


def serving(
    program: Path, weights: Path, name: str, options: Sequence[str], log: Path, port: int | None = None
) -> AbstractContextManager[tuple[str, Callable[[], None]]]:
    port = port or free_port()
    command = [str(program), "--model", str(weights), "--alias", name, "--host", "127.0.0.1", "--port", str(port)]
    return started_server("llama-server", [*command, *options], _environment(), log, port, "/health")


def doubts_about_output(endpoint: Endpoint) -> list[str]:
    """A check of converted weights: any trained model, decoding greedily, continues a repeating text."""
    cycle = " red green blue white black"
    request = {"prompt": (cycle * 4).strip(), "max_tokens": 3, "temperature": 0, "cache_prompt": False}
    try:
        _, page = endpoint.fetch("/v1/completions", timeout_s=120, post=json.dumps(request).encode())
        text = json.loads(page)["choices"][0]["text"]
    except (OSError, ValueError, LookupError) as error:
        text = repr(error)
    if text.strip() and cycle.strip().startswith(text.strip()):
        return []
    return [f"The converted model's greedy output is not sane: it continued a repeating text with {text!r}."]
