"""Decides whether a run is significantly worse than its baseline, and by enough to matter."""

import math
from collections.abc import Iterator, Sequence
from statistics import NormalDist
from typing import Literal

from msgspec import Struct

from labctl.core.point_figures import generates, throughput_name
from labctl.core.results import Interval, Load, Point
from labctl.metrics.intervals import ALPHA, binomial

_LATENCIES = ("ttft_ms.p50", "ttft_ms.p95", "tpot_ms.p50", "tpot_ms.p95", "e2e_ms.p50")
# A smaller change is within the normal variation of one machine from one minute to the next.
_MIN_CHANGE = {"ttft_ms": 2.0, "ttfat_ms": 2.0, "e2e_ms": 2.0, "tpot_ms": 0.1, "failed_share": 0.001}
# To pass, a run must rule out that a median or its throughput got worse by this share.
_LARGE_CHANGE = 0.3
# Time spent in a queue is too noisy for that, even over thousands of requests. From this many requests on, the
# medians that include it are judged by their measured change.
_ENOUGH_REQUESTS = 100
# Tail latencies and failures are always judged by their measured change. The first limit is a share of the baseline,
# and the second is a share of all requests.
_LARGE_TAIL_CHANGE = 0.5
_LARGE_FAILURE_CHANGE = 0.01
# A throughput's interval comes from ten slices of time. With fewer requests than slices, it is too narrow.
_MIN_THROUGHPUT_REQUESTS = 10

# A value, and the low and high ends of its interval.
_Bounded = tuple[float, float, float]


class Difference(Struct):
    load: Load
    figure: str
    baseline: float
    value: float
    # Of `value` − `baseline`. All the intervals of one comparison hold together with 95% confidence.
    interval: Interval
    # "same" means within the tolerance. "unclear" means a larger change that is not significant.
    verdict: Literal["worse", "better", "same", "unclear", "too few requests"]
    # Whether a large regression cannot be ruled out here. If so, the run cannot pass.
    inconclusive: bool = False


def differences(pairs: Sequence[tuple[Point, Point]], tolerance: float) -> list[Difference]:
    """Compares each baseline point with its match. A change counts if all of its interval is beyond `tolerance`."""
    figures = [(old.load, min(old.ok, new.ok), *each) for old, new in pairs for each in _figures(old, new)]
    # Bonferroni's correction: the more figures are compared, the wider each interval must be.
    widening = NormalDist().inv_cdf(1 - ALPHA / 2 / max(1, len(figures))) / NormalDist().inv_cdf(1 - ALPHA / 2)
    return [_difference(*each, tolerance, widening) for each in figures]


def _difference(
    load: Load, requests: int, name: str, before: _Bounded, after: _Bounded, tolerance: float, widening: float
) -> Difference:
    (old, old_low, old_high), (new, new_low, new_high) = before, after
    # Zou and Donner's way to join two intervals that need not be symmetric (Statistics in Medicine 27, 2008).
    below, above = math.hypot(new - new_low, old_high - old), math.hypot(new_high - new, old - old_low)
    low, high = new - old - widening * below, new - old + widening * above
    interval = (low if math.isfinite(low) else None, high if math.isfinite(high) else None)
    margin = max(tolerance * old, _MIN_CHANGE.get(name.partition(".")[0], 0))
    # From here on, a positive change means worse.
    change, less, more = (old - new, above, below) if name.endswith("_per_s") else (new - old, below, above)
    if change - widening * less > margin:
        return Difference(load, name, old, new, interval, "worse")
    if change + widening * more < -margin:
        return Difference(load, name, old, new, interval, "better")
    # A run passes only if every figure does, so these limits need no widening.
    if name == "failed_share":
        inconclusive = change > max(_LARGE_FAILURE_CHANGE, margin)
    elif name.endswith(".p95"):
        inconclusive = change > max(_LARGE_TAIL_CHANGE * old, 2 * margin) or change - less > margin
    elif requests >= _ENOUGH_REQUESTS and not name.startswith(("tpot", "output")):
        inconclusive = change > max(_LARGE_CHANGE * old, 2 * margin) or change - less > margin
    else:
        inconclusive = change + more > max(_LARGE_CHANGE * old, 2 * margin) or change - less > margin
    if None in interval:
        return Difference(load, name, old, new, interval, "too few requests", inconclusive)
    same = abs(change) <= margin and not inconclusive
    return Difference(load, name, old, new, interval, "same" if same else "unclear", inconclusive)


def lacks_throughput(old: Point, new: Point) -> bool:
    """Whether throughput should be compared, and one of the points did not measure it."""
    return _server_sets_throughput(old, new) and not all(
        _with_interval(each, throughput_name(each)) for each in (old, new)
    )


def _server_sets_throughput(old: Point, new: Point) -> bool:
    """If the server keeps up with a rate, the throughput is just that rate, and says nothing about the server."""
    return bool(old.load.concurrency) or old.saturated or new.saturated


def _figures(old: Point, new: Point) -> Iterator[tuple[str, _Bounded, _Bounded]]:
    names = list(_LATENCIES) if generates([old]) else ["e2e_ms.p50", "e2e_ms.p95"]
    if old.reasons or new.reasons:
        names += ["ttfat_ms.p50", "ttfat_ms.p95"]
    if old.saturated:  # Then TTFT and e2e only show how long the queue has grown.
        names = [name for name in names if name.startswith("tpot")]
    if _server_sets_throughput(old, new):
        names.append(throughput_name(old))
    for name in names:
        if (before := _with_interval(old, name)) and (after := _with_interval(new, name)):
            yield name, before, after
    if old.failed or new.failed:
        yield "failed_share", _failed_share(old), _failed_share(new)


def _with_interval(point: Point, name: str) -> _Bounded | None:
    if (value := point.figure(name)) is None or (name.endswith("_per_s") and not point.steady):
        return None
    low, high = point.intervals.get(name, (None, None))
    if name.endswith("_per_s") and point.ok < _MIN_THROUGHPUT_REQUESTS:
        low = high = None
    return value, -math.inf if low is None else low, math.inf if high is None else high


def _failed_share(point: Point) -> _Bounded:
    count = point.ok + point.failed
    return point.failed / count, *binomial(point.failed / count, count)
