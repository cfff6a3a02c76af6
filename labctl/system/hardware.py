"""This machine: its processor, its memory and its main device."""

import os
import platform
import re
import sys
from pathlib import Path
from typing import Any


def cores() -> int:
    """How many CPU cores this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def describe() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": name[1] if name else platform.processor(),
        "cores": os.cpu_count(),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30, 1),
    }


def main_device() -> tuple[str, int]:
    """The name and the memory in MiB of the first GPU; with none, of the machine."""
    from labctl.system import nvml  # It is slow to import, and a run against --url does not need it.

    if handles := nvml.nvidia_gpus():
        return nvml.name_and_memory_mib(handles[0])
    return "cpu", int(describe()["memory_gib"] * 1024)
