"""Finds a capacity by calibration, simulation and verification. If no model describes the server, it probes instead."""

import math
from typing import Protocol

import numpy as np

from labctl.core.engine_model import Calibration, EngineModel
from labctl.core.formatting import figure
from labctl.core.results import Capacity
from labctl.metrics.columns import RecordColumns
from labctl.simulate.capacity import PredictedCapacity, Traffic, in_steady_state, predict_capacity
from labctl.simulate.fit import fit
from labctl.simulate.replay import MeasuredLoad
from labctl.simulate.step_time import slowed, slowed_step
from labctl.studies.calibrate.designed_load import Sender, calibrate
from labctl.studies.size.capacity_search import SHORTEST_MODEL_LIMIT_S, Probe, Prober, SearchGoal, find_capacity
from labctl.studies.size.queueing import sample_of
from labctl.studies.size.verification import Verdict, Verification
from labctl.workload.schedule import Schedule

# Without a time limit, calibration and verification aim to end within this time.
_USUAL_S, _CALIBRATION_S = 170, 45
# The calibration covers this many times the load at the predicted capacity.
_COVERAGE = 1.3
# If the corrected capacity is farther than this factor from the rate that was verified, it is verified again.
_NEAR = 1.12
_MOST_VERIFICATIONS = 3
# The model does not describe the slowest requests if allowing for them moves the capacity by more than this factor.
_TAIL_EFFECT = 1.1
_ROUGH_REQUESTS, _EXACT_REQUESTS = 4000, 40_000
# The plot shows the simulated attainment at these multiples of the capacity.
_CURVE = np.array([0.25, 0.6, 0.8, 0.9, 0.95, 1, 1.05, 1.1, 1.2, 1.4])


class Verifier(Sender, Prober, Protocol):
    think_s: float

    def send_scheduled(self, probe: Probe) -> tuple[Schedule, RecordColumns]:
        """Like `send`, but it also tells which requests were due when."""


def search_capacity(server: Verifier, goal: SearchGoal) -> tuple[Capacity, Calibration | None]:
    """Returns the calibration too, with its problem if it was of no use."""
    search = _ModelSearch(server, goal)
    capacity, notes = search.run() if goal.calibrates else None, search.notes
    calibration = search.calibration if goal.calibrates else None
    if not capacity:
        if calibration and calibration.problem:
            server.say(f"The model does not describe this server: {calibration.problem}. Sending probes instead.")
        capacity = find_capacity(server, goal)
        if calibration and calibration.problem and capacity.per_s != 0:
            notes.append(
                f"Probes measured the capacity, as the model does not describe the server: {calibration.problem}."
            )
    if capacity.per_s and (goal.limit_s or math.inf) < goal.watch_s:
        notes.append(
            f"The server was watched for only {capacity.seconds:.0f} s, so a later slowdown would go unnoticed. "
            "Raise --time-limit to watch it longer."
        )
    capacity.notes[:0] = notes
    return capacity, calibration


class _ModelSearch:
    calibration: Calibration

    def __init__(self, server: Verifier, goal: SearchGoal) -> None:
        self._server, self._goal, self._traffic = server, goal, Traffic(server.source, server.think_s)
        self.notes: list[str] = []

    def run(self) -> Capacity | None:
        """A server that changes is calibrated once more, because what lasts is its later state."""
        began_s = 0.0
        for is_last in (False, True):
            limit_s = min(_CALIBRATION_S, self._left_s() / 3)
            self.calibration, self._loads = calibrate(self._server, limit_s, self._needs)
            if self.calibration.problem:
                return None
            model, running = self.calibration.model, self.calibration.covered.running
            if not (model.batches or model.max_num_seqs):
                self.calibration.problem = f"it showed no limit with {running} requests at once"
                return None
            result = self._verify_until_near(began_s)
            if not isinstance(result, Verdict):
                return result
            self.calibration.problem = result.problem
            if is_last or not result.server_changed or self._left_s() < SHORTEST_MODEL_LIMIT_S:
                break
            self.notes.append(
                f"The server changed its speed within its first {self._server.now_s:.0f} s under load. "
                "This is its capacity after that."
            )
            self._server.say("The server changed its speed under load, so it is calibrated again")
            began_s = self._server.now_s
        return None

    def _verify_until_near(self, began_s: float) -> Capacity | Verdict | None:
        predicted = self._predict(self.calibration.model, 2 * _ROUGH_REQUESTS)
        for _ in range(_MOST_VERIFICATIONS):
            if not (rate := float(f"{predicted.per_s:.3g}")):  # Only a measurement may say that the capacity is 0.
                return None
            self._server.say(f"The model predicts {figure(rate)} requests/s; verifying that")
            schedule, measured = self._server.send_scheduled(self._probe(rate, predicted, began_s))
            verification = Verification(schedule, measured, self._server.source)
            verdict = verification.judge(self.calibration.model, self._goal.slo_s, self._goal.percentile)
            self._traffic = Traffic(verification.source, self._server.think_s)
            if verdict.problem or not (corrected := self._corrected(verdict)):
                if self._left_s() < SHORTEST_MODEL_LIMIT_S or not self._learn_limit(verification, measured):
                    ratio = f"its slowest requests took {verdict.tail_ratio:.2f} times as long as the model predicts"
                    return verdict if verdict.problem else Verdict(ratio)
                predicted = self._predict(self.calibration.model, 2 * _ROUGH_REQUESTS)
                continue
            predicted = corrected
            is_near = max(predicted.per_s / rate, rate / predicted.per_s) < _NEAR
            is_watched = self._server.now_s - began_s >= self._goal.watch_s  # An overload ends a load early.
            if (is_near and is_watched) or self._left_s() < SHORTEST_MODEL_LIMIT_S:
                return self._result(predicted, rate, verdict, is_near)
        return Verdict("its predictions did not settle on one rate")

    def _learn_limit(self, verification: Verification, measured: RecordColumns) -> bool:
        """The load may have met a limit of the engine that the calibration had no time to reach."""
        old = self.calibration.model
        if (old.max_num_seqs and (old.cache_tokens or not old.batches)) or not measured.ok.all():
            return False
        settings = {"enable_prefix_caching": old.prefix_caching, **self._server.settings}
        refit = fit([*self._loads, MeasuredLoad(measured.records)], settings, old.cache_tokens)
        if (refit.model.max_num_seqs, refit.model.cache_tokens) == (old.max_num_seqs, old.cache_tokens):
            return False
        if verification.judge(refit.model, self._goal.slo_s, self._goal.percentile).problem:
            return False
        refit.seconds, self.calibration = self.calibration.seconds, refit
        return True

    def _probe(self, rate: float, predicted: PredictedCapacity, began_s: float) -> Probe:
        """It lasts for the watch, less only if that would overrun the usual time. Long requests need more."""
        e2e_s, workload = predicted.simulation.timings.e2e_s, self._server.source.workload
        request_s, drain_s = float(e2e_s.mean()), float(np.quantile(e2e_s, 0.9))
        first_s = float(predicted.simulation.timings.ttft_s.max())
        lead_in_s = (workload.most_turns - 1) * (self._server.think_s + 1.2 * request_s)
        usual_s = _USUAL_S - (self._server.now_s - began_s)
        duration_s = max(min(self._goal.watch_s, usual_s - drain_s) - lead_in_s, 2 * request_s, 30, 12 / rate)
        duration_s = max(5, min(duration_s, self._left_s() - drain_s - lead_in_s))
        return Probe(
            rate, duration_s, 0.5, 20 + 1.5 * predicted.simulation.most_running + rate * first_s, 0.6 * request_s
        )

    def _corrected(self, verdict: Verdict) -> PredictedCapacity | None:
        """Corrects the calibration, and predicts again. None if the slowest requests are too unlike the model's."""
        assert verdict.check
        self.calibration.model = model = slowed(self.calibration.model, factor := 1 / (1 + verdict.check.step_error))
        self.calibration.alternatives = [slowed_step(each, factor) for each in self.calibration.alternatives]
        plain, allowing = (self._predict(model, _ROUGH_REQUESTS, tail=each).per_s for each in (1, verdict.tail_ratio))
        if not (plain and 1 / _TAIL_EFFECT < allowing / plain < _TAIL_EFFECT):
            return None
        # The verification corrects the model at this very load, so little of the calibration's own error remains.
        error = math.hypot(
            0.025, verdict.check.step_error / 3, verdict.variation / 2, self._traffic.source.length_error
        )
        percentile = min(99.99, self._goal.percentile / (1 - verdict.failed_share))
        requests = round(_EXACT_REQUESTS * (SearchGoal.precision / self._goal.precision) ** 2)
        predicted = predict_capacity(
            model, self._traffic, self._goal.slo_s, percentile, step_error=error, requests=requests
        )
        # The few slowest requests are a noisy sample, so they get half the weight, and the interval covers the rest.
        shift, (low, high) = math.sqrt(allowing / plain), predicted.interval
        interval = low * min(1, allowing / plain), high * max(1, allowing / plain)
        return predicted._replace(per_s=predicted.per_s * shift, interval=interval) if predicted.per_s else None

    def _result(self, predicted: PredictedCapacity, rate: float, verdict: Verdict, is_near: bool) -> Capacity:
        low, high = predicted.interval
        if not (model := self.calibration.model).batches:
            slots = f" with {model.max_num_seqs} slots" if model.max_num_seqs else ""
            self.notes.append(f"The server does not batch as an engine does: it behaves like a plain queue{slots}.")
        return Capacity(
            per_s=predicted.per_s,
            interval=(low, high) if is_near else (min(low, rate), max(high, rate)),
            binding=predicted.binding,
            ended="the model was verified" if is_near else "the time limit was reached",
            seconds=float(self._server.now_s),
            basis="verified",
            verified_per_s=rate,
            verification=verdict.check,
            simulated_attainment=[(each, self._attainment(each)) for each in (predicted.per_s * _CURVE).tolist()],
        )

    def _attainment(self, rate: float) -> float:
        simulation = self._traffic.at_rate(self.calibration.model, rate, _ROUGH_REQUESTS)
        return 1 - float(
            sample_of(rate, simulation.timings, self._goal.slo_s).missed[in_steady_state(simulation)].mean()
        )

    def _needs(self, model: EngineModel) -> tuple[float, float]:
        predicted = self._predict(model, _ROUGH_REQUESTS // 4)
        factor = _COVERAGE if predicted.per_s else 0
        return factor * predicted.simulation.most_running, factor * predicted.simulation.most_context_tokens

    def _predict(self, model: EngineModel, requests: int, tail: float = 1) -> PredictedCapacity:
        slo_s = {name: limit_s / tail for name, limit_s in self._goal.slo_s.items()}
        return predict_capacity(model, self._traffic, slo_s, self._goal.percentile, requests=requests)

    def _left_s(self) -> float:
        return (self._goal.limit_s or math.inf) - self._server.now_s
