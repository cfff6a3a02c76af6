"""Finds the steady window, the throughput in it, and whether the server's queue grew."""

import itertools

import numpy as np

from labctl.core.results import Interval, Load, ThroughputWindow
from labctl.metrics import intervals
from labctl.metrics.columns import Floats, Timings, known

_SLICES = 10


def steady_window(timings: Timings, load: Load, saturated: bool) -> ThroughputWindow:
    """The time during which the server was under full load. At least one request must have succeeded."""
    begin_s, end_s = _service_spans(timings)
    service_s, first_s = end_s - begin_s, float(timings.start_s[0])
    if load.concurrency:
        spans_s = [_while_all_streams_run(timings)]
    else:
        # The ramp-up lasts as long as the slower requests take.
        filled_s = max(end_s.min(), first_s + np.quantile(service_s if saturated else known(timings.e2e_s), 0.9))
        spans_s = [(float(filled_s), float(timings.start_s[-1]))]
        if saturated:  # Its queue keeps it busy after the last arrival.
            spans_s.append((float(end_s.min()), float(begin_s.max())))
    for start_s, until_s in spans_s:
        if until_s - start_s > np.median(service_s) / 2:
            return ThroughputWindow(start_s, until_s, steady=True)
    return ThroughputWindow(first_s, float(end_s.max()), steady=False)


def _while_all_streams_run(timings: Timings) -> tuple[float, float]:
    """From the end of the first conversation until the first stream has no more conversations to send."""
    is_first = timings["turn"] == 0
    is_last = np.full(len(timings), is_first.all())  # Without later turns, each request is a whole conversation.
    is_last[len(timings) - 1 - np.unique(timings["conversation"][::-1], return_index=True)[1]] = True
    last_start_s = timings.start_s[is_first].max(initial=0)
    not_followed_s = timings.end_s[is_last & (timings.end_s > last_start_s)]
    start_s = timings.end_s[is_last & timings.ok].min(initial=np.inf)
    return float(start_s), float(not_followed_s.min() if len(not_followed_s) else last_start_s)


def _service_spans(timings: Timings) -> tuple[Floats, Floats]:
    """When the server began and ended its work on each request that succeeded."""
    # Waiting in the queue is not service. The quickest TTFT shows what the prompt alone takes.
    begin_s = timings.start_s + timings.first_output_s - np.nanmin(timings.first_output_s)
    return begin_s[timings.ok], timings.end_s[timings.ok]


def per_s(timings: Timings, window: ThroughputWindow, amounts: Floats) -> tuple[float, Interval]:
    """Returns the rate of `amounts`, one for each request, in the window. Slices of it give the interval."""
    rates = rates_between(timings, np.linspace(window.start_s, window.end_s, _SLICES + 1), amounts)
    return float(rates.mean()), intervals.of_mean(rates)


def rates_between(timings: Timings, edges_s: Floats, amounts: Floats) -> Floats:
    """Returns the rate of `amounts` in each slice of time between two of the edges.

    A request that crosses an edge counts by the share of its service time that is inside. Counting only
    finished requests would be wrong, because streams of equal length finish in waves: the window of four waves would
    count three waves' requests in two waves' time.
    """
    begin_s, end_s = _service_spans(timings)
    service_s, amounts = np.maximum(end_s - begin_s, 1e-9), amounts[timings.ok]
    done = [amounts @ np.clip((edge_s - begin_s) / service_s, 0, 1) for edge_s in edges_s]
    return np.asarray(np.diff(done) / np.maximum(np.diff(edges_s), 1e-9))


def queue_grew(timings: Timings) -> bool:
    """Whether, under a rate or a trace, requests kept arriving faster than the server finished them.

    Two things must both be true. The number of requests in flight rises significantly during the point.
    Latency rises too, which does not happen during the ramp-up of a server that has spare capacity.
    """
    if len(timings) < 8:
        return False
    in_flight = np.arange(len(timings)) - np.searchsorted(np.sort(timings.end_s), timings.start_s)
    # The time until the first request ends is ramp-up, so it is left out unless it is most of the point.
    filling = int(np.searchsorted(timings.start_s, timings.end_s[timings.ok].min(initial=np.inf)))
    after = slice(filling if 8 <= filling <= len(timings) / 2 else 0, None)
    quarters = [float(part.mean()) for part in np.array_split(in_flight[after], 4)]
    growth = quarters[-1] - quarters[0]
    rising = all(later > earlier for earlier, later in itertools.pairwise(quarters))
    if not rising or growth < max(2 * np.sqrt(quarters[0] + 1), 0.015 * len(timings)):
        return False
    # A request that got no text waited for at least as long as it lived.
    wait_s = np.fmin(timings["first_s"], timings.end_s) - timings.start_s
    return _increased(wait_s, factor=1.5) or _increased(known(timings.tpot_s[after]), factor=1.5)


def _increased(values: Floats, factor: float) -> bool:
    if len(values) < 8:
        return False
    first, *_, third, last = (float(np.median(part)) for part in np.array_split(values, 4))
    # The last requests can finish quickly only because none follow them.
    return max(third, last) > factor * first
