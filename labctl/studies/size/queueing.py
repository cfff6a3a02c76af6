"""Estimates the capacity from probes at several rates, with fewer requests than counting misses would need.

Whether a short probe misses its SLO depends mostly on how bursty its random arrivals were, and those are known. So each
request's latency is regressed on the work that arrived around it, and the regression is then applied to a long
simulated Poisson sequence. It is calibrated to the observed misses, so a poor fit widens the confidence interval more
than it biases the estimate. docs/sizing.md describes the method.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from labctl.metrics.columns import Floats, Timings, known

# An SLO ratio is a latency divided by its limit, so above 1 the request misses. This is its cap, and a failure's ratio.
_MAX_RATIO = 3.0
_JACKKNIFE_BLOCKS = 16
# The error that the jackknife cannot see: the simulation's own noise, and any bias of the regression.
_SYSTEMATIC_ERROR = 0.011
# An offset is log(rate / guess). Probes are weighted by a Gaussian kernel of this width over their offset.
_KERNEL_WIDTH = 0.3
# The offsets at which arrivals are simulated.
_SIMULATED_OFFSETS = np.array([-0.3, -0.1, -0.03, -0.01, 0.01, 0.03, 0.1, 0.3])
# The regression is fitted again on these shares of the requests: those that it predicts to be nearest the limit.
_REFIT_SHARES = (0.5, 0.3)
# Features are the work that arrives between a request and these times before and after it, in service times.
_WINDOWS = (-4, -2.5, -1.5, -1, -0.67, -0.33, -0.1, 0.33, 0.67, 1)


class Arrivals(NamedTuple):
    start_s: Floats
    input_tokens: Floats
    output_tokens: Floats


@dataclass(frozen=True)
class ProbeSample:
    """The requests of one probe, which began at an idle server and was drained."""

    rate: float
    arrivals: Arrivals
    # By the limit's name.
    slo_ratios: dict[str, Floats]
    service_s: Floats

    @property
    def missed(self) -> Floats:
        return np.asarray(np.max(list(self.slo_ratios.values()), axis=0) > 1, dtype=np.float64)


class CapacityEstimate(NamedTuple):
    per_s: float
    low: float
    high: float


def sample_of(rate: float, timings: Timings, slo_s: Mapping[str, float]) -> ProbeSample:
    slo_ratios = {
        name: np.where(timings.ok, np.minimum(np.nan_to_num(timings.latency_s(name) / limit_s), _MAX_RATIO), _MAX_RATIO)
        for name, limit_s in slo_s.items()
    }
    lengths = (timings.of_ok(name) for name in ("input_tokens", "output_tokens"))
    filled = (np.nan_to_num(each, nan=float(np.nanmean(each)) if len(known(each)) else 1) for each in lengths)
    first_s = timings.first_output_s
    service_s = np.nan_to_num(timings.e2e_s - first_s + np.nanmin(np.append(first_s, np.inf)))
    return ProbeSample(rate, Arrivals(timings.start_s, *filled), slo_ratios, service_s)


@dataclass(frozen=True)
class _QueueModel:
    """A single-server queue that gives the regression's features. A request of the mean lengths is one unit of work."""

    # The service rate, in units of work per second.
    per_s: float
    # What each token of the prompt and of the answer adds to a request's work.
    costs: tuple[float, float]
    service_s: float
    lengths_vary: bool

    def work(self, arrivals: Arrivals) -> Floats:
        return self.costs[0] * arrivals.input_tokens + self.costs[1] * arrivals.output_tokens

    def backlog(self, arrivals: Arrivals, speedup: float = 1) -> Floats:
        """The unfinished work that each request finds when it arrives (Lindley's recursion)."""
        work = self.work(arrivals)
        level = np.cumsum(work) - work - speedup * self.per_s * arrivals.start_s
        return level - np.minimum.accumulate(level)

    def features(self, arrivals: Arrivals, every: int = 1) -> Floats:
        start_s, total = arrivals.start_s, np.append(0, np.cumsum(self.work(arrivals)))
        columns = [np.ones(len(start_s)), self.backlog(arrivals), self.backlog(arrivals, 1.05)]
        if self.lengths_vary:
            columns += [arrivals.input_tokens, arrivals.output_tokens, 1 / arrivals.output_tokens]
        edges = (np.searchsorted(start_s, start_s[::every] + each * self.service_s) for each in _WINDOWS)
        return np.column_stack([*(each[::every] for each in columns), *(total[i] - total[:-1:every] for i in edges)])


def estimate_capacity(
    samples: Sequence[ProbeSample], allowed_share: float, guess: float, simulated: int
) -> CapacityEstimate:
    """Finds the rate close to `guess` at which the share `allowed_share` of requests miss, with its 95% interval."""
    from scipy.special import stdtrit

    offset = _concatenate(np.full(len(each.service_s), math.log(each.rate / guess)) for each in samples)
    weight = np.exp(-0.5 * (offset / _KERNEL_WIDTH) ** 2) + 0.01
    missed = _concatenate(each.missed for each in samples)
    by_limit = {name: _concatenate(each.slo_ratios[name] for each in samples) for name in samples[0].slo_ratios}
    # TPOT levels off when the batch is full, so it is not extrapolated to a limit that it has never exceeded.
    ratios = [each for name, each in by_limit.items() if name != "tpot" or ((each > 1) & (each < _MAX_RATIO)).any()]
    queues = [_fit_queue(samples, ratio, weight, guess) for ratio in ratios]
    observed = [np.vstack([queue.features(each.arrivals) for each in samples]) for queue in queues]

    generator = np.random.default_rng(len(offset))
    times = np.cumsum(generator.exponential(size=simulated))
    rows = generator.integers(len(offset), size=simulated)
    lengths = [_concatenate(each.arrivals[side] for each in samples)[rows] for side in (1, 2)]
    sequences = [
        Arrivals(times * simulated / times[-1] / guess / math.exp(step), *lengths) for step in _SIMULATED_OFFSETS
    ]
    simulated_features = [[queue.features(each, every=8) for queue in queues] for each in sequences]

    def capacity_offset(weight: Floats) -> float:
        slopes = [_fit_regression(*pair, weight) for pair in zip(observed, ratios, strict=True)]

        def predicted(features: Sequence[Floats]) -> Floats:
            return np.asarray(np.max([each @ fit for each, fit in zip(features, slopes, strict=True)], axis=0))

        miss_probability = _calibrate(predicted(observed), np.max(ratios, axis=0), offset, missed, weight)
        by_step = zip(simulated_features, _SIMULATED_OFFSETS, strict=True)
        shares = np.array([miss_probability(predicted(each), step).mean() for each, step in by_step])
        return _zero_crossing(_logit(shares) - _logit(np.array(allowed_share)))

    # A block jackknife: each block of consecutive requests is left out in turn.
    block = np.minimum((np.cumsum(weight) / weight.sum() * _JACKKNIFE_BLOCKS).astype(int), _JACKKNIFE_BLOCKS - 1)
    center = capacity_offset(weight)
    replicates = np.array([capacity_offset(weight * (block != each)) for each in range(_JACKKNIFE_BLOCKS)])
    # Requests within one service time are correlated, so a short probe has few independent observations.
    independent = weight.sum() / (1 + guess * queues[0].service_s)
    error = math.hypot(
        math.sqrt(_JACKKNIFE_BLOCKS - 1) * replicates.std(),
        _SYSTEMATIC_ERROR,
        0.4 / math.sqrt(weight.sum()),
        0.5 / independent,
        center / 2,
    )
    half_width = min(float(stdtrit(_JACKKNIFE_BLOCKS / 2, 0.975)) * error, 3)
    return CapacityEstimate(*(guess * math.exp(center + half_width * side) for side in (0, -1, 1)))


def _concatenate(parts: Iterable[Floats]) -> Floats:
    return np.concatenate(list(parts))


def _fit_queue(samples: Sequence[ProbeSample], ratio: Floats, weight: Floats, guess: float) -> _QueueModel:
    """Finds, by a coarse and then a fine grid search, the queue whose backlog best predicts this latency."""
    inputs, outputs = (_concatenate(each.arrivals[side] for each in samples) for side in (1, 2))
    service_s = float(np.average(_concatenate(each.service_s for each in samples), weights=weight))
    lengths_vary = bool(inputs.std() + outputs.std() > 1)

    def squared_error(queue: _QueueModel) -> float:
        backlog = _concatenate(queue.backlog(each.arrivals) for each in samples)
        design, uncapped_weight = np.column_stack([np.ones(len(backlog)), backlog]), weight * (ratio < _MAX_RATIO)
        return float(uncapped_weight @ (ratio - design @ _least_squares(design, ratio, uncapped_weight)) ** 2)

    costs = [(share / inputs.mean(), (1 - share) / outputs.mean()) for share in ((0, 0.5, 1) if lengths_vary else (0,))]
    coarse = [_QueueModel(guess * x, cost, service_s, lengths_vary) for x in np.geomspace(0.6, 4, 15) for cost in costs]
    best = min(coarse, key=squared_error)
    fine = [_QueueModel(best.per_s * x, best.costs, service_s, lengths_vary) for x in np.geomspace(0.9, 1.11, 15)]
    return min(fine, key=squared_error)


def _least_squares(design: Floats, target: Floats, weight: Floats) -> Floats:
    """Weighted, with a small ridge penalty because the columns are collinear. The first column must be the constant."""
    gram = (design.T * weight) @ design
    ridge = 1e-3 * (np.diag(gram) - gram[0] ** 2 / max(gram[0, 0], 1e-9)) + 1e-9
    return np.asarray(np.linalg.solve(gram + np.diag(ridge), design.T @ (weight * target)), dtype=np.float64)


def _fit_regression(observed: Floats, ratio: Floats, weight: Floats) -> Floats:
    slopes = _least_squares(observed, ratio, weight)
    for share in _REFIT_SHARES:
        predicted = observed @ slopes
        distance = np.abs(predicted - min(1, np.quantile(predicted, 0.98)))
        is_close = distance <= np.quantile(distance, max(share, min(1, 150 / len(distance))))
        slopes = _least_squares(observed, ratio, weight * is_close)
    return slopes


def _calibrate(
    predicted: Floats, ratio: Floats, offset: Floats, missed: Floats, weight: Floats
) -> Callable[[Floats, float], Floats]:
    """A logistic regression, by Newton's method, of the misses on the predicted SLO ratio and the rate."""
    from scipy.special import expit

    top = predicted >= np.quantile(predicted, 0.7)
    spread = max(0.01, math.sqrt(np.average((ratio - predicted)[top] ** 2, weights=weight[top] + 1e-9)))
    design = np.column_stack([np.ones(len(predicted)), (predicted - 1) / spread, offset])
    # The prior is correct if the linear regression is right and its errors are normal. Observed misses outweigh it.
    prior, prior_precision = np.array([0, 1.7, 0]), np.array([0.3, 3, 0.3])
    fitted = prior
    for _ in range(12):
        probability = expit(design @ fitted)
        gradient = design.T @ (weight * (missed - probability)) - prior_precision * (fitted - prior)
        curvature = (design.T * (weight * probability * (1 - probability))) @ design + np.diag(prior_precision)
        step = np.linalg.solve(curvature, gradient)
        fitted = fitted + step / max(1, np.abs(step[:2]).max())
        if np.abs(step).max() < 0.01:
            break
    return lambda predicted, step: expit(fitted[0] + fitted[1] * (predicted - 1) / spread + max(0, fitted[2]) * step)


def _logit(shares: Floats) -> Floats:
    return np.log((shares + 1e-4) / (1 - shares + 1e-4))


def _zero_crossing(excess: Floats) -> float:
    """The offset at which `excess`, given at `_SIMULATED_OFFSETS`, crosses 0. It is extrapolated only a little."""
    after = int(np.clip(np.argmax(np.append(excess, 1) > 0), 1, len(excess) - 1))
    slope = max((excess[after] - excess[after - 1]) / (_SIMULATED_OFFSETS[after] - _SIMULATED_OFFSETS[after - 1]), 0.5)
    return float(np.clip(_SIMULATED_OFFSETS[after] - excess[after] / slope, -0.7, 0.7))
