"""What a run records of this machine."""

import functools
from collections.abc import Sequence
from typing import Any

from labctl.serving import monitoring
from labctl.serving.server import Server
from labctl.system import hardware


def describe(
    server: Server, cards: Sequence[tuple[str, int]], handles: Sequence[Any], weights_mib: float | None
) -> None:
    """`cards` are the name and the MiB of each GPU in use, and `handles` NVML's for them, if it has any."""
    server.hardware = machine = hardware.describe() | {"weights_mib": weights_mib}
    if not cards:
        machine["device"] = f"CPU ({machine['cpu']}, {machine['cores']} cores)"
        return
    server.gpu_count = len(cards)
    machine["device"] = " + ".join(name for name, _ in cards)
    machine["gpus"] = [{"name": name, "memory_mib": memory_mib} for name, memory_mib in cards]
    if handles:
        server.versions["nvidia_driver"] = hardware.driver_version()
        server.telemetry = [*server.telemetry, functools.partial(hardware.read_gpus, handles[: len(cards)])]
        server.expected_telemetry["gpu_power_w"] = lambda: (
            f"no readings of GPU power, so no energy per token: {hardware.why_no_power(handles[: len(cards)])}"
        )
    else:
        server.notes.append(f"{monitoring.NO_GPU_READINGS}: {hardware.why_no_nvml()}.")
