"""Adds the engine's and the GPU's readings to a point, and says what they show about its figures."""

from typing import NamedTuple

from labctl.core import telemetry
from labctl.core.columns import Columns
from labctl.core.results import Point
from labctl.sites.server import Server


class TelemetryCheck(NamedTuple):
    # The readings to store with the point.
    samples: list[telemetry.Sample]
    problems: list[str]
    warnings: list[str]


def add_telemetry(point: Point, columns: Columns, server: Server, samples: list[telemetry.Sample]) -> TelemetryCheck:
    if lag_s := server.gpu_readings_lag_s:  # Until then they may be of the time before the point.
        samples = [each for each in samples if each.time_s >= lag_s or not each.metric.startswith("gpu_")]
    point.telemetry = telemetry.digest(samples, point.window)
    if (power_w := point.telemetry.get("gpu_power_w_mean")) and point.output_tokens_per_s:
        point.telemetry["joules_per_token"] = power_w / point.output_tokens_per_s
    if point.cache_hit_rate is None:
        point.cache_hit_rate = point.telemetry.get("prefix_cache_hit_rate")
    return TelemetryCheck(samples, [], [])
