"""An engine as a process on this machine."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from labctl import engines
from labctl.checkpoints.checkpoint_layout import ADAPTER_CONFIG
from labctl.core.errors import CrashError, InputError, LabError
from labctl.engines.engine import ManagedEngine, ModelConfig, Settings
from labctl.engines.launcher import DeviceUse
from labctl.engines.server_process import free_port, started_server
from labctl.models import hub, lora
from labctl.serving import telemetry_sampler
from labctl.serving.server import Server
from labctl.sites import monitoring
from labctl.sites.url import endpoint_of, look_up
from labctl.spec import search_space
from labctl.spec.search_space import Dimension
from labctl.spec.target import EngineOptions
from labctl.system import hardware, nvml


@dataclass
class LocalServer(Server):
    check_process: Callable[[], None] = field(kw_only=True)

    def check(self) -> None:
        self.check_process()


class LocalSite:
    def __init__(self, spec: EngineOptions, model: str, say: Callable[[str], None]) -> None:
        files = lora.resolve(model, spec.adapter, find_model)
        self._engine = engine = choose_engine(spec, files.adapter)
        # From here on the spec checks its other options, such as --tool, against this engine.
        self._spec, self._say = spec.changed(model=[model], engine=engine.name), say
        check_before_download(engine, self._spec)
        self._launcher = launcher = engine.launcher(self._spec, files, say)
        self.model, self.revision, self.fingerprint = model, files.base.revision, files.fingerprint
        self.context_tokens, self.tokenizer = launcher.context_tokens, launcher.tokenizer
        self.on_cpu, self.engine_budget = not launcher.gpu_count, spec.budget or 0
        self.simulated_settings = engine.simulated_settings
        self.gpus_for({})
        _check_start(engine, self._spec, launcher.config)
        if launcher.nvidia_gpus and not spec.engine:
            other = next(each for each in engines.engines_for(on_cluster=False) if each.needs_gpu)
            say(f"This machine has an NVIDIA GPU, so you can also use {other.title}: pass --engine {other.name}")

    def gpus_for(self, settings: Settings, /) -> int:
        count, available = self._engine.gpus_per_replica(self._spec, settings), self._launcher.gpu_count
        if count > max(1, available):
            names = " × ".join(self._engine.parallel_settings)
            raise InputError(f"--set {names} asks for {count} GPUs, but {self._engine.title} finds only {available}")
        return count

    def default_space(self) -> dict[str, Dimension]:
        usual = self._engine.default_space(self._launcher.gpu_count)
        return search_space.without(usual, self._engine.fixed_by(self._spec.set))

    def sized_settings(self, request_tokens: int, changes: Settings, /) -> dict[str, Any]:
        config = self._launcher.config or {}
        return self._engine.sized_settings(self._spec, changes, request_tokens, config, on_gpu=not self.on_cpu)

    def cache_tokens(self, request_tokens: int, settings: Settings, /) -> None:
        """The memory of this machine's GPU is known only once an engine runs."""

    def why_cannot_start(self, request_tokens: int, settings: Settings, /) -> str | None:
        """Whether the model fits is not estimated: a start on this machine costs nothing, so it is simply tried."""
        return self._engine.why_refused(self._spec, settings, request_tokens, None, self._launcher.config)

    def deployment_files(self, settings: dict[str, Any]) -> dict[str, str]:
        """Settings that were tuned on this machine say nothing about a cluster."""
        return {}

    @contextlib.contextmanager
    def serving(self, request_tokens: int, logs: Path, changes: Settings, /) -> Iterator[Server]:
        engine, launcher, spec = self._engine, self._launcher, self._spec
        if reason := self.why_cannot_start(request_tokens, changes):
            raise CrashError(reason)
        settings = self.sized_settings(request_tokens, changes)
        port, log = spec.port or free_port(), logs / "engine.log"
        command = launcher.command(settings, port, logs)
        self._say(f"Starting {engine.title}: {settings['max_num_seqs']} slots of {settings['max_model_len']} tokens")
        with started_server(
            engine.title, command, launcher.environment, log, port, engine.ready_path, engine.crash_patterns
        ) as (url, check):
            listed = look_up(endpoint_of(spec, url, self.model))
            server = LocalServer(listed.endpoint, engine.name, listed.context_tokens, check_process=check)
            server.settings = settings
            if version := engine.read_version(server.endpoint):
                server.versions[engine.version_key] = version
            if engine.metric_names:
                scraper = telemetry_sampler.scraper(server.endpoint, engine.metrics_path, engines.read_metrics)
                server.telemetry.append(scraper)
            describe_machine(server, use := launcher.describe(server, log))
            if launcher.nvidia_gpus and not use.gpus:
                server.notes.append(f"This machine has a GPU, but {engine.title} cannot use it: this ran on the CPU.")
            yield server


def check_before_download(engine: ManagedEngine, spec: EngineOptions) -> None:
    engine.check_given(spec, None)
    _check_start(engine, spec, None)
    engine.check_machine()


def _check_start(engine: ManagedEngine, spec: EngineOptions, config: ModelConfig | None) -> None:
    """A search may change the settings that are at fault, so there each trial is checked instead."""
    if not spec.space and (reason := engine.why_refused(spec, {}, spec.fewest_tokens, None, config)):
        raise InputError(f"--set: {reason}")


def find_model(name: str) -> hub.ModelFiles:
    """A repository's name may end in a variant, such as :Q8_0."""
    return hub.find(name if Path(name).expanduser().exists() else name.partition(":")[0])


def choose_engine(spec: EngineOptions, adapter: hub.ModelFiles | None) -> ManagedEngine:
    """The engine that --engine names. Without it, the first one that can load the adapter."""
    engine = engines.engine_of(spec)
    if engine.loads_peft or not (adapter and ADAPTER_CONFIG in adapter.files):
        return engine
    if spec.engine:
        raise InputError(f"{engine.title} cannot load an adapter in PEFT's format; pass --engine {_for_peft().name}")
    return _for_peft()


def describe_local_server(spec: EngineOptions, model: str) -> str:
    """For a dry run: the engine that a run would choose. Raises InputError if that engine refuses the settings."""
    try:
        source = find_model(spec.adapter or model)
    except LabError:
        if not spec.engine:
            return _describe_either_engine(spec)
        source = None
    engine = choose_engine(spec, source if source and (spec.adapter or lora.is_adapter(source)) else None)
    check_before_download(engine, spec.changed(engine=engine.name))
    return f"{engine.title} on this machine"


def _describe_either_engine(spec: EngineOptions) -> str:
    default, for_peft = engines.engine_of(spec), _for_peft()
    try:
        default.parse_settings(spec.set)
    except InputError as error:
        try:  # The model may be an adapter, for which the other engine's settings would be right.
            for_peft.parse_settings(spec.set)
        except InputError:
            raise error from None
    return (
        f"{default.title} on this machine, or {for_peft.title} for a PEFT adapter "
        "(the model's files could not be listed)"
    )


def _for_peft() -> ManagedEngine:
    return next(each for each in engines.engines_for(on_cluster=False) if each.loads_peft and not each.needs_gpu)


def describe_machine(server: Server, use: DeviceUse) -> None:
    """Records the hardware, and adds the GPUs to the server's telemetry."""
    server.hardware = machine = hardware.describe() | {"weights_mib": use.weights_mib}
    if not use.gpus:
        machine["device"] = f"CPU ({machine['cpu']}, {machine['cores']} cores)"
        return
    server.gpu_count = len(use.gpus)
    machine["device"] = " + ".join(name for name, _ in use.gpus)
    machine["gpus"] = [{"name": name, "memory_mib": memory_mib} for name, memory_mib in use.gpus]
    if handles := use.handles[: len(use.gpus)]:
        server.versions["nvidia_driver"] = nvml.driver_version()
        server.telemetry.append(functools.partial(nvml.read_gpus, handles))
        server.expected_telemetry["gpu_power_w"] = lambda: (
            f"no readings of GPU power, so no energy per token: {nvml.why_no_power(handles)}"
        )
    else:
        server.notes.append(f"{monitoring.NO_GPU_READINGS}: {nvml.why_no_nvml()}.")
