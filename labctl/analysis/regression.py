"""Whether a run is worse than its baseline, by more than chance and by enough to matter."""

import math
from collections.abc import Iterator, Sequence
from statistics import NormalDist
from typing import Literal

from msgspec import Struct

from labctl.core.results import Interval, Load, Point
from labctl.metrics.intervals import ALPHA, binomial

_LATENCIES = ("ttft_ms.p50", "ttft_ms.p95", "tpot_ms.p50", "tpot_ms.p95", "e2e_ms.p50")
# Below these, a change is within what a machine does to itself from one minute to the next.
_LEAST = {"ttft_ms": 2.0, "ttfat_ms": 2.0, "e2e_ms": 2.0, "tpot_ms": 0.1, "failed_share": 0.001}
# To pass, a run must rule out that a median or its throughput got worse by this share.
_LARGE = 0.3
# Time spent in a queue is too noisy for that, even over thousands of requests. From this many requests on, the
# medians that include it are judged by their measured change.
_DECENT_REQUESTS = 100
# Tails and failures are always judged so: by a share of the baseline, and by a share of all requests.
_LARGE_IN_A_TAIL = 0.5
_LARGE_IN_FAILURES = 0.01
# A throughput's interval comes from ten slices of time. With fewer requests than slices, it looks narrow and is not.
_FEWEST_FOR_THROUGHPUT = 10

# A figure, and the ends of its interval.
_Estimate = tuple[float, float, float]


class Difference(Struct):
    load: Load
    figure: str
    baseline: float
    value: float
    # Of `value` − `baseline`. All the intervals of one comparison hold together with 95% confidence.
    interval: Interval
    # "same" means within the tolerance. "unclear" is neither that nor a proven change.
    verdict: Literal["worse", "better", "same", "unclear", "too few requests"]
    # Whether a large regression may hide here, so that the run cannot pass.
    inconclusive: bool = False


def differences(pairs: Sequence[tuple[Point, Point]], tolerance: float) -> list[Difference]:
    """For each baseline point and its match. A change counts if its whole interval lies beyond `tolerance`."""
    figures = [(old.load, min(old.ok, new.ok), *each) for old, new in pairs for each in _figures(old, new)]
    # Bonferroni's correction: the more figures are looked at, the surer each must be.
    widening = NormalDist().inv_cdf(1 - ALPHA / 2 / max(1, len(figures))) / NormalDist().inv_cdf(1 - ALPHA / 2)
    return [_difference(*each, tolerance, widening) for each in figures]


def _difference(
    load: Load, requests: int, name: str, before: _Estimate, after: _Estimate, tolerance: float, widening: float
) -> Difference:
    (old, old_low, old_high), (new, new_low, new_high) = before, after
    # Zou and Donner's way to join two intervals that need not be symmetric (Statistics in Medicine 27, 2008).
    below, above = math.hypot(new - new_low, old_high - old), math.hypot(new_high - new, old - old_low)
    low, high = new - old - widening * below, new - old + widening * above
    interval = (low if math.isfinite(low) else None, high if math.isfinite(high) else None)
    margin = max(tolerance * old, _LEAST.get(name.partition(".")[0], 0))
    # From here on, a positive change is for the worse.
    change, less, more = (old - new, above, below) if name.endswith("_per_s") else (new - old, below, above)
    if change - widening * less > margin:
        return Difference(load, name, old, new, interval, "worse")
    if change + widening * more < -margin:
        return Difference(load, name, old, new, interval, "better")
    # A run passes only if every figure does, so these limits need no widening.
    if name == "failed_share":
        inconclusive = change > max(_LARGE_IN_FAILURES, margin)
    elif name.endswith(".p95"):
        inconclusive = change > max(_LARGE_IN_A_TAIL * old, 2 * margin) or change - less > margin
    elif requests >= _DECENT_REQUESTS and not name.startswith(("tpot", "output")):
        inconclusive = change > max(_LARGE * old, 2 * margin) or change - less > margin
    else:
        inconclusive = change + more > max(_LARGE * old, 2 * margin) or change - less > margin
    if None in interval:
        return Difference(load, name, old, new, interval, "too few requests", inconclusive)
    same = abs(change) <= margin and not inconclusive
    return Difference(load, name, old, new, interval, "same" if same else "unclear", inconclusive)


def lacks_throughput(old: Point, new: Point) -> bool:
    """Whether throughput should be compared, and one of the points did not measure it."""
    return _server_sets_throughput(old, new) and not all(_estimate(each, "output_tokens_per_s") for each in (old, new))


def _server_sets_throughput(old: Point, new: Point) -> bool:
    """Under a rate that is kept up with, throughput is only that rate."""
    return bool(old.load.concurrency) or old.saturated or new.saturated


def _figures(old: Point, new: Point) -> Iterator[tuple[str, _Estimate, _Estimate]]:
    names = list(_LATENCIES)
    if old.reasons or new.reasons:
        names += ["ttfat_ms.p50", "ttfat_ms.p95"]
    if old.saturated:  # In a growing queue, latency is only the queue's length.
        names = [name for name in names if name.startswith("tpot")]
    if _server_sets_throughput(old, new):
        names.append("output_tokens_per_s")
    for name in names:
        if (before := _estimate(old, name)) and (after := _estimate(new, name)):
            yield name, before, after
    if old.failed or new.failed:
        yield "failed_share", _failures(old), _failures(new)


def _estimate(point: Point, name: str) -> _Estimate | None:
    if (value := point.figure(name)) is None or (name.endswith("_per_s") and not point.steady):
        return None
    low, high = point.intervals.get(name, (None, None))
    if name.endswith("_per_s") and point.ok < _FEWEST_FOR_THROUGHPUT:
        low = high = None
    return value, -math.inf if low is None else low, math.inf if high is None else high


def _failures(point: Point) -> _Estimate:
    count = point.ok + point.failed
    return point.failed / count, *binomial(point.failed / count, count)
