"""Triton on this machine."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from labctl.adapters import hardware, hub
from labctl.adapters.endpoint import triton_name
from labctl.adapters.engines import lora, triton
from labctl.adapters.engines.process import free_port, started_server
from labctl.adapters.tokenizer import Tokenizer
from labctl.core.models import context_of
from labctl.core.spaces import Dimension
from labctl.core.spec import Spec
from labctl.sites.local import machine
from labctl.sites.server import Server
from labctl.sites.url import endpoint_of, look_up


class TritonSite:
    def __init__(self, spec: Spec, model: str, found: lora.Model, say: Callable[[str], None]) -> None:
        self.model, self._spec, self._found, self._say = model, spec, found, say
        settings = triton.Settings.parse(spec.set)
        other = Tokenizer.named(spec.tokenizer) if spec.tokenizer else None
        self._folders = folders = found.folders(other.folder if other else None)
        self.revision, self.fingerprint, self.spendable = folders.revision, folders.fingerprint, spec.budget or 0
        self._own_context = context_of(hub.config_in(Path(folders.base)))
        self.context_tokens = settings.max_model_len or self._own_context
        self.tokenizer = Tokenizer.of_a_model(model, Path(folders.tokenizer), spec.endpoint == "chat")
        self._nvidia = hardware.nvidia_gpus()
        self.on_cpu = not self._nvidia
        self._command, self._environment = triton.installed(not self.on_cpu, say)

    def usual_space(self) -> dict[str, Dimension]:
        return triton.usual_space(not self.on_cpu)

    def gpus_for(self, settings: Mapping[str, Any]) -> int:
        triton.Settings.parse(settings)
        return 1

    def obstacle(self, request_tokens: int, settings: Mapping[str, Any], /) -> None:
        return None

    def helm_values(self, settings: dict[str, Any]) -> None:
        return None

    @contextlib.contextmanager
    def serving(self, request_tokens: int, logs: Path, given: Mapping[str, Any], /) -> Iterator[Server]:
        spec, port = self._spec, self._spec.port or free_port()
        settings = triton.Settings.parse({**spec.set, **given})
        settings = settings.sized(
            request_tokens, max(spec.concurrency, default=None), not self.on_cpu, self._own_context
        )
        self._found.fetch_weights()
        repository, log = logs / "repository", logs / "engine.log"
        triton.write_repository(repository, triton_name(self.model), self._folders, settings, spec.trusts_remote_code)
        self._say(f"Starting Triton: {settings.max_num_seqs} slots of {settings.max_model_len} tokens")
        command = [*self._command, *triton.arguments(repository, "127.0.0.1", port)]
        with started_server("Triton", command, self._environment, log, port, triton.READY) as (url, check):
            server = look_up(endpoint_of(spec, url, self.model))
            server.check, server.context_tokens = check, settings.max_model_len
            server.settings = settings.model_dump(exclude_none=True)
            server.versions["triton"] = json.loads(server.endpoint.fetch("/v2", 10)[1])["version"]
            weights_mib, device = triton.loaded(log.read_text(errors="replace")) or (None, "cpu")
            machine.describe(server, [hardware.main_device()] * (device == "cuda"), self._nvidia, weights_mib)
            if self._nvidia and device != "cuda":
                server.notes.append("This machine has a GPU, but torch cannot use it: this ran on the CPU.")
            yield server
