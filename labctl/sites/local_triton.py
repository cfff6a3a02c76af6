"""Triton on this machine."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from labctl.engines.server_process import free_port, started_server
from labctl.engines.triton import triton_server
from labctl.engines.triton.triton_api import triton_name
from labctl.models import hub, lora
from labctl.models.architecture import context_of
from labctl.serving.server import Server
from labctl.sites import machine
from labctl.sites.url import endpoint_of, look_up
from labctl.spec.search_space import Dimension
from labctl.spec.target import EngineOptions
from labctl.system import hardware
from labctl.workload.tokenizer import Tokenizer


class TritonSite:
    def __init__(self, spec: EngineOptions, model: str, found: lora.Model, say: Callable[[str], None]) -> None:
        self.model, self._spec, self._found, self._say = model, spec, found, say
        settings = triton_server.Settings.parse(spec.set)
        other = Tokenizer.named(spec.tokenizer) if spec.tokenizer else None
        self._folders = folders = found.folders(other.folder if other else None)
        self.revision, self.fingerprint, self.spendable = folders.revision, folders.fingerprint, spec.budget or 0
        self._own_context = context_of(hub.config_in(Path(folders.base)))
        self.context_tokens = settings.max_model_len or self._own_context
        self.tokenizer = Tokenizer.of_a_model(model, Path(folders.tokenizer), spec.endpoint == "chat")
        self._nvidia = hardware.nvidia_gpus()
        self.on_cpu = not self._nvidia
        self._command, self._environment = triton_server.installed(not self.on_cpu, say)

    def usual_space(self) -> dict[str, Dimension]:
        return triton_server.usual_space(not self.on_cpu)

    def gpus_for(self, settings: Mapping[str, Any]) -> int:
        triton_server.Settings.parse(settings)
        return 1

    def obstacle(self, request_tokens: int, settings: Mapping[str, Any], /) -> None:
        return None

    def helm_values(self, settings: dict[str, Any]) -> None:
        return None

    @contextlib.contextmanager
    def serving(self, request_tokens: int, logs: Path, given: Mapping[str, Any], /) -> Iterator[Server]:
        spec, port = self._spec, self._spec.port or free_port()
        settings = triton_server.Settings.parse({**spec.set, **given})
        settings = settings.sized(
            request_tokens, max(spec.concurrency, default=None), not self.on_cpu, self._own_context
        )
        self._found.fetch_weights()
        repository, log = logs / "repository", logs / "engine.log"
        triton_server.write_repository(
            repository, triton_name(self.model), self._folders, settings, spec.trusts_remote_code
        )
        self._say(f"Starting Triton: {settings.max_num_seqs} slots of {settings.max_model_len} tokens")
        command = [*self._command, *triton_server.arguments(repository, "127.0.0.1", port)]
        with started_server("Triton", command, self._environment, log, port, triton_server.READY) as (url, check):
            server = look_up(endpoint_of(spec, url, self.model))
            server.check, server.context_tokens = check, settings.max_model_len
            server.settings = settings.model_dump(exclude_none=True)
            server.versions["triton"] = json.loads(server.endpoint.fetch("/v2", 10)[1])["version"]
            weights_mib, device = triton_server.loaded(log.read_text(errors="replace")) or (None, "cpu")
            machine.describe(server, [hardware.main_device()] * (device == "cuda"), self._nvidia, weights_mib)
            if self._nvidia and device != "cuda":
                server.notes.append("This machine has a GPU, but torch cannot use it: this ran on the CPU.")
            yield server
