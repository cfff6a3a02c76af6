"""Starts llama.cpp's server, llama-server, with settings that use vLLM's names."""

import json
import os
import re
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Self

from pydantic import PositiveInt

from labctl.core.errors import InputError, LabError
from labctl.engines.base_settings import SlotSettings, streams_per_replica
from labctl.engines.engine import ModelConfig, Settings
from labctl.engines.launcher import DeviceUse, Launcher
from labctl.engines.llamacpp import gguf_weights
from labctl.models import lora
from labctl.serving.endpoint import Endpoint
from labctl.serving.server import Server
from labctl.spec.target import EngineOptions
from labctl.spec.value_types import Choice
from labctl.system import programs
from labctl.workload.tokenizer import Tokenizer

_DEVICE_LINE = re.compile(r"^\s+(\w+\d|Metal): (.+) \((\d+) MiB, \d+ MiB free\)", re.MULTILINE)


class LlamaCppSettings(SlotSettings):
    ubatch_size: PositiveInt = 512
    tensor_parallel_size: PositiveInt = 1
    enable_prefix_caching: bool = True
    kv_cache_dtype: Choice[Literal["f16", "bf16", "f32", "q8_0", "q4_0"]] = "f16"
    quantization: Choice[Literal["f16", "q8_0", "q4_0"]] | None = None
    pooling: Choice[Literal["mean", "cls", "last"]] | None = None

    def sized(self, spec: EngineOptions, request_tokens: int, config: ModelConfig, on_gpu: bool) -> Self:
        sized = super().sized(spec, request_tokens, config, on_gpu)
        if spec.request_kind.streams_text:
            return sized
        # An encoder refuses a text that does not fit in one physical batch.
        unset = {"ubatch_size", "max_num_batched_tokens"} - self.model_fields_set
        return sized.model_copy(update={name: max(getattr(sized, name), sized.max_model_len or 0) for name in unset})


class Device(NamedTuple):
    name: str
    description: str
    memory_mib: int


class LlamaCppLauncher(Launcher):
    def __init__(
        self, spec: EngineOptions, model: lora.ModelWithAdapter, say: Callable[[str], None], settings: Settings
    ) -> None:
        super().__init__(spec, model, say)
        name = spec.model[0]
        self._weights = weights = gguf_weights.find(name, model.base)
        self._adapter = gguf_weights.find(spec.adapter, model.adapter) if spec.adapter else None
        if weights.parts and "quantization" in settings:
            raise InputError(
                f"--set quantization applies only when labctl converts a model, and {name} is already GGUF"
            )
        if spec.request_kind.has_query and not weights.parts:
            raise InputError(f"llama.cpp can rerank only with the GGUF file of a reranker, and {name} is not one")
        self.context_tokens = min(filter(None, (settings.get("max_model_len"), weights.context_tokens)), default=None)
        self.tokenizer = Tokenizer(name, weights.folder) if weights.folder else None
        if spec.tokenizer:
            self.tokenizer = Tokenizer.named(spec.tokenizer)

        self._program = programs.find("llama-server", say, variant="cuda" if self.nvidia_gpus else "")
        self._gpus = list_gpus(self._program)
        self.gpu_count, self.environment = len(self._gpus), _environment()

    def command(self, settings: Settings, port: int, scratch: Path) -> list[str]:
        quantization = self._quantization(settings)
        command = [str(self._program), "--model", str(self._weights.gguf(quantization, self.say))]
        command += ["--alias", self.spec.model[0], "--host", "127.0.0.1", "--port", str(port)]
        command += arguments(settings, self._gpus[: settings["tensor_parallel_size"]])
        command += self._pooling_arguments(settings)
        if self._adapter:  # llama-server reads --lora as a line of CSV.
            adapter = str(self._adapter.gguf(quantization, self.say)).replace('"', '""')
            command += ["--lora", f'"{adapter}"']
        return command

    def describe(self, server: Server, log: Path) -> DeviceUse:
        settings = server.settings
        quantization = self._quantization(settings)
        gguf = self._weights.gguf(quantization, self.say)
        settings["weights"] = gguf.name
        server.versions["llama.cpp"] = _version(self._program)
        if not self._weights.parts:
            settings["quantization"] = quantization
            if self.spec.request_kind.streams_text and (problem := check_output(server.endpoint)):
                server.notes.append(problem)
                server.output_check_failed = True
        if streams_per_replica(self.spec) > settings["max_num_seqs"]:
            server.notes.append(f"The engine has {settings['max_num_seqs']} slots; further streams wait in its queue.")

        devices = self._gpus[: settings["tensor_parallel_size"]]
        files = {gguf, *(gguf.with_name(Path(part).name) for part in self._weights.parts)}
        return DeviceUse(
            gpus=[(each.description, each.memory_mib) for each in devices],
            # Only CUDA numbers the GPUs as NVML does. Under Vulkan the readings could be those of another card.
            handles=self.nvidia_gpus if devices and devices[0].name.startswith("CUDA") else [],
            weights_mib=round(sum(file.stat().st_size for file in files) / 2**20, 1),
        )

    def _pooling_arguments(self, settings: Settings) -> list[str]:
        kind = self.spec.request_kind
        if kind.streams_text:
            return []
        if kind.has_query:
            return ["--reranking"]
        # A converted model is a decoder whose file names no pooling, and only its last token has seen the whole text.
        pooling = settings.get("pooling") or (None if self._weights.parts else "last")
        return ["--embeddings", *(["--pooling", pooling] if pooling else [])]

    def _quantization(self, settings: Settings) -> str:
        # Portable CPU builds have no instructions for f16, and run it at a quarter of the speed.
        return str(settings.get("quantization") or ("f16" if self._gpus else "q8_0"))


def arguments(settings: Settings, devices: Sequence[Device]) -> list[str]:
    """`settings` must be sized."""
    options = {
        "--parallel": settings["max_num_seqs"],
        "--ctx-size": settings["max_num_seqs"] * settings["max_model_len"],  # It is divided among the slots.
        "--batch-size": settings["max_num_batched_tokens"],
        "--ubatch-size": settings["ubatch_size"],
        "--threads": settings.get("threads"),
        "--cache-type-k": settings["kv_cache_dtype"],
        "--cache-type-v": settings["kv_cache_dtype"],
        # By default it would fill 8 GiB of memory with prompts that never come again.
        "--cache-ram": 1024 if settings["enable_prefix_caching"] else 0,
        "--device": ",".join(device.name for device in devices) or "none",
        # A model that does not fit must fail. If half of it ran on the CPU, the figures would be taken for this GPU's.
        "--n-gpu-layers": 999 if devices else 0,
    }
    flags = ["--metrics", "--no-webui", *([] if settings["enable_prefix_caching"] else ["--no-cache-prompt"])]
    return [str(word) for pair in options.items() if pair[1] is not None for word in pair] + flags


def list_gpus(program: Path) -> list[Device]:
    """The GPUs that this build can use. Its list also has BLAS, a device with no memory."""
    listed = _DEVICE_LINE.findall(_output_of(program, "--list-devices"))
    return [Device(name, description, int(memory)) for name, description, memory in listed if int(memory)]


def check_output(endpoint: Endpoint) -> str | None:
    """What is wrong with converted weights, if anything. Any trained model continues a repeating text."""
    cycle = " red green blue white black"
    request = {"prompt": (cycle * 4).strip(), "max_tokens": 3, "temperature": 0, "cache_prompt": False}
    try:
        _, page = endpoint.fetch("/v1/completions", timeout_s=120, post=json.dumps(request).encode())
        text = json.loads(page)["choices"][0]["text"]
    except (OSError, ValueError, LookupError) as error:
        text = repr(error)
    if text.strip() and cycle.strip().startswith(text.strip()):
        return None
    return (
        f"The converted model writes nonsense: it continued a repeating text with {text!r}. "
        "Try a GGUF file from the model's makers, or --engine triton."
    )


def _version(program: Path) -> str:
    # All of conda-forge's builds report version 1, but the package's file name has the real version.
    if package := next(program.resolve().parents[1].glob("conda-meta/llama.cpp-*.json"), None):
        return package.stem.removeprefix("llama.cpp-")
    match = re.search(r"version: (.+)", _output_of(program, "--version"))
    return match[1] if match else "unknown"


def _environment() -> dict[str, str]:
    # llama-server reads any option from a LLAMA_ variable, and would then run with settings that nobody recorded.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    return inherited | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def _output_of(program: Path, flag: str) -> str:
    result = subprocess.run([program, flag], env=_environment(), capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise LabError(f"`{program} {flag}` failed: {result.stderr.strip()[-500:]}")
    return result.stdout + result.stderr
