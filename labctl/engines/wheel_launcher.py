"""Starts an engine that is a Python package, and that reads a model's files as they are on the hub."""

from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from labctl.engines.engine import ManagedEngine, Settings
from labctl.engines.launcher import DeviceUse, Launcher
from labctl.engines.wheel import Wheel
from labctl.models import hub, lora
from labctl.models.architecture import context_of
from labctl.serving.server import Server
from labctl.spec.target import EngineOptions
from labctl.system import nvml
from labctl.workload.tokenizer import Tokenizer


class WheelLauncher(Launcher):
    wheel: ClassVar[Wheel]

    def __init__(
        self, engine: ManagedEngine, spec: EngineOptions, model: lora.ModelWithAdapter, say: Callable[[str], None]
    ) -> None:
        super().__init__(spec, model, say)
        self._engine = engine
        self.folders = folders = model.folders(Tokenizer.named(spec.tokenizer).folder if spec.tokenizer else None)
        engine.check_model(spec, folders, None)
        self.config = hub.config_in(Path(folders.base))
        self.context_tokens = engine.parse_settings(spec.set).get("max_model_len") or context_of(self.config)
        self.tokenizer = Tokenizer.from_model_folder(spec.model[0], Path(folders.tokenizer), spec.request_kind)

    @abstractmethod
    def arguments(self, settings: Settings) -> list[str]:
        """What follows `serve`, without the address."""

    @abstractmethod
    def runs_on_cpu(self, server: Server, log: str) -> bool:
        """A build from PATH may be one for the CPU, also on a machine that has a GPU."""

    def command(self, settings: Settings, port: int, scratch: Path) -> list[str]:
        program, self.environment = self.wheel.find(self.say)
        self.model.fetch_weights()
        return [str(program), "serve", *self.arguments(settings), "--host=127.0.0.1", f"--port={port}"]

    def describe(self, server: Server, log: Path) -> DeviceUse:
        if names := self.wheel.users_variables():
            server.notes.append(f"{self.wheel.title} also read these environment variables: {', '.join(names)}.")
        if self.runs_on_cpu(server, log.read_text(errors="replace")):
            return DeviceUse()
        handles = self.nvidia_gpus[: self._engine.gpus_needed(server.settings)]
        return DeviceUse([nvml.name_and_memory_mib(each) for each in handles] or [("unknown GPU", None)], handles)
