"""Verifies a calibrated model by measurement at the capacity that it predicts, and corrects it.

The measured requests are simulated too, with the same arrivals and lengths. So the comparison is free of the luck of
the arrivals, which would take thousands of requests to average out. docs/sizing.md describes the method.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from labctl.core.engine_model import EngineModel, FitCheck
from labctl.metrics import stability
from labctl.metrics.columns import Flags, Floats, RecordColumns
from labctl.simulate.replay import compare, mismatch
from labctl.simulate.requests import Request, RequestSource
from labctl.simulate.simulation import simulate
from labctl.simulate.step_time import curve_s, slowed
from labctl.workload.schedule import Schedule

# The server changed if its speed in the first and the last third of the load differs by more than this share.
_DRIFT = 0.06
_FEWEST_REQUESTS = 9


@dataclass(frozen=True)
class Verdict:
    # Why the model cannot be used. The other fields then say nothing.
    problem: str | None = None
    # Whether that is because the server changed its speed. A new calibration may then succeed.
    server_changed: bool = False
    check: FitCheck | None = None
    # How much the server's speed varied during the load, as a share.
    variation: float = 0
    # The measured latencies over the predicted ones, for the requests that came nearest to the SLO's limits.
    tail_ratio: float = 1
    failed_share: float = 0


class Verification:
    """One load at a rate: its schedule, and what was measured."""

    def __init__(self, schedule: Schedule, measured: RecordColumns, source: RequestSource) -> None:
        self._measured, self._think_s = measured, schedule.think_s
        sent, pairs = source.for_workload(schedule.workload), []
        self._ok = [record for record in measured.records if not record.cause]
        lengths = {(each.conversation, each.turn): (each.input_tokens, each.output_tokens) for each in self._ok}
        self._stop_s, self._arrivals = float(measured.start_s[-1]) + 1e-6, list[tuple[float, list[Request]]]()
        for arrival in schedule:
            if (start_s := arrival.offset_s or 0) > self._stop_s:
                break
            turns = sent.conversation(arrival.number, schedule.first)
            for turn, planned in enumerate(turns):
                inputs, outputs = lengths.get((arrival.number, turn), (None, None))
                if inputs and outputs:
                    turns[turn] = planned._replace(input_tokens=inputs, output_tokens=outputs)
                    pairs.append((planned, turns[turn]))
            self._arrivals.append((start_s, turns))
        # The workload, with the lengths that it turned out to have.
        self.source = source.corrected_by(pairs)

    def judge(self, model: EngineModel, slo_s: Mapping[str, float], percentile: float) -> Verdict:
        measured, allowed = self._measured, 1 - percentile / 100
        if (failed := 1 - len(self._ok) / len(measured)) > allowed / 4:
            message = next(each.message or "" for each in measured.records if each.cause).rstrip(".")
            return Verdict(f"{failed:.0%} of the requests failed at the predicted capacity: {message}")
        if len(self._ok) < _FEWEST_REQUESTS:
            return Verdict(f"only {len(self._ok)} requests arrived while it was verified")
        measured_s = np.array([measured.ttft_s, measured.e2e_s])[:, measured.ok]
        tokens, third = measured.output_tokens[measured.ok], np.arange(len(self._ok)) * 3 // len(self._ok)

        def check_of(chosen: Flags) -> FitCheck:
            return compare(model, lambda each: self._predict_s(each)[:, chosen], measured_s[:, chosen], tokens[chosen])

        check, early, late = check_of(third >= 0), check_of(third == 0), check_of(third == 2)
        slowdown = (1 + early.step_error) / (1 + late.step_error) - 1
        # A step that is full of prompts can look like a stall.
        stalls_s, full_step = stability.stalls_s(measured), model.max_num_batched_tokens if model.batches else 1
        if len(stalls_s := stalls_s[stalls_s > 1.5 * curve_s(model.step.tokens_s, full_step)]):
            return Verdict(f"it stalled {len(stalls_s)} time(s), sending nothing for up to {stalls_s.max():.1f} s")
        if abs(slowdown) > _DRIFT:
            return Verdict(f"it became {'slower' if slowdown > 0 else 'faster'} under load", server_changed=True)
        # A TTFT far below its limit may be off without harm. The comparison of the slowest requests covers the rest.
        is_harmless = measured_s[0].mean() < slo_s.get("ttft", math.inf) / 2
        judged = replace(check, corrected_ttft_error=0) if is_harmless else check
        if problem := mismatch(judged):
            return Verdict(problem, server_changed=mismatch(replace(judged, step_error=0)) is None)

        predicted_s = self._predict_s(slowed(model, 1 / (1 + check.step_error)))
        slowest = max(3, math.ceil(2 * allowed * len(tokens)))
        by_limit = [np.nan_to_num(measured.latency_s(name)[measured.ok]) / limit_s for name, limit_s in slo_s.items()]
        measured_tail, predicted_tail = (
            np.sort(ratios)[-slowest:].mean()
            for ratios in (np.max(by_limit, axis=0), _slo_ratios(predicted_s, tokens, slo_s))
        )
        return Verdict(None, False, check, abs(slowdown), float(measured_tail / predicted_tail), failed)

    def _predict_s(self, model: EngineModel) -> Floats:
        """The TTFT and the end-to-end latency of each request that succeeded."""
        # A later turn that was just in time may be just too late in the simulation, so the simulation goes on a little.
        stop_s = self._stop_s + 0.1 * float(np.nanmean(self._measured.e2e_s))
        jobs = simulate(model, self._arrivals, think_s=self._think_s, stop_s=stop_s).jobs
        by_request = {
            (job.conversation, job.turn): (job.first_s - job.start_s, job.last_s - job.start_s) for job in jobs
        }
        typical = tuple(np.mean(list(by_request.values())[-10:], axis=0))
        return np.array([by_request.get((each.conversation, each.turn), typical) for each in self._ok]).T


def _slo_ratios(latencies_s: Floats, tokens: Floats, slo_s: Mapping[str, float]) -> Floats:
    ttft_s, e2e_s = latencies_s
    by_name = {"ttft": ttft_s, "e2e": e2e_s, "tpot": (e2e_s - ttft_s) / np.maximum(tokens - 1, 1)}
    return np.asarray(np.max([by_name[name] / limit_s for name, limit_s in slo_s.items()], axis=0))
