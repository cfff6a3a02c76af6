"""How an engine starts as a process on this machine."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from labctl.engines.engine import ModelConfig, Settings
from labctl.models import lora
from labctl.serving.server import Server
from labctl.spec.target import EngineOptions
from labctl.system import hardware, nvml
from labctl.workload.tokenizer import Tokenizer


class DeviceUse(NamedTuple):
    """What a running engine uses of this machine."""

    # The name and the memory in MiB of each GPU. Empty on the CPU.
    gpus: Sequence[tuple[str, int | None]] = ()
    # NVML's handles of these GPUs, in the same order. Empty if NVML cannot identify them.
    handles: Sequence[Any] = ()
    weights_mib: float | None = None


class Launcher(ABC):
    """Starts one model with one engine, any number of times. Creating it checks the model, and starts nothing."""

    # A subclass sets what it knows of these.
    tokenizer: Tokenizer | None = None
    # The most tokens that a request and its answer may have together.
    context_tokens: int | None = None
    # The model's config.json, if the engine must not get a longer context than the model has.
    config: ModelConfig | None = None

    def __init__(self, spec: EngineOptions, model: lora.ModelWithAdapter, say: Callable[[str], None]) -> None:
        self.spec, self.model, self.say = spec, model, say
        self.nvidia_gpus = nvml.nvidia_gpus()
        # How many GPUs the engine can use here.
        self.gpu_count = len(self.nvidia_gpus)
        self.environment: Mapping[str, str] = os.environ

    @abstractmethod
    def command(self, settings: Settings, port: int, scratch: Path) -> list[str]:
        """Prepares the weights, and returns a command that serves them on this port of 127.0.0.1."""

    def describe(self, server: Server, log: Path) -> DeviceUse:
        """Adds to `server` what only this engine can tell, once it is ready. By default it uses the first GPU."""
        return DeviceUse([hardware.main_device()], self.nvidia_gpus) if self.gpu_count else DeviceUse()
