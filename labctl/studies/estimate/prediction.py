"""Predicts a deployment's capacity and, at each load, its replicas, cost and latencies, with intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from labctl.core.engine_model import EngineModel
from labctl.core.results import GpuEstimate, Interval, Load
from labctl.simulate.capacity import predict_capacity
from labctl.simulate.simulation import Simulation
from labctl.simulate.step_time import slowed
from labctl.studies.estimate.deployment import Deployment
from labctl.studies.estimate.steady_state import LoadSimulator, Outcome
from labctl.studies.size.recommendation import monthly_cost, replicas_for

# With a larger error, a calibration says nothing useful. That is about 16 times the requests that were measured.
_LARGEST_ERROR = 0.5
# The search for enough replicas ends at this many times those that the capacity gives.
_MOST_ADDED = 30


def at_load(option: GpuEstimate, load: Load) -> GpuEstimate:
    return replace(option, concurrency=load.concurrency, rate=load.rate, speed=load.speed)


@dataclass(frozen=True)
class Predictor:
    deployment: Deployment
    simulator: LoadSimulator

    def options(self, option: GpuEstimate, loads: Sequence[Load], replicas: int | None) -> list[GpuEstimate]:
        """A copy of `option` for each load, with the predictions filled in."""
        if self.simulator.slo_s:
            self._add_capacity(option := replace(option))
        return [self._with_load(at_load(option, load), load, replicas) for load in loads]

    def _add_capacity(self, option: GpuEstimate) -> None:
        deployment, simulator = self.deployment, self.simulator
        goal = simulator.traffic, simulator.slo_s, simulator.percentile
        # A calibration is exact enough for the noise of the simulation to matter.
        requests, engines = (4 if deployment.calibration else 2) * simulator.requests, deployment.engines
        found = predict_capacity(
            deployment.model, *goal, step_error=self._step_error, requests=requests, replicas=engines
        )
        option.capacity_extrapolations = deployment.extrapolations(found.simulation)
        if self._is_too_far(found.simulation):
            option.reason = "its capacity lies too far beyond the measured load; run `labctl calibrate`"
            return
        low, high = found.interval
        if limited := deployment.at_lowest_limits(found.simulation):
            slow = slowed(limited, 1 + self._step_error(found.simulation))
            low = min(low, predict_capacity(slow, *goal, requests=requests // 8, replicas=engines).per_s)
        option.capacity_per_s, option.capacity_interval, option.binding = found.per_s, (low, high), found.binding
        if not found.per_s:
            option.reason = f"even requests that come one at a time miss the limit on {found.binding}"

    def _with_load(self, option: GpuEstimate, load: Load, given: int | None) -> GpuEstimate:
        deployment, simulator, model = self.deployment, self.simulator, self.deployment.model
        needed = self._by_capacity(load, option.capacity_per_s)
        if not (is_searched := bool(simulator.slo_s and not (given or load.concurrency))):
            replicas = given or 1
            central = simulator.outcome(model, load, replicas * deployment.engines)
        elif option.capacity_per_s == 0:
            return option
        elif found := self._fewest(model, load, needed, trusts_one=bool(option.capacity_per_s)):
            replicas, central = found
        else:
            return replace(option, reason=f"no number of replicas was found that meets the SLO at {load}")
        option.extrapolations = deployment.extrapolations(central.simulation)
        option.step_error = self._step_error(central.simulation)
        slower, engines = 1 + option.step_error, replicas * deployment.engines
        others = [simulator.with_slower_steps(central, model, load, engines, 1 / slower)]
        if self._is_too_far(central.simulation):
            option.overloaded = others[0].overloaded
            return replace(option, reason=f"{load} lies too far beyond the measured load; run `labctl calibrate`")
        others.append(simulator.with_slower_steps(central, model, load, engines, slower))
        if limited := deployment.at_lowest_limits(central.simulation):
            others.append(simulator.outcome(slowed(limited, slower), load, engines))
        option = self._with_figures(option, central, others)

        option.replicas, option.gpus = replicas, replicas * deployment.gpus
        option.replicas_interval = replicas, replicas
        if is_searched:
            fast, slow = slowed(model, 1 / slower), slowed(limited or model, slower)
            may_miss = not all(map(self._meets_slo, others))
            option.replicas_interval = self._replicas_interval(option, load, replicas, fast, slow if may_miss else None)
        if price := deployment.price_per_hour:
            fewest, most = (each and monthly_cost(each, price) for each in option.replicas_interval)
            option.cost_per_month, option.intervals["cost_per_month"] = monthly_cost(replicas, price), (fewest, most)
        return option

    def _replicas_interval(
        self, option: GpuEstimate, load: Load, replicas: int, fast: EngineModel, slow: EngineModel | None
    ) -> tuple[int, int | None]:
        """By the ends of the capacity's interval, unless a simulation needed more. `slow` is None if it did not."""
        low, high = option.capacity_interval
        fewest, most = self._by_capacity(load, high), max(replicas, self._by_capacity(load, low))
        if needs_more := replicas > self._by_capacity(load, option.capacity_per_s):
            fewest = min(replicas, self._fewest_count(fast, load, fewest) or replicas)
        if low == 0:
            return fewest, None
        if slow and (needs_more or most == replicas):
            return fewest, self._fewest_count(slow, load, max(most, replicas + 1))
        return fewest, most

    def _with_figures(self, option: GpuEstimate, central: Outcome, others: Sequence[Outcome]) -> GpuEstimate:
        outcomes = [central, *others]
        intervals = {name: _interval(name, outcomes) for name in central.figures}
        # TTFT also holds the time outside the steps, whose error the check shows.
        wider = 1 + abs(option.check.corrected_ttft_error) if option.check else 1
        for name in intervals.keys() & ("ttft_ms", "ttft_tail_ms"):
            low, high = intervals[name]
            intervals[name] = low and low / wider, high and high * wider
        option = replace(option, overloaded=central.overloaded, intervals=intervals, **central.figures)
        if self.simulator.slo_s and len(verdicts := set(map(self._meets_slo, outcomes))) == 1:
            option.slo_met = verdicts.pop()
        return option

    def _by_capacity(self, load: Load, capacity_per_s: float | None) -> int:
        rate = self.simulator.mean_rate(load)
        return replicas_for(rate, capacity_per_s) if rate and capacity_per_s else 1

    def _fewest_count(self, model: EngineModel, load: Load, at_least: int) -> int | None:
        return found[0] if (found := self._fewest(model, load, at_least)) else None

    def _fewest(
        self, model: EngineModel, load: Load, at_least: int, trusts_one: bool = False
    ) -> tuple[int, Outcome] | None:
        """The fewest replicas that meet the SLO in a simulation, and that simulation.

        Bursts need more than the capacity says, and so do turns that reach a replica without their history.
        `trusts_one` accepts one replica for a Poisson rate within its capacity, which a longer simulation has shown.
        """
        is_poisson = bool(load.rate) and self.simulator.gap_cv == 1
        outcomes: dict[int, Outcome] = {}

        def is_enough(replicas: int) -> bool:
            outcomes[replicas] = outcome = self.simulator.outcome(model, load, replicas * self.deployment.engines)
            if trusts_one and is_poisson and replicas == 1:
                return not outcome.overloaded
            return self._meets_slo(outcome) and not self._is_too_far(outcome.simulation)

        too_few, enough = at_least - 1, at_least
        while not is_enough(enough):
            if enough > _MOST_ADDED * at_least:
                return None
            too_few, enough = enough, 2 * enough - at_least + math.ceil(at_least / 16)
        while enough > too_few + 1:
            middle = (too_few + enough) // 2
            too_few, enough = (too_few, middle) if is_enough(middle) else (middle, enough)
        return enough, outcomes[enough]

    def _meets_slo(self, outcome: Outcome) -> bool:
        return 100 * outcome.figures.get("slo_attainment", 0) >= self.simulator.percentile - 1e-9

    def _step_error(self, simulation: Simulation) -> float:
        return self.deployment.step_error(simulation, self.simulator.traffic.source.has_exact_lengths)

    def _is_too_far(self, simulation: Simulation) -> bool:
        return bool(self.deployment.calibration) and self.deployment.step_error(simulation, True) > _LARGEST_ERROR


def _interval(name: str, outcomes: Sequence[Outcome]) -> Interval:
    """Under overload, latency has no upper bound, and no share of the requests stays within an SLO."""
    missing = 0 if name == "slo_attainment" else math.inf if name.endswith("_ms") else outcomes[0].figures[name]
    values = [each.figures.get(name, missing) for each in outcomes]
    return min(values), max(values) if max(values) < math.inf else None
