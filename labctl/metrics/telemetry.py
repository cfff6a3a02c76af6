"""Samples of the engine's and the GPU's metrics during a point, and their summary."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import NamedTuple

from labctl.core.results import ThroughputWindow
from labctl.metrics import engine_timings

# These only increase, so a point reports how much they grew.
COUNTERS = (
    "prefix_cache_queries",
    "prefix_cache_hits",
    "preemptions",
    "draft_tokens",
    "accepted_tokens",
    "gpu_energy_j",
    *engine_timings.COUNTERS,
)


class TelemetrySample(NamedTuple):
    time_s: float
    metric: str
    value: float


def summarise(samples: Iterable[TelemetrySample], window: ThroughputWindow | None) -> dict[str, float]:
    """Returns each counter's increase over the point, and each gauge's maximum and its mean in the window."""
    series: dict[str, list[TelemetrySample]] = defaultdict(list)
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


def acceptance_rate(figures: Mapping[str, float]) -> float | None:
    """Of speculative decoding. vLLM has counters. SGLang has a gauge, which is 0 when it does not speculate."""
    if figures.get("draft_tokens") and "accepted_tokens" in figures:
        return figures["accepted_tokens"] / figures["draft_tokens"]
    return figures.get("acceptance_rate_mean") or None
