"""The steady window, what the server got through in it, and whether its queue grew."""

import itertools

import numpy as np

from labctl.core.results import Interval, Load, Window
from labctl.metrics import intervals
from labctl.metrics.columns import Floats, Timings, known

_SLICES = 10


def steady_window(timings: Timings, load: Load, saturated: bool) -> Window:
    """The time for which the server was under the whole load. The point must have a request that succeeded."""
    begin_s, end_s = _service(timings)
    service_s, first_s = end_s - begin_s, float(timings.start_s[0])
    if load.concurrency:
        spans_s = [_while_all_streams_run(timings)]
    else:
        # The server fills up for as long as its longer requests take.
        filled_s = max(end_s.min(), first_s + np.quantile(service_s if saturated else known(timings.e2e_s), 0.9))
        spans_s = [(float(filled_s), float(timings.start_s[-1]))]
        if saturated:  # Its queue keeps it busy after the last arrival.
            spans_s.append((float(end_s.min()), float(begin_s.max())))
    for start_s, until_s in spans_s:
        if until_s - start_s > np.median(service_s) / 2:
            return Window(start_s, until_s, steady=True)
    return Window(first_s, float(end_s.max()), steady=False)


def _while_all_streams_run(timings: Timings) -> tuple[float, float]:
    """From the end of the first conversation to the end of the first one that no other follows."""
    is_first = timings["turn"] == 0
    is_last = np.ones(len(timings), dtype=bool)
    if not is_first.all():
        is_last[:] = False
        is_last[len(timings) - 1 - np.unique(timings["conversation"][::-1], return_index=True)[1]] = True
    last_start_s = timings.start_s[is_first].max(initial=0)
    not_followed_s = timings.end_s[is_last & (timings.end_s > last_start_s)]
    start_s = timings.end_s[is_last & timings.ok].min(initial=np.inf)
    return float(start_s), float(not_followed_s.min() if len(not_followed_s) else last_start_s)


def _service(timings: Timings) -> tuple[Floats, Floats]:
    """When the server began and ended its work on each request that succeeded."""
    # Waiting in the queue is not service. The quickest TTFT shows what the prompt alone takes.
    begin_s = timings.start_s + timings.ttft_s - np.nanmin(timings.ttft_s)
    return begin_s[timings.ok], timings.end_s[timings.ok]


def per_s(timings: Timings, window: Window, amounts: Floats) -> tuple[float, Interval]:
    """The rate of `amounts` (one for each request) in the window, and its interval from slices of the window.

    A request that straddles an edge counts by the part of its service that lies inside. Whole
    completions would not do: streams of one length end in waves, and the window of four waves
    would hold three waves' completions in two waves' time.
    """
    begin_s, end_s = _service(timings)
    service_s, amounts = np.maximum(end_s - begin_s, 1e-9), amounts[timings.ok]
    edges_s = np.linspace(window.start_s, window.end_s, _SLICES + 1)
    done = [amounts @ np.clip((edge_s - begin_s) / service_s, 0, 1) for edge_s in edges_s]
    rates = np.diff(done) / np.maximum(np.diff(edges_s), 1e-9)
    return float(rates.mean()), intervals.of_mean(rates)


def queue_grew(columns: Timings) -> bool:
    """Whether, under a rate or a trace, requests kept arriving faster than the server finished them.

    Two signs must agree. The requests in flight rise through the point, by more than chance; and
    latency rises too, which it does not while a server with room to spare merely fills up.
    """
    if len(columns) < 8:
        return False
    in_flight = np.arange(len(columns)) - np.searchsorted(np.sort(columns.end_s), columns.start_s)
    # Until the first request ends every server fills up, so that time is left out unless it is most of the point.
    filling = int(np.searchsorted(columns.start_s, columns.end_s[columns.ok].min(initial=np.inf)))
    after = slice(filling if 8 <= filling <= len(columns) / 2 else 0, None)
    quarters = [float(part.mean()) for part in np.array_split(in_flight[after], 4)]
    growth = quarters[-1] - quarters[0]
    rising = all(later > earlier for earlier, later in itertools.pairwise(quarters))
    if not rising or growth < max(2 * np.sqrt(quarters[0] + 1), 0.015 * len(columns)):
        return False
    # A request that got no text waited for at least as long as it lived.
    wait_s = np.fmin(columns["first_s"], columns.end_s) - columns.start_s
    return _rose(wait_s, by=1.5) or _rose(known(columns.tpot_s[after]), by=1.5)


def _rose(values: Floats, by: float) -> bool:
    if len(values) < 8:
        return False
    first, *_, third, last = (float(np.median(part)) for part in np.array_split(values, 4))
    # The last requests can finish quickly only because none follow them.
    return max(third, last) > by * first
