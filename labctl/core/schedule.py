"""When each conversation of a point begins."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from labctl.core.results import Load
from labctl.core.workload import Workload

# Beyond this many arrivals, chance moves the rate too little to be worth a pass over them.
_SCALED_UP_TO = 100_000


class Arrival(NamedTuple):
    number: int
    # None under a concurrency: the conversation begins when a slot falls free.
    offset_s: float | None
    turns: int


@dataclass(frozen=True, slots=True)
class Schedule:
    """With neither `requests` nor `duration_s` it has no end, unless it replays a trace."""

    workload: Workload
    load: Load
    # How many conversations the run has had before this point.
    first: int = 0
    requests: int | None = None
    duration_s: float | None = None
    # The gaps' deviation over their mean: 0 is constant, 1 is Poisson, more is bursty.
    gap_cv: float = 1.0
    think_s: float = 0.0

    def __iter__(self) -> Iterator[Arrival]:
        left = self.requests or math.inf
        for number, offset_s in enumerate(self._offsets_s()):
            if left <= 0 or (offset_s is not None and offset_s >= (self.duration_s or math.inf)):
                return
            turns = int(min(left, self.workload.turns_of(self.first + number)))
            left -= turns
            yield Arrival(number, offset_s, turns)

    def share(self, worker: int, workers: int) -> Iterator[Arrival]:
        """The arrivals that fall to one of several workers: in proportion to its slots, if it has any."""
        slots = self.load.concurrency or workers
        return (arrival for arrival in self if arrival.number % slots % workers == worker)

    def _offsets_s(self) -> Iterator[float | None]:
        if self.workload.trace and (speed := self.load.speed):
            return (offset_s / speed for offset_s in self.workload.trace.offsets_s)
        if not self.load.rate:
            return itertools.repeat(None)
        turns = self.workload.mean_turns
        gap_s = turns / self.load.rate
        count = min((self.requests or math.inf) / turns, (self.duration_s or math.inf) / gap_s)
        if count <= _SCALED_UP_TO:
            # Scaled so that the point offers just the rate asked for. Poisson arrivals stay Poisson:
            # they are then the process conditioned on its count.
            count = max(1, round(count))
            gap_s *= count / sum(itertools.islice(self._gaps(), count))
        # The sum is rounded so that an arrival due at the very end cannot slip in before it.
        return (round(gap_s * total, 9) for total in itertools.accumulate(self._gaps(), initial=0.0))

    def _gaps(self) -> Iterator[float]:
        """Gamma variates with a mean of 1."""
        generator = random.Random(f"{self.workload.seed} arrivals")
        variance = self.gap_cv**2
        while True:
            yield max(generator.gammavariate(1 / variance, variance), 1e-12) if variance else 1.0
