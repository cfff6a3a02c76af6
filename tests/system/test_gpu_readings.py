"""NVML's calls are replaced here: the units are those of NVIDIA's API reference."""

from types import SimpleNamespace

import pynvml
import pytest

from labctl.core.results import ThroughputWindow
from labctl.metrics.telemetry import TelemetrySample, summarise
from labctl.system import nvml


@pytest.fixture
def two_gpus(monkeypatch):
    def unsupported(handle):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    calls = {
        "Init": lambda: None,
        "DeviceGetCount": lambda: 2,
        "DeviceGetHandleByIndex": lambda index: index,
        "DeviceGetUUID": lambda handle: f"GPU-{handle}abc",
        "DeviceGetUtilizationRates": lambda handle: SimpleNamespace(gpu=(20, 80)[handle]),
        "DeviceGetMemoryInfo": lambda handle: SimpleNamespace(used=2**30),
        "DeviceGetPowerUsage": lambda handle: 150_000,
        "DeviceGetTotalEnergyConsumption": unsupported,
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", call)


@pytest.mark.parametrize(("visible", "handles"), [("1,0", [1, 0]), ("GPU-1a", [1]), ("", [])])
def test_only_the_gpus_that_the_engine_sees_are_read(two_gpus, monkeypatch, visible, handles):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert nvml.nvidia_gpus() == handles


def test_what_a_card_cannot_report_is_left_out(two_gpus):
    assert nvml.read_gpus([0, 1]) == {"gpu_use": 0.5, "gpu_memory_mib": 2048, "gpu_power_w": 300}


def test_counters_give_their_growth_and_gauges_their_mean_in_the_window():
    series = {"gpu_energy_j": (100, 150, 300), "gpu_power_w": (10, 200, 400), "preemptions": (5, 0, 9)}
    samples = [
        TelemetrySample(time_s, name, value) for name, values in series.items() for time_s, value in enumerate(values)
    ]
    figures = {"gpu_energy_j": 200, "gpu_power_w_max": 400, "gpu_power_w_mean": 300}
    assert summarise(samples, ThroughputWindow(0.5, 2, steady=True)) == figures
