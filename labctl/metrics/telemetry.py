"""Readings of the engine and the GPU during a point, and what they come to."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from labctl.core.results import Window
from labctl.metrics import engine_timings

# These only ever rise: a point's figure is their growth.
COUNTERS = ("prefix_cache_queries", "prefix_cache_hits", "preemptions", "gpu_energy_j", *engine_timings.COUNTERS)


class Sample(NamedTuple):
    time_s: float
    metric: str
    value: float


def digest(samples: Iterable[Sample], window: Window | None) -> dict[str, float]:
    """Each counter's growth over the point; each gauge's highest value, and its mean in the window."""
    series: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        series[sample.metric].append(sample)
    figures = {}
    for metric, readings in series.items():
        values = [reading.value for reading in readings]
        if metric not in COUNTERS:
            figures[f"{metric}_max"] = max(values)
            if window and (inside := [r.value for r in readings if window.start_s <= r.time_s <= window.end_s]):
                figures[f"{metric}_mean"] = fmean(inside)
        elif len(values) > 1 and values == sorted(values):  # A counter that fell was restarted.
            figures[metric] = values[-1] - values[0]
    if figures.get("prefix_cache_queries") and "prefix_cache_hits" in figures:
        figures["prefix_cache_hit_rate"] = figures["prefix_cache_hits"] / figures["prefix_cache_queries"]
    return figures
