"""The search for the capacity of a server that no model describes: which probe to send next, and when to stop.

It has three phases: measure the latency of an idle server, bracket the capacity between a rate that the server
sustains and one that it does not, and refine the estimate with longer probes. docs/sizing.md describes the method.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from labctl.core.results import Capacity
from labctl.metrics import intervals
from labctl.metrics.columns import Timings, known
from labctl.simulate.capacity import QUEUE_LIMITS, SATURATION_FACTOR
from labctl.studies.size.queueing import CapacityEstimate, ProbeSample, estimate_capacity, sample_of

# Without a time limit, a search has this time or the time for this many requests, whichever is longer.
_DEFAULT_TIME_S, _DEFAULT_REQUESTS = 90, 3000
LONGEST_S = 600
# A server can look sound for a minute, and then slow down or stall. So it is watched for at least this long.
WATCH_S = 120
# With less time than this, there is none for a calibration.
SHORTEST_MODEL_LIMIT_S = 60
# While bracketing, one probe's rate differs from the last by at most this factor.
_MAX_RATE_STEP = 2.5
# Probes cycle through these offsets from the estimate (logarithms), which shows how fast the misses rise with the rate.
_RATE_OFFSETS = (0, 0.06, -0.03)
# With fewer requests in flight on average, they hardly ever overlap, so a lower rate cannot do better.
_MIN_CONCURRENCY = 0.02
# The server has slowed down if two probes in a row have this share of misses, at this share of a sustained rate.
_OVERLOADED_SHARE, _SLOWED_SHARE = 0.35, 0.93
# A search by counting ends when a sustained rate and a failed one are within this factor.
_COUNTING_PRECISION = 1.08
# There, a probe's result is clear if its share of misses is this factor away from the allowed one.
_CLEARLY = 1.4


@dataclass(frozen=True)
class Probe:
    """Poisson arrivals at `rate`, from an idle server until `should_stop`. Requests in flight are then awaited."""

    rate: float
    duration_s: float
    # Beyond either of these, the rate is clearly too high and the probe stops early.
    max_miss_share: float
    max_in_flight: float
    # About how long a request takes on the idle server. Conversations begin that much earlier for each turn.
    unloaded_s: float = 0

    def should_stop(self, elapsed_s: float, finished: int, missed: int, in_flight: int) -> bool:
        overloaded = in_flight > self.max_in_flight or (missed >= 10 and missed > self.max_miss_share * finished)
        return overloaded or elapsed_s >= self.duration_s


class Prober(Protocol):
    # The length of each time so far in which the server sent nothing although requests were waiting.
    stalls_s: list[float]

    @property
    def now_s(self) -> float:
        """The time since the search began."""

    def send_one_at_a_time(self, count: int) -> Timings: ...

    def send(self, probe: Probe) -> Timings: ...


@dataclass(frozen=True)
class SearchGoal:
    slo_s: Mapping[str, float]
    percentile: float = 95
    limit_s: float | None = None
    # The search ends when the confidence interval is within this share of the estimate.
    precision: float = 0.04
    # The best capacity so far in a tuning. The search starts there, and stops early if it cannot reach it.
    to_beat: float | None = None
    # Scales the default time limit.
    time_factor: float = 1
    # Whether bracketing continues past the time limit, so that a short limit still gives an estimate.
    always_bracket: bool = False
    # The search does not end for precision before it has watched the server for this long.
    watch_s: float = WATCH_S
    # False if it is known already that no model describes the server.
    may_calibrate: bool = True

    @property
    def calibrates(self) -> bool:
        """The model does not know how long an answer reasons, so it cannot judge a limit on TTFAT."""
        has_time = (self.limit_s or math.inf) >= SHORTEST_MODEL_LIMIT_S
        return self.may_calibrate and has_time and "ttfat" not in self.slo_s


def find_capacity(prober: Prober, goal: SearchGoal) -> Capacity:
    """If the server slows down, the search begins again, because what lasts is its later state."""
    first = _CapacitySearch(prober, goal)
    if capacity := first.run():
        return capacity
    changed_s, second = prober.now_s, _CapacitySearch(prober, goal)
    capacity = second.run() or second.result(None, "the server kept slowing down, so it has no steady capacity")
    capacity.notes.append(
        f"The server slowed down within its first {changed_s:.0f} s under load. This is its capacity after that."
    )
    return capacity


def _queue_growth(timings: Timings) -> float:
    """How fast the wait for the first output rises, in seconds per second. At 1, twice as much arrives as is served."""
    if len(timings) < 6:
        return 0
    first, _, last = (np.median(part) for part in np.array_split(np.nan_to_num(timings.first_output_s), 3))
    return max(0.0, float(last - first)) / (2 / 3 * float(timings.start_s[-1]))


class _CapacitySearch:
    def __init__(self, prober: Prober, goal: SearchGoal) -> None:
        self._prober, self._goal, self._slo_s = prober, goal, dict(goal.slo_s)
        self._allowed_miss_share = max(1 - goal.percentile / 100, 1e-4)
        self._probes: list[tuple[ProbeSample, Timings]] = []
        # The median end-to-end latency of a request to the idle server.
        self._unloaded_s = 0.0
        # The current guess of the capacity, in requests per second.
        self._guess = 0.0
        self._began_s = prober.now_s

    def run(self) -> Capacity | None:
        """None if the server slowed down meanwhile."""
        return self._measure_unloaded() or self._bracket() or self._refine()

    def _measure_unloaded(self) -> Capacity | None:
        """Sends requests one at a time. Returns a capacity of 0 if even these miss the SLO too often."""
        for count in (3, 12):
            timings = self._prober.send_one_at_a_time(count)
            missed = sample_of(0, timings, self._slo_s).missed
            if missed.all() or (
                count > 3 and intervals.binomial(float(missed.mean()), count)[0] > self._allowed_miss_share
            ):
                return self.result(CapacityEstimate(0, 0, 0), "even a single request misses the SLO", timings)
            self._unloaded_s = float(np.median(known(timings.e2e_s)))
            if not missed.any():
                break
        if not self._slo_s.keys() & QUEUE_LIMITS:
            self._slo_s["ttft"] = SATURATION_FACTOR * self._unloaded_s
        return None

    def _bracket(self) -> Capacity | None:
        """Sends short probes until one rate is sustained and another is not. Returns a result only to end early."""
        rate, step = (self._goal.to_beat, 1.4) if self._goal.to_beat else (3 / self._unloaded_s, _MAX_RATE_STEP)
        sustained = upper_bound = 0.0
        while not (sustained and upper_bound):
            self._guess = rate
            left_s = math.inf if self._goal.always_bracket else self._time_left_s()
            if self._probes and left_s <= 0:
                return self.result(None, "the time limit was reached before any estimate; raise --time-limit")
            if self._probes and rate * self._unloaded_s < _MIN_CONCURRENCY:
                return self.result(None, "no rate met the SLO")
            sample, timings = self._send(rate, max(3 * self._unloaded_s, min(15 / rate, left_s)))
            growth = _queue_growth(timings)
            if growth < 0.35 and sample.missed.mean() <= max(0.2, 2 * self._allowed_miss_share):
                sustained, rate = rate, rate * step
            else:
                # The growth of the queue shows how much of this rate was served.
                upper_bound, rate = rate / (1 + growth), rate / step
            if upper_bound and upper_bound < (self._goal.to_beat or 0) / 1.3:
                return self._pruned(CapacityEstimate(upper_bound / 1.3, 0, upper_bound))
            step = min(step * 1.3, _MAX_RATE_STEP)
        next_higher = min(sample.rate for sample, _ in self._probes if sample.rate > 1.01 * sustained)
        self._guess = max(sustained, min(math.sqrt(sustained * next_higher), upper_bound))
        return None

    def _refine(self) -> Capacity | None:
        """Sends ever longer probes near the guess, until the estimate is precise or the time limit is reached."""
        precision, unloaded_s = self._goal.precision, self._unloaded_s
        duration_s, ended, turn = max(6 * unloaded_s, 40 / self._guess), "the time limit was reached", 0
        min_rate, max_rate = 0.0, math.inf
        while self._guess * unloaded_s > _MIN_CONCURRENCY:
            if (left_s := self._time_left_s()) <= 3 * unloaded_s:
                # An overload just before the end may be the first sign of a slowdown.
                if self._goal.limit_s or not self._is_overloaded(-1) or left_s < -WATCH_S:
                    break
                left_s = duration_s
            rate = min(max(self._guess * math.exp(_RATE_OFFSETS[turn % len(_RATE_OFFSETS)]), min_rate), max_rate)
            miss_share = self._send(rate, min(duration_s, left_s))[0].missed.mean()
            if self._stalls_matter():
                return self._search_by_counting()
            if self._has_slowed():
                return None
            # Whatever the regression says, the rate rises after a probe with no miss, and falls after one with many.
            min_rate = 0.0 if miss_share else 1.04 * rate
            max_rate = rate / 1.04 if miss_share > 4 * self._allowed_miss_share else math.inf
            estimate = self._estimate(simulated=20_000)
            requests = sum(len(timings) for _, timings in self._probes_near_guess())
            converged = abs(math.log(estimate.per_s / self._guess)) < precision
            self._guess = float(np.clip(estimate.per_s, self._guess / 1.4, self._guess * 1.4))
            duration_s, turn = min(1.5 * duration_s, max(15, 25 * unloaded_s, 300 / self._guess)), turn + 1
            if estimate.high < (self._goal.to_beat or 0):
                return self._pruned(estimate)
            is_precise = converged and requests > 1 / precision**2 and estimate.high < estimate.per_s * (1 + precision)
            if is_precise and self._prober.now_s >= self._goal.watch_s:
                ended = "the target precision was reached"
                break
        return self.result(self._estimate(simulated=int(300 / precision**2)), ended)

    def _stalls_matter(self) -> bool:
        missed = [sample.missed for sample, _ in self._probes if sample.rate <= 1.01 * self._guess]
        return len(self._prober.stalls_s) > 1 and bool(missed) and np.hstack(missed).mean() > self._allowed_miss_share

    def _search_by_counting(self) -> Capacity:
        """Arrivals do not explain the misses that stalls cause. So this bisects, with probes of several stalls each."""
        low, high, rate, ended = 0.0, math.inf, self._guess / 1.5, "the time limit was reached"
        duration_s, miss_ratios = max(WATCH_S / 2, 6 * self._unloaded_s), {}
        while (self._goal.limit_s or self._began_s + LONGEST_S) - self._prober.now_s > duration_s / 2:
            sample, _ = self._send(rate, duration_s, patience=4)
            miss_ratios[sample.rate] = ratio = float(sample.missed.mean()) / self._allowed_miss_share
            low, high = (sample.rate, high) if ratio <= 1 else (low, sample.rate)
            if high < _COUNTING_PRECISION * low or high < self._guess / 8:
                ended = "the target precision was reached" if low else "its stalls break the SLO at any rate"
                break
            rate = math.sqrt(low * high) if low and high < math.inf else 1.3 * low or high / 2.5
        per_s = math.sqrt(low * high) if high < math.inf else low
        # A probe holds only a few stalls, so only one that passed or failed clearly bounds the interval.
        surely_low = max((each for each, ratio in miss_ratios.items() if ratio < 1 / _CLEARLY), default=0)
        surely_high = min((each for each, ratio in miss_ratios.items() if ratio > _CLEARLY), default=self._guess)
        estimate = CapacityEstimate(per_s, min(surely_low, low), max(surely_high, per_s))
        capacity, stalls_s = self.result(estimate, ended), self._prober.stalls_s
        capacity.notes.append(f"The server stalled {len(stalls_s)} times, for up to {max(stalls_s):.1f} s.")
        return capacity

    def _time_left_s(self) -> float:
        default_s = min(max(_DEFAULT_TIME_S * max(1, self._unloaded_s), _DEFAULT_REQUESTS / self._guess), LONGEST_S)
        until_s = max(self._began_s + self._goal.time_factor * default_s, self._goal.watch_s + 3 * self._unloaded_s)
        return (self._goal.limit_s or until_s) - self._prober.now_s

    def _is_overloaded(self, probe: int) -> bool:
        return bool(self._probes[probe][0].missed.mean() > max(_OVERLOADED_SHARE, 4 * self._allowed_miss_share))

    def _has_slowed(self) -> bool:
        """A short probe can pass above the capacity, so a rate counts as sustained only after many requests."""
        if len(self._probes) < 3 or not (self._is_overloaded(-1) and self._is_overloaded(-2)):
            return False
        latest, timings = self._probes[-1]
        return any(
            _SLOWED_SHARE * sample.rate > latest.rate and len(earlier) >= max(200, 2 * len(timings))
            for sample, earlier in self._probes
            if sample.missed.mean() <= self._allowed_miss_share
        )

    def _send(self, rate: float, duration_s: float, patience: float = 1) -> tuple[ProbeSample, Timings]:
        rate = float(f"{rate:.3g}")
        longest_wait_s = min(self._slo_s.get(name, math.inf) for name in QUEUE_LIMITS)
        # By Little's law, this many requests in flight mean a latency far above the SLO.
        max_in_flight = patience * (30 + rate * (4 * self._unloaded_s + 2 * longest_wait_s))
        max_miss_share = patience * max(0.4, 4 * self._allowed_miss_share)
        timings = self._prober.send(Probe(rate, duration_s, max_miss_share, max_in_flight, self._unloaded_s))
        self._probes.append((sample_of(rate, timings, self._slo_s), timings))
        return self._probes[-1]

    def _estimate(self, simulated: int) -> CapacityEstimate:
        samples = [sample for sample, _ in self._probes]
        estimate = estimate_capacity(samples, self._allowed_miss_share, self._guess, simulated)
        # Latency can stay flat right up to saturation, which no regression can predict. So the interval extends at
        # least to the lowest rate at which a probe showed misses or a growing queue.
        stressed_rates = [
            sample.rate
            for sample, timings in self._probes
            if sample.missed.mean() > self._allowed_miss_share / 2 or _queue_growth(timings) > 0.04
        ]
        return estimate._replace(high=max(estimate.high, min(stressed_rates, default=0)))

    def _probes_near_guess(self) -> list[tuple[ProbeSample, Timings]]:
        return [each for each in self._probes if abs(math.log(each[0].rate / self._guess)) < 0.25]

    def _pruned(self, estimate: CapacityEstimate) -> Capacity:
        capacity = self.result(estimate, "it cannot beat the best trial so far")
        capacity.pruned = True
        return capacity

    def result(self, estimate: CapacityEstimate | None, ended: str, unloaded: Timings | None = None) -> Capacity:
        if unloaded:
            probes = [(sample_of(0, unloaded, self._slo_s), unloaded)]
        else:
            probes = self._probes_near_guess() or self._probes
        return Capacity(
            per_s=estimate.per_s if estimate else None,
            interval=(estimate.low, estimate.high) if estimate else (None, None),
            binding=self._binding_limit(probes) if estimate else None,
            ended=ended,
            seconds=float(self._prober.now_s),
        )

    def _binding_limit(self, probes: list[tuple[ProbeSample, Timings]]) -> str:
        """The limit that most requests miss. If none is missed, the one that a request comes closest to."""
        by_probe = [{"failures": np.where(timings.ok, 0, np.inf)} | sample.slo_ratios for sample, timings in probes]
        ratios = {name: np.concatenate([each[name] for each in by_probe]) for name in by_probe[0]}
        name = max(ratios, key=lambda name: ((ratios[name] > 1).sum(), ratios[name].max()))
        return "saturation" if name == "ttft" and name not in self._goal.slo_s else name
