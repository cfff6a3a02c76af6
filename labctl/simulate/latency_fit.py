"""Fits a model to requests of which only the first and the last token were timed, by simulating them repeatedly."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from labctl.core.engine_model import EngineModel, StepTime
from labctl.metrics.columns import Floats, known
from labctl.simulate.replay import MeasuredLoad
from labctl.simulate.step_regression import ALTERNATIVES

# The first guess is trusted to within about this factor, as a logarithm. That matters only where the load is silent.
_GUESS_SPREAD = 1.5
# Neighbouring requests err together, so all of them count as this many independent ones, each with this error.
_INDEPENDENT_REQUESTS, _REQUEST_ERROR = 60, 0.02
# The simulation jumps when a request moves to another step, which defeats ordinary derivatives and optimisers. So each
# round simulates this many random neighbours of the current fit, this far away, and takes the slopes from a regression.
_NEIGHBOURS = 16
_DISTANCES = (0.3, 0.3, 0.2, 0.2, 0.1, 0.1, 0.1, 0.05, 0.05, 0.05)


def fit_to_latencies(start: EngineModel, loads: Sequence[MeasuredLoad]) -> tuple[EngineModel, list[StepTime]]:
    """The step time is linear here: a fixed part, and parts for each token, decoding request and context token."""
    guess = np.log(_first_guess(loads))

    def model_of(logs: Floats) -> EngineModel:
        fixed_s, token_s, decoding_s, context_s, request_s = np.exp(logs).tolist()
        step = StepTime(
            tokens_s=[(0, fixed_s), (1, fixed_s + token_s)],
            decoding_s=[(0, 0), (1, decoding_s)],
            context_token_s=context_s,
        )
        return replace(start, step=step, request_s=request_s, input_token_s=0)

    logs, generator = guess, np.random.default_rng(0)
    for distance in _DISTANCES:
        offsets = generator.normal(0, distance, (_NEIGHBOURS // 2, len(guess)))
        design = np.column_stack([np.ones(_NEIGHBOURS), np.vstack([offsets, -offsets])])
        tried = [model_of(logs + np.log1p(np.maximum(each, -0.9))) for each in design[:, 1:]]
        errors = np.array([np.hstack([_errors(model, each) for each in loads]) for model in tried])
        solution = np.linalg.lstsq(design, errors)[0]
        here, slopes, jumpiness = solution[0], solution[1:].T, (errors - design @ solution).var(axis=0)
        # A Gauss-Newton step, in which outliers and jumpy requests count less.
        weight = _INDEPENDENT_REQUESTS / len(here) / (_REQUEST_ERROR**2 + jumpiness + _REQUEST_ERROR * np.abs(here))
        covariance = np.linalg.inv((slopes.T * weight) @ slopes + np.eye(len(guess)) / _GUESS_SPREAD**2)
        move = -covariance @ (slopes.T @ (weight * here) + (logs - guess) / _GUESS_SPREAD**2)
        logs = logs + np.log1p(0.7 * move / max(1, np.abs(move).max()))
    draws = generator.multivariate_normal(logs, covariance, ALTERNATIVES)
    return model_of(logs), [model_of(each).step for each in draws]


def _errors(model: EngineModel, load: MeasuredLoad) -> Floats:
    """The relative errors of the TTFTs and of the times of decoding."""
    measured_s, predicted_s = (np.diff(each, axis=0, prepend=0) for each in (load.latencies_s, load.replay_s(model)))
    # A short TTFT depends on where in a step the request arrived, so its error is taken against ten steps more.
    scale_s = measured_s + 10 * np.nanmedian(load.columns.tpot_s)
    return known(((predicted_s - measured_s) / scale_s)[:, load.is_fitted].ravel())


def _first_guess(loads: Sequence[MeasuredLoad]) -> list[float]:
    def of_fitted(values: Sequence[Floats]) -> Floats:
        return np.hstack([each[load.is_fitted] for each, load in zip(values, loads, strict=True)])

    ttft_s, tpot_s = of_fitted([e.latencies_s[0] for e in loads]), of_fitted([e.columns.tpot_s for e in loads])
    inputs = of_fitted([np.array([each.input_tokens - each.cached_tokens for each in e.requests]) for e in loads])
    running = max(most_at_once(each)[0] for each in loads)
    step_s = float(np.nanquantile(tpot_s, 0.05))
    token_s = 0.6 * float(np.nanquantile(ttft_s / np.maximum(inputs, 1), 0.05))
    shared_s = 0.15 * step_s / running
    return [0.6 * step_s, token_s, shared_s, 2 * shared_s / max(inputs.mean(), 1), 0.1 * float(np.nanmin(ttft_s))]


def most_at_once(load: MeasuredLoad) -> tuple[int, int]:
    """The most requests that streamed at once on one replica, and the most tokens that their contexts held."""
    columns = load.columns
    begins_s, ends_s = np.nan_to_num(columns["first_s"], nan=np.inf), np.nan_to_num(columns["last_s"], nan=-np.inf)
    inputs, outputs = np.array([each[:2] for each in load.requests]).T
    most_running = most_tokens = 1
    for moment_s in np.quantile(ends_s[np.isfinite(ends_s)], np.linspace(0, 1, 300), method="nearest"):
        streaming = (begins_s < moment_s) & (moment_s <= ends_s)
        progress = (moment_s - begins_s[streaming]) / (ends_s - begins_s)[streaming]
        most_running = max(most_running, int(streaming.sum()))
        most_tokens = max(most_tokens, int(inputs[streaming].sum() + progress @ outputs[streaming]))
    return -(-most_running // load.replicas), most_tokens // load.replicas
