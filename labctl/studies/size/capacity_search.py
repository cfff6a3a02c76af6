"""The search for a server's capacity: which probe to send next, and when there have been enough."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from labctl.core.results import Capacity
from labctl.metrics import intervals
from labctl.metrics.columns import Timings, known
from labctl.studies.size import queueing

# Unless given a limit, a search ends after the longer of a time and a count of requests, and at the latest at this.
USUAL_S, USUAL_REQUESTS, LONGEST_S = 90, 3000, 600
# With no limit on waiting, a queue could grow for ever. It counts as saturated at this many lone requests' time.
_PATIENCE = 10
_LIMITS_ON_WAITING = {"ttft", "ttfat", "e2e"}
_RAMP = 2.5
_TOO_SHORT = "its time was up before the capacity was bracketed; raise --time-limit"
# Probes lie a little to each side of the estimate, which shows how fast the misses rise.
_DITHER = (0, 0.06, -0.03)
# Below this share of the time, a server that is busy has one request at once.
_IDLE = 0.02


@dataclass(frozen=True)
class Probe:
    """Poisson arrivals at `rate`, from an idle server until `is_over`. What is then under way is waited for."""

    rate: float
    duration_s: float
    # Past these, the outcome is clear.
    most_missing: float
    most_in_flight: float

    def is_over(self, elapsed_s: float, finished: int, missed: int, in_flight: int) -> bool:
        lost = in_flight > self.most_in_flight or (missed >= 10 and missed > self.most_missing * finished)
        return lost or elapsed_s >= self.duration_s


class Prober(Protocol):
    @property
    def now_s(self) -> float:
        """Since the search began."""

    def alone(self, count: int) -> Timings: ...

    def send(self, probe: Probe) -> Timings: ...


@dataclass(frozen=True)
class Goal:
    slo_s: Mapping[str, float]
    percentile: float = 95
    limit_s: float | None = None
    # The search ends when the interval reaches no further than this share to each side.
    precision: float = 0.04
    # A capacity to begin at, and to give up on once it is out of reach.
    to_beat: float | None = None
    # The share of the usual time that it takes, unless given a limit.
    effort: float = 1
    # Whether it goes on past its time for as long as it has no figure at all.
    insists: bool = False


def find_capacity(prober: Prober, goal: Goal) -> Capacity:
    return _Search(prober, goal).run()


def _growth(timings: Timings) -> float:
    """Of the wait, in seconds a second. At 1, twice as much arrives as is served."""
    if len(timings) < 6:
        return 0
    first, _, last = (np.median(part) for part in np.array_split(np.nan_to_num(timings.ttft_s), 3))
    return max(0.0, float(last - first)) / (2 / 3 * float(timings.start_s[-1]))


class _Search:
    def __init__(self, prober: Prober, goal: Goal) -> None:
        self._prober, self._goal, self._slo_s = prober, goal, dict(goal.slo_s)
        self._allowed = max(1 - goal.percentile / 100, 1e-4)
        self._probes: list[tuple[queueing.Sample, Timings]] = []
        self._lone_s = self._near = 0.0

    def run(self) -> Capacity:
        if hopeless := self._alone():
            return self._result(queueing.CapacityEstimate(0, 0, 0), "a lone request misses the SLO", hopeless)
        if not self._slo_s.keys() & _LIMITS_ON_WAITING:
            self._slo_s["ttft"] = _PATIENCE * self._lone_s
        if ending := self._bracket():
            return ending
        duration_s, ended, turn = max(6 * self._lone_s, 40 / self._near), "its time was up", 0
        least, most = 0.0, math.inf
        while (left_s := self._left_s()) > 3 * self._lone_s and self._near * self._lone_s > _IDLE:
            rate = min(max(self._near * math.exp(_DITHER[turn % len(_DITHER)]), least), most)
            missing = self._send(rate, min(duration_s, left_s))[0].missed.mean()
            # Whatever the model says, a probe with no miss is followed by a higher one, and a lost one by a lower.
            least, most = 1.04 * rate * (not missing), rate / 1.04 if missing > 4 * self._allowed else math.inf
            found, sent = self._estimate(20_000), sum(len(timings) for _, timings in self._nearby())
            settled = abs(math.log(found.per_s / self._near)) < self._goal.precision
            self._near = float(np.clip(found.per_s, self._near / 1.4, self._near * 1.4))
            duration_s, turn = min(1.5 * duration_s, max(15, 25 * self._lone_s, 300 / self._near)), turn + 1
            if found.high < (self._goal.to_beat or 0):
                return self._pruned(found)
            if settled and sent > 1 / self._goal.precision**2 and found.high < found.per_s * (1 + self._goal.precision):
                ended = "it was precise"
                break
        return self._result(self._estimate(int(300 / self._goal.precision**2)), ended)

    def _alone(self) -> Timings | None:
        """The lone requests, if too many of them miss."""
        for count in (3, 12):
            timings = self._prober.alone(count)
            missed = queueing.sample_of(0, timings, self._slo_s).missed
            if missed.all() or (count > 3 and intervals.binomial(float(missed.mean()), count)[0] > self._allowed):
                return timings
            self._lone_s = float(np.median(known(timings.e2e_s)))
            if not missed.any():
                break
        return None

    def _bracket(self) -> Capacity | None:
        """Short probes, until one rate has been carried and another has not. Returns only what ends the search."""
        rate, step = (self._goal.to_beat, 1.4) if self._goal.to_beat else (3 / self._lone_s, _RAMP)
        carried = too_high = 0.0
        while not (carried and too_high):
            self._near = rate
            left_s = math.inf if self._goal.insists else self._left_s()
            if self._probes and (left_s <= 0 or rate * self._lone_s < _IDLE):
                return self._result(None, "no rate met the SLO" if left_s > 0 else _TOO_SHORT)
            sample, timings = self._send(rate, max(3 * self._lone_s, min(15 / rate, left_s)))
            growth = _growth(timings)
            if growth < 0.35 and sample.missed.mean() <= max(0.2, 2 * self._allowed):
                carried, rate = rate, rate * step
            else:
                too_high, rate = rate / (1 + growth), rate / step
            if too_high and too_high < (self._goal.to_beat or 0) / 1.3:
                return self._pruned(queueing.CapacityEstimate(too_high / 1.3, 0, too_high))
            step = min(step * 1.3, _RAMP)
        self._near = max(carried, min(math.sqrt(carried * self._probes_above(carried)), too_high))
        return None

    def _probes_above(self, rate: float) -> float:
        return min(sample.rate for sample, _ in self._probes if sample.rate > 1.01 * rate)

    def _left_s(self) -> float:
        usual_s = min(max(USUAL_S * max(1, self._lone_s), USUAL_REQUESTS / self._near), LONGEST_S)
        return (self._goal.limit_s or self._goal.effort * usual_s) - self._prober.now_s

    def _send(self, rate: float, duration_s: float) -> tuple[queueing.Sample, Timings]:
        rate = float(f"{rate:.3g}")
        patience_s = min(self._slo_s.get(name, math.inf) for name in _LIMITS_ON_WAITING)
        most_in_flight = 30 + rate * (4 * self._lone_s + 2 * patience_s)
        timings = self._prober.send(Probe(rate, duration_s, max(0.4, 4 * self._allowed), most_in_flight))
        self._probes.append((queueing.sample_of(rate, timings, self._slo_s), timings))
        return self._probes[-1]

    def _estimate(self, simulated: int) -> queueing.CapacityEstimate:
        found = queueing.estimate([sample for sample, _ in self._probes], self._allowed, self._near, simulated)
        # A server can be calm right up to a cliff, which no regression sees coming: only trouble shows where it is.
        missing = [
            each.rate
            for each, timings in self._probes
            if each.missed.mean() > self._allowed / 2 or _growth(timings) > 0.04
        ]
        return found._replace(high=max(found.high, min(missing, default=0)))

    def _nearby(self) -> list[tuple[queueing.Sample, Timings]]:
        return [each for each in self._probes if abs(math.log(each[0].rate / self._near)) < 0.25]

    def _pruned(self, found: queueing.CapacityEstimate) -> Capacity:
        capacity = self._result(found, "it cannot beat the best so far")
        capacity.pruned = True
        return capacity

    def _result(self, found: queueing.CapacityEstimate | None, ended: str, lone: Timings | None = None) -> Capacity:
        seen = [(queueing.sample_of(0, lone, self._slo_s), lone)] if lone else self._nearby() or self._probes
        return Capacity(
            per_s=found.per_s if found else None,
            interval=(found.low, found.high) if found else (None, None),
            binding=self._binding(seen) if found else None,
            ended=ended,
            seconds=float(self._prober.now_s),
        )

    def _binding(self, seen: list[tuple[queueing.Sample, Timings]]) -> str:
        """What makes most requests miss or, if none does, comes closest."""
        each = [{"failures": np.where(timings.ok, 0, np.inf)} | sample.severities for sample, timings in seen]
        whole = {name: np.concatenate([severities[name] for severities in each]) for name in each[0]}
        name = max(whole, key=lambda name: ((whole[name] > 1).sum(), whole[name].max()))
        return "saturation" if name == "ttft" and name not in self._goal.slo_s else name
