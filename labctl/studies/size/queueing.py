"""From probes at several rates to the capacity, with less load than counting misses would take.

Whether a short probe misses its SLO is mostly the luck of its arrivals, and that luck is known. So each
request's latency is regressed on how crowded its arrival was, and the regression is then applied to a
long simulated Poisson sequence. It is calibrated to predict just the misses that were seen, so a server
that it describes badly widens the interval more than it moves the estimate. docs/sizing.md has the method.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from labctl.metrics.columns import Floats, Timings

# A severity is a latency over its limit: above 1, the request misses. This is the highest, and a failure's.
_WORST = 3.0
_GROUPS = 16
# What the jackknife cannot see: the simulation's own noise, and what the regression gets wrong in every stretch.
_UNSEEN_ERROR = 0.011
# Rates are logarithms here, from the one near which the capacity is sought. Probes count less the further they are.
_REACH = 0.3
_STEPS = np.array([-0.3, -0.1, -0.03, -0.01, 0.01, 0.03, 0.1, 0.3])
# The regression is refined on these shares of the requests: those that it expects to be nearest the limit.
_NEAREST = (0.5, 0.3)
# Work is counted from each arrival to these times before and after it, in service times.
_WINDOWS = (-4, -2.5, -1.5, -1, -0.67, -0.33, -0.1, 0.33, 0.67, 1)


class Arrivals(NamedTuple):
    start_s: Floats
    input_tokens: Floats
    output_tokens: Floats


@dataclass(frozen=True)
class Sample:
    """One probe, which began at an idle server and was drained."""

    rate: float
    arrivals: Arrivals
    # By the limit's name.
    severities: dict[str, Floats]
    service_s: Floats

    @property
    def missed(self) -> Floats:
        return np.asarray(np.max(list(self.severities.values()), axis=0) > 1, dtype=np.float64)


class CapacityEstimate(NamedTuple):
    per_s: float
    low: float
    high: float


def sample_of(rate: float, timings: Timings, slo_s: Mapping[str, float]) -> Sample:
    severities = {
        name: np.where(timings.ok, np.minimum(np.nan_to_num(timings.latency_s(name) / limit_s), _WORST), _WORST)
        for name, limit_s in slo_s.items()
    }
    lengths = (timings.of_ok(name) for name in ("input_tokens", "output_tokens"))
    filled = (np.nan_to_num(each, nan=float(np.nanmean(each)) if timings.ok.any() else 1) for each in lengths)
    service_s = np.nan_to_num(timings.e2e_s - timings.ttft_s + np.nanmin(np.append(timings.ttft_s, np.inf)))
    return Sample(rate, Arrivals(timings.start_s, *filled), severities, service_s)


@dataclass(frozen=True)
class _Queue:
    """Describes each arrival by the work that came around it. A request of the mean lengths is 1 of work."""

    per_s: float
    # What each token of the prompt and of the answer adds to a request's work.
    costs: tuple[float, float]
    service_s: float
    varied: bool

    def work(self, arrivals: Arrivals) -> Floats:
        return self.costs[0] * arrivals.input_tokens + self.costs[1] * arrivals.output_tokens

    def backlog(self, arrivals: Arrivals, faster: float = 1) -> Floats:
        """What each would find in a single queue (Lindley's recursion)."""
        work = self.work(arrivals)
        level = np.cumsum(work) - work - faster * self.per_s * arrivals.start_s
        return level - np.minimum.accumulate(level)

    def features(self, arrivals: Arrivals, every: int = 1) -> Floats:
        start_s, total = arrivals.start_s, np.append(0, np.cumsum(self.work(arrivals)))
        whole = [np.ones(len(start_s)), self.backlog(arrivals), self.backlog(arrivals, 1.05)]
        whole += [arrivals.input_tokens, arrivals.output_tokens, 1 / arrivals.output_tokens] * self.varied
        edges = (np.searchsorted(start_s, start_s[::every] + each * self.service_s) for each in _WINDOWS)
        return np.column_stack([*(each[::every] for each in whole), *(total[i] - total[:-1:every] for i in edges)])


def estimate(samples: Sequence[Sample], allowed: float, near: float, simulated: int) -> CapacityEstimate:
    """The rate, sought around `near`, at which the share `allowed` of requests miss; with its 95% interval."""
    from scipy.special import stdtrit

    offset = _joined(np.full(len(each.service_s), math.log(each.rate / near)) for each in samples)
    weight = np.exp(-0.5 * (offset / _REACH) ** 2) + 0.01
    missed = _joined(each.missed for each in samples)
    by_limit = {name: _joined(each.severities[name] for each in samples) for name in samples[0].severities}
    # TPOT levels off when the batch is full, so only a wait can be expected to pass a limit that it has not reached.
    severities = [each for name, each in by_limit.items() if name != "tpot" or ((each > 1) & (each < _WORST)).any()]
    queues = [_best_queue(samples, severity, weight, near) for severity in severities]
    seen = [np.vstack([queue.features(each.arrivals) for each in samples]) for queue in queues]

    generator = np.random.default_rng(len(offset))
    times = np.cumsum(generator.exponential(size=simulated))
    rows = generator.integers(len(offset), size=simulated)
    lengths = [_joined(each.arrivals[side] for each in samples)[rows] for side in (1, 2)]
    sequences = [Arrivals(times * simulated / times[-1] / near / math.exp(step), *lengths) for step in _STEPS]
    unseen = [[queue.features(each, every=8) for queue in queues] for each in sequences]

    def solved(weight: Floats) -> float:
        slopes = [_regression(*pair, weight) for pair in zip(seen, severities, strict=True)]

        def expected(features: Sequence[Floats]) -> Floats:
            return np.asarray(np.max([each @ own for each, own in zip(features, slopes, strict=True)], axis=0))

        chance = _calibration(expected(seen), np.max(severities, axis=0), offset, missed, weight)
        shares = np.array([chance(expected(each), step).mean() for each, step in zip(unseen, _STEPS, strict=True)])
        return _crossing(_logit(shares) - _logit(np.array(allowed)))

    # The jackknife: each stretch of time is left out in turn.
    group = np.minimum((np.cumsum(weight) / weight.sum() * _GROUPS).astype(int), _GROUPS - 1)
    middle, others = solved(weight), np.array([solved(weight * (group != each)) for each in range(_GROUPS)])
    # A server's queue remembers for a service time at least, so a short sample holds few independent spells.
    spells = weight.sum() / (1 + near * queues[0].service_s)
    error = math.hypot(
        math.sqrt(_GROUPS - 1) * others.std(), _UNSEEN_ERROR, 0.4 / math.sqrt(weight.sum()), 0.5 / spells, middle / 2
    )
    half = min(float(stdtrit(_GROUPS / 2, 0.975)) * error, 3)
    return CapacityEstimate(*(near * math.exp(middle + half * side) for side in (0, -1, 1)))


def _joined(parts: Iterable[Floats]) -> Floats:
    return np.concatenate(list(parts))


def _best_queue(samples: Sequence[Sample], severity: Floats, weight: Floats, near: float) -> _Queue:
    """The one whose backlog tells most about this latency."""
    inputs, outputs = (_joined(each.arrivals[side] for each in samples) for side in (1, 2))
    service_s = float(np.average(_joined(each.service_s for each in samples), weights=weight))
    varied = bool(inputs.std() + outputs.std() > 1)

    def misfit(queue: _Queue) -> float:
        backlog = _joined(queue.backlog(each.arrivals) for each in samples)
        known, some = np.column_stack([np.ones(len(backlog)), backlog]), weight * (severity < _WORST)
        return float(some @ (severity - known @ _least_squares(known, severity, some)) ** 2)

    costs = [(share / inputs.mean(), (1 - share) / outputs.mean()) for share in ((0, 0.5, 1) if varied else (0,))]
    best = min(
        (_Queue(near * each, own, service_s, varied) for each in np.geomspace(0.6, 4, 15) for own in costs), key=misfit
    )
    return min(
        (_Queue(best.per_s * each, best.costs, service_s, varied) for each in np.geomspace(0.9, 1.11, 15)), key=misfit
    )


def _least_squares(known: Floats, wanted: Floats, weight: Floats) -> Floats:
    """With a slight ridge, as the columns are much alike. The first must be the constant."""
    gram = (known.T * weight) @ known
    ridge = 1e-3 * (np.diag(gram) - gram[0] ** 2 / max(gram[0, 0], 1e-9)) + 1e-9
    return np.asarray(np.linalg.solve(gram + np.diag(ridge), known.T @ (weight * wanted)), dtype=np.float64)


def _regression(seen: Floats, severity: Floats, weight: Floats) -> Floats:
    slopes = _least_squares(seen, severity, weight)
    for share in _NEAREST:
        expected = seen @ slopes
        distance = np.abs(expected - min(1, np.quantile(expected, 0.98)))
        near = distance <= np.quantile(distance, max(share, min(1, 150 / len(distance))))
        slopes = _least_squares(seen, severity, weight * near)
    return slopes


def _calibration(
    expected: Floats, severity: Floats, offset: Floats, missed: Floats, weight: Floats
) -> Callable[[Floats, float], Floats]:
    """The chance of a miss, from the expected severity and the rate: a logistic regression, by Newton's method."""
    from scipy.special import expit

    top = expected >= np.quantile(expected, 0.7)
    spread = max(0.01, math.sqrt(np.average((severity - expected)[top] ** 2, weights=weight[top] + 1e-9)))
    known = np.column_stack([np.ones(len(expected)), (expected - 1) / spread, offset])
    # What holds if the first regression is right and its errors are normal. Seen misses outweigh it.
    prior, firmness = np.array([0, 1.7, 0]), np.array([0.3, 3, 0.3])
    fitted = prior
    for _ in range(12):
        chance = expit(known @ fitted)
        curvature = (known.T * (weight * chance * (1 - chance))) @ known + np.diag(firmness)
        step = np.linalg.solve(curvature, known.T @ (weight * (missed - chance)) - firmness * (fitted - prior))
        fitted = fitted + step / max(1, np.abs(step[:2]).max())
        if np.abs(step).max() < 0.01:
            break
    return lambda expected, step: expit(fitted[0] + fitted[1] * (expected - 1) / spread + max(0, fitted[2]) * step)


def _logit(shares: Floats) -> Floats:
    return np.log((shares + 1e-4) / (1 - shares + 1e-4))


def _crossing(excess: Floats) -> float:
    """Where the line through `excess`, at `_STEPS`, passes 0. Beyond them it is not followed far."""
    after = int(np.clip(np.argmax(np.append(excess, 1) > 0), 1, len(excess) - 1))
    slope = max((excess[after] - excess[after - 1]) / (_STEPS[after] - _STEPS[after - 1]), 0.5)
    return float(np.clip(_STEPS[after] - excess[after] / slope, -0.7, 0.7))
