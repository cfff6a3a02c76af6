"""Predicts the highest Poisson rate at which a model meets an SLO."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from labctl.core.engine_model import EngineModel
from labctl.metrics.columns import Flags, Floats
from labctl.simulate.requests import Request, RequestSource
from labctl.simulate.simulation import Simulation, simulate

# The SLO limits that include the time in the queue.
QUEUE_LIMITS = {"ttft", "ttfat", "e2e"}
# Under an SLO without one of them, the queue could grow forever. TTFT is then limited to this many unloaded latencies.
SATURATION_FACTOR = 10
# The random arrivals of N requests give a capacity with a standard error of at least this, over the root of N.
_ARRIVAL_NOISE = 1.5
# A simulation lasts at least this many unloaded conversations, unless that takes this many times its usual requests.
_SHORTEST_CONVERSATIONS, _MOST_LENGTHENING = 12, 5
# A model with no known limit is not simulated with more requests in flight on a replica than this.
_MOST_IN_FLIGHT = 5000
_LONE_CONVERSATIONS = 200
_NOISE_BLOCKS, _MOST_NOISE = 12, 0.1


@dataclass(frozen=True)
class Traffic:
    """Poisson arrivals of a workload. Every rate gets the same ones, scaled in time, so that rates compare well."""

    source: RequestSource
    think_s: float = 0
    _conversations: dict[int, list[Request]] = field(default_factory=dict)

    def conversation(self, index: int) -> list[Request]:
        if index not in self._conversations:
            self._conversations[index] = self.source.conversation(index)
        return self._conversations[index]

    def conversations(self, count: int) -> list[list[Request]]:
        return list(map(self.conversation, range(count)))

    def alone(self, model: EngineModel) -> Simulation:
        """One conversation at a time."""
        arrivals = ((None, each) for each in self.conversations(_LONE_CONVERSATIONS))
        return simulate(model, arrivals, concurrency=1, think_s=self.think_s)

    def at_rate(self, model: EngineModel, rate: float, requests: int, replicas: int = 1) -> Simulation:
        count = math.ceil(requests / self.source.workload.mean_turns)
        conversations = self.conversations(count)
        times = np.cumsum(np.random.default_rng(0).exponential(size=count))
        starts_s = times / times[-1] * sum(map(len, conversations)) / rate
        arrivals = zip(starts_s.tolist(), conversations, strict=True)
        return simulate(model, arrivals, replicas=replicas, think_s=self.think_s)


def in_steady_state(simulation: Simulation) -> Flags:
    """The requests that are left without the ramp-up and the drain. At least half of them are."""
    timings, conversation = simulation.timings, simulation.timings["conversation"]
    first_turns_s = timings.start_s[timings["turn"] == 0]
    ramp_s = 2 * (timings.end_s[conversation < 20].max() - first_turns_s[:20].max())
    ramp_s = min(ramp_s, first_turns_s[-1] / 4)
    return np.asarray((timings.start_s >= ramp_s) & (timings.start_s <= first_turns_s[-1] - ramp_s / 2))


class PredictedCapacity(NamedTuple):
    per_s: float
    interval: tuple[float, float]
    # The limit that most requests miss, or "saturation".
    binding: str
    # The simulation at about that rate. If the capacity is 0, that of requests sent one at a time.
    simulation: Simulation


def predict_capacity(
    model: EngineModel,
    traffic: Traffic,
    slo_s: Mapping[str, float],
    percentile: float,
    *,
    step_error: float | Callable[[Simulation], float] = 0,
    requests: int = 10_000,
    replicas: int = 1,
) -> PredictedCapacity:
    """The interval allows for times that are wrong by the share `step_error`, and for the simulation's own noise.

    If that share depends on the load, pass a function of the simulation at about the capacity.
    """
    alone = traffic.alone(model)
    limits_s = _with_queue_limit(slo_s, alone)
    rough = _LoadCurve(model, traffic, limits_s, percentile, alone, min(requests, max(requests // 8, 800)), replicas)
    center = rough.rate_for(1)
    slower = 1 + (step_error(rough.nearest(center) if center else alone) if callable(step_error) else step_error)
    # An engine that is slower by some factor meets the SLO as this one meets an SLO that is tighter by that factor.
    low, high = (rough.rate_for(1 / factor) / factor for factor in (slower, 1 / slower))
    if not center:
        return PredictedCapacity(0, (0, high), rough.binding(alone), alone)
    exact = _LoadCurve(model, traffic, limits_s, percentile, alone, requests, replicas)
    per_s = exact.rate_for(1, guess=center, step=1.05) or center
    simulation, noise = exact.nearest(per_s), 2 * max(_ARRIVAL_NOISE / math.sqrt(requests), exact.noise(per_s))
    down, up = (math.hypot(math.log(end / center), noise) if end else math.inf for end in (low, high))
    binding = exact.binding(simulation)
    binding = binding if binding in slo_s else "saturation"
    return PredictedCapacity(per_s, (per_s / math.exp(down), per_s * math.exp(up)), binding, simulation)


def slo_ratio_at(
    model: EngineModel, traffic: Traffic, slo_s: Mapping[str, float], percentile: float, rate: float, requests: int
) -> float:
    """Up to 1, the model meets the SLO at this rate. It takes a fraction of the time of `predict_capacity`."""
    alone = traffic.alone(model)
    curve = _LoadCurve(model, traffic, _with_queue_limit(slo_s, alone), percentile, alone, requests, replicas=1)
    return curve.ratio_at(rate)


def _with_queue_limit(slo_s: Mapping[str, float], alone: Simulation) -> dict[str, float]:
    if slo_s.keys() & QUEUE_LIMITS:
        return dict(slo_s)
    return {**slo_s, "ttft": SATURATION_FACTOR * float(np.median(alone.timings.e2e_s))}


@dataclass
class _LoadCurve:
    """How the SLO ratio rises with the rate. That is the percentile of each request's worst latency over its limit."""

    model: EngineModel
    traffic: Traffic
    limits_s: Mapping[str, float]
    percentile: float
    alone: Simulation
    requests: int
    replicas: int
    _tried: dict[float, tuple[float, Simulation]] = field(default_factory=dict)

    def rate_for(self, ratio: float, guess: float | None = None, step: float = 3) -> float:
        """The highest rate that stays within this SLO ratio, or 0 if a lone request exceeds it."""
        if self._slo_ratio(self.alone, slice(None)) >= ratio:
            return 0
        unloaded_s = float(self.alone.timings.e2e_s.mean())
        rate = guess or 8 * self.replicas / unloaded_s
        while True:
            if not self._tried:
                self._try(rate)
            high = min((each for each, (found, _) in self._tried.items() if found > ratio), default=math.inf)
            low = max((each for each in self._tried if each < high), default=0)
            if low and high < math.inf:
                below, above = (math.log(self._tried[each][0] / ratio) for each in (low, high))
                share = below / (below - above)
                if high < (1.03 if above > 0.1 else 1.15) * low:
                    rate = low * math.pow(high / low, share)
                    return rate / (1 + self._queue_growth(self._tried[low][1]))
                self._try(low * (high / low) ** min(max(share, 0.35), 0.65))
            elif not low and high * unloaded_s < 0.001:
                return 0
            elif low * unloaded_s > _MOST_IN_FLIGHT * self.replicas:
                return low
            else:
                self._try(low * step if low else high / step)
                step = min(step**1.5, 3)

    def ratio_at(self, rate: float) -> float:
        self._try(rate)
        return self._tried[rate][0]

    def nearest(self, rate: float) -> Simulation:
        return self._tried[min(self._tried, key=lambda each: abs(each - rate))][1]

    def noise(self, rate: float) -> float:
        """The relative standard error of this capacity: that of the share of misses, over its rise with the rate."""
        low = max((each for each in self._tried if each <= rate), default=min(self._tried))
        high = min((each for each in self._tried if each > low), default=low)
        missed = [self._worst_ratios(self._tried[each][1]) > 1 for each in (low, high)]
        if (rise := float(missed[1].mean() - missed[0].mean())) <= 0:
            return 0
        blocks = [each.mean() for each in np.array_split(self._worst_ratios(self.nearest(rate)) > 1, _NOISE_BLOCKS)]
        return min(float(np.std(blocks, ddof=1)) / math.sqrt(_NOISE_BLOCKS) * math.log(high / low) / rise, _MOST_NOISE)

    def binding(self, simulation: Simulation) -> str:
        ratios = self._ratios(simulation)
        return max(ratios, key=lambda name: np.percentile(ratios[name], self.percentile))

    def _try(self, rate: float) -> None:
        conversation_s = self.alone.timings.end_s[-1] / _LONE_CONVERSATIONS
        wanted = int(rate * _SHORTEST_CONVERSATIONS * conversation_s)
        requests = min(max(self.requests, wanted), _MOST_LENGTHENING * self.requests)
        simulation = self.traffic.at_rate(self.model, rate, requests, self.replicas)
        self._tried[rate] = self._slo_ratio(simulation, in_steady_state(simulation)), simulation

    def _ratios(self, simulation: Simulation) -> dict[str, Floats]:
        timings = simulation.timings
        return {name: np.nan_to_num(timings.latency_s(name)) / limit_s for name, limit_s in self.limits_s.items()}

    def _worst_ratios(self, simulation: Simulation) -> Floats:
        return np.asarray(np.max(list(self._ratios(simulation).values()), axis=0))

    def _slo_ratio(self, simulation: Simulation, counted: Flags | slice) -> float:
        return max(1e-9, float(np.percentile(self._worst_ratios(simulation)[counted], self.percentile)))

    def _queue_growth(self, simulation: Simulation) -> float:
        """A simulation ends, so under a loose SLO it can pass at a rate that is not sustained. Its TTFT then rises."""
        timings = simulation.timings
        return max(0, float(np.polyfit(timings.start_s, timings.ttft_s, 1)[0]))
