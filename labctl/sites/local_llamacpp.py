"""llama.cpp on this machine."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from labctl.core.errors import InputError
from labctl.engines.llamacpp import gguf_weights, llamacpp_server
from labctl.measure.loadgen import pool
from labctl.models import lora
from labctl.serving import telemetry_sampler
from labctl.serving.server import Server
from labctl.sites import machine
from labctl.sites.url import endpoint_of, look_up
from labctl.spec.search_space import Dimension
from labctl.spec.target import EngineOptions
from labctl.system import hardware, programs
from labctl.workload.tokenizer import Tokenizer


class LlamaCppSite:
    def __init__(self, spec: EngineOptions, model: str, named: lora.Model, say: Callable[[str], None]) -> None:
        self.model, self._spec, self._say = model, spec, say
        settings = llamacpp_server.Settings.parse(spec.set)
        self._weights = found = gguf_weights.find(model, named.base)
        self._adapter = gguf_weights.find(spec.adapter, named.adapter) if spec.adapter else None
        if found.parts and settings.quantization:
            raise InputError(f"--set quantization applies to a conversion, and {model} is a GGUF model already")
        self.revision, self.fingerprint = found.source.revision, named.fingerprint
        self.context_tokens = min(filter(None, (settings.max_model_len, found.context_tokens)), default=None)
        self.tokenizer = Tokenizer(model, found.folder) if found.folder else None
        if spec.tokenizer:
            self.tokenizer = Tokenizer.named(spec.tokenizer)

        self._nvidia = hardware.nvidia_gpus()
        self._program = programs.find("llama-server", say, variant="cuda" if self._nvidia else "")
        self._gpus = llamacpp_server.gpus(self._program)
        self.on_cpu, self.spendable = not self._gpus, spec.budget or 0
        self.gpus_for({})

    def usual_space(self) -> dict[str, Dimension]:
        return llamacpp_server.usual_space(not self.on_cpu, pool.cores())

    def gpus_for(self, settings: Mapping[str, Any]) -> int:
        count = llamacpp_server.Settings.parse({**self._spec.set, **settings}).tensor_parallel_size
        if count > max(1, len(self._gpus)):
            raise InputError(f"--set tensor_parallel_size: llama-server finds only {len(self._gpus)} GPUs here")
        return count

    def obstacle(self, request_tokens: int, settings: Mapping[str, Any], /) -> None:
        return None

    def helm_values(self, settings: dict[str, Any]) -> None:
        return None

    @contextlib.contextmanager
    def serving(self, request_tokens: int, logs: Path, given: Mapping[str, Any], /) -> Iterator[Server]:
        settings = llamacpp_server.Settings.parse({**self._spec.set, **given})
        settings = settings.sized(request_tokens, max(self._spec.concurrency, default=None), not self.on_cpu)
        devices = self._gpus[: settings.tensor_parallel_size]
        # Portable CPU builds have no instructions for f16, and run it at a quarter of the speed.
        kind = settings.quantization or ("q8_0" if self.on_cpu else "f16")
        gguf = self._weights.gguf(kind, self._say)
        options = llamacpp_server.arguments(settings, devices)
        if self._adapter:
            options += ["--lora", _as_a_cell(self._adapter.gguf(kind, self._say))]
        self._say(f"Starting llama.cpp: {settings.max_num_seqs} slots of {settings.max_model_len} tokens")
        spec, log = self._spec, logs / "engine.log"
        with llamacpp_server.serving(self._program, gguf, self.model, options, log, spec.port) as (url, check):
            server = look_up(endpoint_of(spec, url, self.model))
            server.check = check
            server.settings = settings.model_dump(exclude_none=True) | {"weights": gguf.name}
            server.versions["llama.cpp"] = llamacpp_server.version(self._program)
            server.telemetry = [telemetry_sampler.scraper(server.endpoint, "/metrics")]
            # Only CUDA numbers the GPUs as NVML does; under Vulkan the readings could be another card's.
            handles = self._nvidia if devices and devices[0].name.startswith("CUDA") else []
            size = sum(
                each.stat().st_size
                for each in {gguf, *(gguf.with_name(Path(part).name) for part in self._weights.parts)}
            )
            machine.describe(
                server, [(each.description, each.memory_mib) for each in devices], handles, round(size / 2**20, 1)
            )
            if self._nvidia and self.on_cpu:
                server.notes.append(f"This machine has a GPU, but {self._program} cannot use it: this ran on the CPU.")
            if not self._weights.parts:
                server.settings["quantization"] = kind
                doubts = llamacpp_server.doubts_about_output(server.endpoint)
                server.notes += doubts
                server.output_check_failed = bool(doubts)
            if max(self._spec.concurrency, default=0) > (settings.max_num_seqs or 0):
                server.notes.append(f"The engine has {settings.max_num_seqs} slots; further streams wait in its queue.")
            yield server


def _as_a_cell(path: Path) -> str:
    """llama-server reads --lora as a line of CSV."""
    return '"' + str(path).replace('"', '""') + '"'
