"""Starts vLLM on this machine."""

import re

from labctl.engines.engine import Settings
from labctl.engines.vllm import vllm_flags, vllm_model, vllm_settings
from labctl.engines.wheel import Wheel
from labctl.engines.wheel_launcher import WheelLauncher
from labctl.serving.server import Server

# Without VLLM_HOST_IP, vLLM opens a socket toward a public address to learn its own, and then listens on that.
WHEEL = Wheel("vLLM", "vllm", vllm_flags.table().version, {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"})


class VllmLauncher(WheelLauncher):
    wheel = WHEEL

    def arguments(self, settings: Settings) -> list[str]:
        return [self.folders.base, *vllm_settings.arguments(vllm_model.flags(self.spec, self.folders, settings))]

    def runs_on_cpu(self, server: Server, log: str) -> bool:
        devices = re.findall(r"\bdevice_config=(\w+)", log)
        return devices[-1] == "cpu" if devices else not self.gpu_count
