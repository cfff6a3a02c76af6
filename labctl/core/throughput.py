"""The steady window, what the server got through in it, and whether its queue grew."""

import itertools

import numpy as np

from labctl.core import intervals
from labctl.core.columns import Floats, Timings, known
from labctl.core.results import Interval, Window

_SLICES = 10


class Throughput:
    """Counts over a point's window. The point must have a request that succeeded.

    A request that straddles an edge counts by the part of its service that lies inside. Whole
    completions would not do: streams of one length end in waves, and the window of four waves
    would hold three waves' completions in two waves' time.
    """

    def __init__(self, columns: Timings) -> None:
        self._ok = columns.ok
        self._end_s = columns.end_s[columns.ok]
        # Waiting in the queue is not service. The quickest TTFT shows what the prompt alone takes.
        self._begin_s = (columns.start_s + columns.ttft_s - np.nanmin(columns.ttft_s))[columns.ok]
        self._service_s = np.maximum(self._end_s - self._begin_s, 1e-9)
        # With several turns, the load is steady from the first whole conversation to the last new one.
        turn = columns["turn"][columns.ok]
        start_s = float(self._end_s[turn == turn.max()].min())
        end_s = float(columns.start_s[columns["turn"] == 0].max())
        if end_s - start_s > np.median(self._service_s) / 2:
            self.window = Window(start_s, end_s, steady=True)
        else:
            self.window = Window(float(columns.start_s[0]), float(self._end_s.max()), steady=False)

    def per_s(self, amounts: Floats) -> tuple[float, Interval]:
        """The rate of `amounts` (one for each request), and its interval from slices of the window."""
        edges_s = np.linspace(self.window.start_s, self.window.end_s, _SLICES + 1)
        amounts = amounts[self._ok]
        done = [amounts @ np.clip((edge_s - self._begin_s) / self._service_s, 0, 1) for edge_s in edges_s]
        rates = np.diff(done) / np.maximum(np.diff(edges_s), 1e-9)
        return float(rates.mean()), intervals.of_mean(rates) if self.window.steady else (None, None)


def queue_grew(columns: Timings) -> bool:
    """Whether, under a rate or a trace, requests kept arriving faster than the server finished them.

    Two signs must agree. The requests in flight rise through the point, by more than chance; and
    latency rises too, which it does not while a server with room to spare merely fills up.
    """
    if len(columns) < 8:
        return False
    in_flight = np.arange(len(columns)) - np.searchsorted(np.sort(columns.end_s), columns.start_s)
    quarters = [float(part.mean()) for part in np.array_split(in_flight, 4)]
    growth = quarters[-1] - quarters[0]
    rising = all(later > earlier for earlier, later in itertools.pairwise(quarters))
    if not rising or growth < max(2 * np.sqrt(quarters[0] + 1), 0.015 * len(columns)):
        return False
    # A request that got no text waited for at least as long as it lived.
    wait_s = np.fmin(columns["first_s"], columns.end_s) - columns.start_s
    return _rose(wait_s, by=1.5) or _rose(known(columns.tpot_s), by=1.5)


def _rose(values: Floats, by: float) -> bool:
    if len(values) < 8:
        return False
    first, *_, third, last = (float(np.median(part)) for part in np.array_split(values, 4))
    # The last requests can finish quickly only because none follow them.
    return max(third, last) > by * first
