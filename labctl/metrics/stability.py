"""Detects whether the server stalled, or its latency drifted, during a point."""

from typing import NamedTuple

import numpy as np

from labctl.core.results import Point
from labctl.metrics import intervals
from labctl.metrics.columns import Floats, RecordColumns, known

# A stall is a time with no output that lasts at least this long, and this many times the usual TTFT and the usual gap
# between chunks.
_MIN_STALL_S, _STALL_TTFTS, _STALL_GAPS = 0.5, 4, 10
# To detect drift, the steady window is split into this many parts. A part with fewer requests is ignored.
_PARTS, _MIN_REQUESTS = 5, 8
# A smaller change, as a ratio or in seconds, is not reported.
_DRIFT_RATIO = 1.25
_MIN_DRIFT_S = {"tpot": 0.001, "ttft": 0.01, "e2e": 0.01}


class Drift(NamedTuple):
    """A latency's median in an earlier and a later part of the point, and when the later part began."""

    latency: str
    earlier_s: float
    later_s: float
    at_s: float


def stalls_s(columns: RecordColumns) -> Floats:
    """The length of each unusually long time in which requests were waiting and no stream received any text."""
    if columns.ok.sum() < _MIN_REQUESTS or np.nansum(columns["hidden_tokens"]):  # Hidden reasoning looks the same.
        return np.array([])
    inputs = known(columns.of_ok("input_tokens"))
    longest_prompt = float(inputs.max() / np.quantile(inputs, 0.25)) if len(inputs) else 1.0
    sampled_gaps_s = columns.itl_s[:: 1 + len(columns.itl_s) // 10_000]
    limit_s = max(
        _MIN_STALL_S,
        _STALL_TTFTS * float(np.nanquantile(columns.first_output_s, 0.25)) * longest_prompt,
        _STALL_GAPS * float(np.median(sampled_gaps_s)) if len(sampled_gaps_s) else 0,
    )
    begins_s, ends_s = _streaming_spans(columns, limit_s)
    silent_from_s, silent_until_s = np.maximum.accumulate(ends_s)[:-1], begins_s[1:]
    # A silence counts from the start of the oldest request that was still waiting at its end.
    oldest = np.searchsorted(np.maximum.accumulate(columns.end_s[columns.ok]), silent_until_s - 1e-3)
    waiting_from_s = columns.start_s[columns.ok][np.minimum(oldest, columns.ok.sum() - 1)]
    silences_s = silent_until_s - np.maximum(silent_from_s, waiting_from_s)
    return np.asarray(silences_s[silences_s > limit_s])


def _streaming_spans(columns: RecordColumns, longest_gap_s: float) -> tuple[Floats, Floats]:
    """Splits the streams at gaps over `longest_gap_s`. Returns the parts' start and end times, in order of start."""
    # An answer that was not streamed has no `first_s`.
    begins_s = list(np.fmin(columns["first_s"], columns["last_s"])[columns.ok])
    ends_s = list(columns["last_s"][columns.ok])
    gaps_until = np.cumsum([len(record.gaps_s) // 4 for record in columns.successes])
    for index in np.unique(np.searchsorted(gaps_until, np.flatnonzero(columns.itl_s > longest_gap_s), "right")):
        gaps_s = np.frombuffer(columns.successes[index].gaps_s, dtype=np.float32)
        long = gaps_s > longest_gap_s
        resumed_s = begins_s[index] + np.cumsum(gaps_s, dtype=np.float64)[long]
        paused_s = resumed_s - gaps_s[long]
        begins_s += list(resumed_s)
        ends_s += [*paused_s[1:], ends_s[index]]
        ends_s[index] = paused_s[0]
    order = np.argsort(begins_s)
    return np.array(begins_s)[order], np.array(ends_s)[order]


def drift(point: Point, columns: RecordColumns) -> Drift | None:
    """Returns a large and statistically significant change in a latency between parts of the steady window."""
    window = point.window
    if not window or not window.steady or point.saturated or point.load.trace:  # Then the load itself changes.
        return None
    # Later turns have longer prompts, so only first turns are compared.
    inside = (columns.start_s >= window.start_s) & (columns.end_s <= window.end_s) & (columns["turn"] == 0)
    edges_s = np.linspace(window.start_s, window.end_s, _PARTS + 1)
    part_of = np.searchsorted(edges_s, columns.start_s, "right") - 1
    # An answer that is not streamed has only e2e. Under a rate, that also changes with each burst of arrivals.
    for name in ["e2e"] if point.texts_per_request and point.load.concurrency else ["tpot", "ttft"]:
        parts = {part: known(columns.latency_s(name)[inside & (part_of == part)]) for part in range(_PARTS)}
        medians_s = {part: float(np.median(each)) for part, each in parts.items() if len(each) >= _MIN_REQUESTS}
        if not medians_s:
            continue
        fast, *_, slow = sorted([*medians_s, *medians_s], key=medians_s.__getitem__)
        if medians_s[slow] < max(_DRIFT_RATIO * medians_s[fast], medians_s[fast] + _MIN_DRIFT_S[name]):
            continue
        # Queueing alone can move the median. The fastest requests did not queue, so they show the server's own speed.
        fast_high_s = intervals.of_quantile(parts[fast], 0.5)[1] or parts[fast].max()
        if np.quantile(parts[slow], 0.1) > max(fast_high_s, _DRIFT_RATIO * np.quantile(parts[fast], 0.1)):
            earlier, later = sorted((fast, slow))
            return Drift(name, medians_s[earlier], medians_s[later], float(edges_s[later]))
    return None
