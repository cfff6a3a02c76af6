"""Starts SGLang on this machine."""

import re
import tempfile
from pathlib import Path

from labctl.engines.engine import Settings
from labctl.engines.sglang import sglang_settings
from labctl.engines.wheel import Wheel
from labctl.engines.wheel_launcher import WheelLauncher
from labctl.serving.server import Server
from labctl.system import nvml

# By default each request to /health generates a token, and takes at least a second.
QUIET_HEALTH_CHECK = {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}
# Without SGLANG_HOST_IP, SGLang opens a socket toward a public address to learn its own.
WHEEL = Wheel("SGLang", "sglang", sglang_settings.table().version, {"SGLANG_HOST_IP": "127.0.0.1"} | QUIET_HEALTH_CHECK)


class SglangLauncher(WheelLauncher):
    wheel = WHEEL

    def command(self, settings: Settings, port: int, scratch: Path) -> list[str]:
        command = super().command(settings, port, scratch)
        # Its processes find each other through a new file. torch's default, a TCP store, listens on every address.
        with tempfile.NamedTemporaryFile(prefix="labctl-sglang-", delete=False) as file:
            store = f"file://{file.name}"
        self.environment = {**self.environment, "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": store}
        return command

    def arguments(self, settings: Settings) -> list[str]:
        gpu_mib = nvml.name_and_memory_mib(self.nvidia_gpus[0])[1] if self.nvidia_gpus else None
        return [
            f"--model-path={self.folders.base}",
            *sglang_settings.arguments(self.spec, self.folders, settings, gpu_mib),
        ]

    def runs_on_cpu(self, server: Server, log: str) -> bool:
        device = re.search(rb'"device": ?"(\w+)"', server.endpoint.page("/server_info", timeout_s=10) or b"")
        return device[1] == b"cpu" if device else not self.gpu_count
