"""This machine's NVIDIA GPUs, through the driver's NVML library."""

import contextlib
import os
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import pynvml


def nvidia_gpus() -> list[Any]:
    """NVML's handles of the GPUs that a CUDA program sees, in its order under CUDA_DEVICE_ORDER=PCI_BUS_ID."""
    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return handles
    return [
        handle
        for name in map(str.strip, visible.split(","))
        for index, handle in enumerate(handles)
        if name == str(index) or (name.startswith("GPU-") and pynvml.nvmlDeviceGetUUID(handle).startswith(name))
    ]


def name_and_memory_mib(handle: Any) -> tuple[str, int]:
    return pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetMemoryInfo(handle).total >> 20


def compute_capability(handle: Any) -> tuple[int, int]:
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    return major, minor


def driver_version() -> str:
    return str(pynvml.nvmlSystemGetDriverVersion())


def why_no_nvml() -> str:
    """Why NVML has no handle for the GPU that an engine uses."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return f"labctl reads only NVIDIA GPUs, through the driver's NVML library, which did not start ({error})"
    return "NVML cannot tell which GPU the engine uses; that needs a CUDA build of the engine, and a whole GPU, not MIG"


def why_no_power(handles: Sequence[Any]) -> str:
    try:
        for handle in handles:
            pynvml.nvmlDeviceGetPowerUsage(handle)
    except pynvml.NVMLError as error:
        return f"NVML does not report it for this GPU ({error})"
    return "NVML returned no reading during the point"


def read_gpus(handles: Sequence[Any]) -> dict[str, float]:
    """Utilisation is the mean over the GPUs, and the other readings are sums. Unsupported readings are left out."""
    readers: dict[str, Callable[[Any], float]] = {
        "gpu_use": lambda handle: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100,
        "gpu_memory_mib": lambda handle: pynvml.nvmlDeviceGetMemoryInfo(handle).used / 2**20,
        "gpu_power_w": lambda handle: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000,
        "gpu_energy_j": lambda handle: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000,
    }
    readings: dict[str, float] = {}
    for metric, read in readers.items():
        with contextlib.suppress(pynvml.NVMLError):
            readings[metric] = (fmean if metric == "gpu_use" else sum)([read(handle) for handle in handles])
    return readings
