"""When each conversation of a point begins."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from labctl.core.results import Load
from labctl.workload.conversations import Workload

# With more arrivals than this, the random error in the rate is too small to be worth correcting.
_SCALED_UP_TO = 100_000


class Arrival(NamedTuple):
    number: int
    # None if the load is a concurrency: the conversation then begins when a slot becomes free.
    offset_s: float | None
    turns: int


@dataclass(frozen=True, slots=True)
class Schedule:
    """Without `requests` or `duration_s` a schedule never ends, unless it replays a trace."""

    workload: Workload
    load: Load
    # How many conversations the run sent before this point.
    first: int = 0
    requests: int | None = None
    duration_s: float | None = None
    # The coefficient of variation of the gaps between arrivals: 0 is constant, 1 is Poisson, more is bursty.
    gap_cv: float = 1.0
    think_s: float = 0.0
    # With a rate, conversations begin this long before the point, so that later turns are running when it starts.
    # They then keep arriving until the sender stops, which it does after `requests` or `duration_s` from time 0.
    lead_in_s: float = 0.0
    # For a point with no fixed end: the rate is exact over each period of this length. Without it, the rate varies.
    period_s: float | None = None

    def __iter__(self) -> Iterator[Arrival]:
        left = math.inf if self.lead_in_s else self.requests or math.inf
        for number, offset_s in enumerate(self._offsets_s()):
            if left <= 0 or (offset_s is not None and offset_s >= (self.duration_s or math.inf)):
                return
            turns = int(min(left, self.workload.turns_of(self.first + number)))
            left -= turns
            yield Arrival(number, offset_s, turns)

    def share(self, worker: int, workers: int) -> Iterator[Arrival]:
        """The arrivals for one of several workers. With a concurrency, they are in proportion to its slots."""
        slots = self.load.concurrency or workers
        return (arrival for arrival in self if arrival.number % slots % workers == worker)

    def _offsets_s(self) -> Iterator[float | None]:
        if self.workload.trace and (speed := self.load.speed):
            return (offset_s / speed for offset_s in self.workload.trace.offsets_s)
        if not self.load.rate:
            return itertools.repeat(None)
        turns = self.workload.mean_turns
        gap_s = turns / self.load.rate
        length_s = self.duration_s or self.period_s or math.inf
        count = min((self.requests or math.inf) / turns, length_s / gap_s)
        if count > _SCALED_UP_TO:
            return (gap_s * total - self.lead_in_s for total in itertools.accumulate(self._gaps(), initial=0.0))
        count = max(1, round(count))
        times: Iterator[float]
        if self.lead_in_s:
            # The pattern repeats, so turns from the lead-in replace the turns that fall after the point's end.
            pattern = list(itertools.islice(self._scaled_times(count), count))
            periods = itertools.count(-math.ceil(self.lead_in_s / gap_s / count))
            times = (period * count + each for period in periods for each in pattern)
        else:
            times = self._scaled_times(count)
        # Rounded so that an arrival due at the very end does not fall just before it.
        return (round(gap_s * each, 9) for each in times if gap_s * each >= -self.lead_in_s)

    def _scaled_times(self, count: int) -> Iterator[float]:
        """Arrival times in units of the mean gap, scaled so that every `count` of them give the exact rate.

        Poisson arrivals stay Poisson: they are then the process conditioned on its count.
        """
        ahead, gaps = self._gaps(), self._gaps()
        for start in itertools.count(0, count):
            scale, total = count / sum(itertools.islice(ahead, count)), 0.0
            for gap in itertools.islice(gaps, count):
                yield start + scale * total
                total += gap

    def _gaps(self) -> Iterator[float]:
        """Gamma variates with a mean of 1."""
        generator = random.Random(f"{self.workload.seed} arrivals")
        variance = self.gap_cv**2
        while True:
            yield max(generator.gammavariate(1 / variance, variance), 1e-12) if variance else 1.0
