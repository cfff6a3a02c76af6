"""Sends measured requests through a model again, and compares its latencies with the measured ones."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from labctl.core.engine_model import EngineModel, FitCheck
from labctl.core.records import Record
from labctl.metrics.columns import Flags, Floats, RecordColumns
from labctl.metrics.telemetry import TelemetrySample
from labctl.simulate.requests import Request
from labctl.simulate.simulation import simulate
from labctl.simulate.step_time import slowed

# A model describes a server if its errors are within these.
_MAX_STEP_ERROR, _MAX_REQUEST_ERROR, _MAX_TTFT_ERROR = 0.12, 0.1, 0.35


@dataclass(frozen=True)
class MeasuredLoad:
    """The requests of one point. A fit uses those that started before `fit_until_s`, and a check the others."""

    records: Sequence[Record]
    samples: Sequence[TelemetrySample] = ()
    concurrency: int | None = None
    replicas: int = 1
    fit_until_s: float = math.inf

    @cached_property
    def columns(self) -> RecordColumns:
        """Without the requests that the server refused."""
        return RecordColumns(each for each in self.records if each.first_s is not None or each.cause == "unfinished")

    @cached_property
    def requests(self) -> list[Request]:
        return [
            Request(
                each.input_tokens or each.asked_input_tokens or 1,
                each.output_tokens or each.asked_output_tokens or 1,
                cached_tokens=each.cached_tokens or 0,
            )
            for each in self.columns.records
        ]

    @property
    def is_fitted(self) -> Flags:
        return self.columns.start_s < self.fit_until_s

    @property
    def most_in_flight(self) -> int:
        """On one replica."""
        start_s = self.columns.start_s
        in_flight = np.arange(1, len(start_s) + 1) - np.searchsorted(np.sort(self.columns.end_s), start_s, "right")
        return math.ceil((self.concurrency or in_flight.max()) / self.replicas)

    @cached_property
    def latencies_s(self) -> Floats:
        """The TTFT and the end-to-end latency of each request. A request that was cut off has only the first."""
        return np.array([self.columns["first_s"] - self.columns.start_s, self.columns.e2e_s])

    def replay_s(self, model: EngineModel) -> Floats:
        """The same two latencies, as the model predicts them."""
        starts_s = [None] * len(self.requests) if self.concurrency else self.columns.start_s.tolist()
        arrivals = ((start_s, [request]) for start_s, request in zip(starts_s, self.requests, strict=True))
        timings = simulate(model, arrivals, concurrency=self.concurrency, replicas=self.replicas).timings
        return np.array([timings.ttft_s, timings.e2e_s])[:, np.argsort(timings["conversation"])]


def log_errors(model: EngineModel, load: MeasuredLoad) -> Floats:
    """The logarithms of predicted over measured TTFT and end-to-end latency, for the requests that are fitted."""
    ratios = load.replay_s(model) / np.maximum(load.latencies_s, 1e-4)
    return np.log(np.maximum(ratios[:, load.is_fitted], 1e-3))


def check_on_held_out(model: EngineModel, loads: Sequence[MeasuredLoad]) -> FitCheck | None:
    chosen = [(each, mask) for each in loads if (mask := ~each.is_fitted & each.columns.ok).any()]
    if not chosen:
        return None
    measured_s = np.hstack([each.latencies_s[:, mask] for each, mask in chosen])
    tokens = np.hstack([each.columns.output_tokens[mask] for each, mask in chosen])
    return compare(
        model, lambda tried: np.hstack([e.replay_s(tried)[:, mask] for e, mask in chosen]), measured_s, tokens
    )


def compare(
    model: EngineModel, predict_s: Callable[[EngineModel], Floats], measured_s: Floats, output_tokens: Floats
) -> FitCheck:
    """Latencies are two rows, TTFT and end to end, with a column for each request."""
    predicted_s = corrected_s = predict_s(model)
    # Under load, latency rises faster than the step time. So the correction is searched for, by the secant method.
    shift, error, slope = 0.0, math.log(predicted_s[1].mean() / measured_s[1].mean()), 2.0
    for _ in range(6):
        if abs(error) < 0.002:
            break
        move = -float(np.clip(error / slope, -0.5, 0.5))
        corrected_s = predict_s(slowed(model, math.exp(shift := shift + move)))
        previous, error = error, math.log(corrected_s[1].mean() / measured_s[1].mean())
        slope = max(1.0, (error - previous) / move)

    def tpot_s(latencies_s: Floats) -> float:
        return max(1e-9, float(np.mean((latencies_s[1] - latencies_s[0]) / np.maximum(output_tokens - 1, 1))))

    return FitCheck(
        requests=len(output_tokens),
        ttft_error=float(predicted_s[0].mean() / measured_s[0].mean()) - 1,
        tpot_error=tpot_s(predicted_s) / tpot_s(measured_s) - 1,
        step_error=math.exp(-shift) - 1,
        request_error=float(np.median(np.abs(corrected_s[1] / measured_s[1] - 1))),
        corrected_ttft_error=float(corrected_s[0].mean() / measured_s[0].mean()) - 1,
    )


def mismatch(check: FitCheck) -> str | None:
    """Why a model with these errors does not describe the server."""
    if abs(check.step_error) > _MAX_STEP_ERROR:
        return f"the model's times were {check.step_error:+.0%} off on load that it was not fitted to"
    if check.request_error > _MAX_REQUEST_ERROR:
        return f"single requests took {check.request_error:.0%} more or less time than the model predicts"
    if abs(math.log1p(check.corrected_ttft_error)) > math.log1p(_MAX_TTFT_ERROR):
        return f"the model's mean TTFT was {check.corrected_ttft_error:+.0%} off"
    return None
