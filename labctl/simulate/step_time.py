"""Evaluates and scales a model's step time."""

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from labctl.core.engine_model import Curve, EngineModel, StepTime
from labctl.metrics.columns import Floats


def curve_s(curve: Curve, counts: ArrayLike) -> Floats:
    at = np.asarray(counts, dtype=np.float64)
    if not curve:
        return np.zeros_like(at)
    known, seconds = np.array(curve).T
    last_slope = (seconds[-1] - seconds[-2]) / (known[-1] - known[-2]) if len(curve) > 1 else 0
    return np.asarray(np.interp(at, known, seconds) + last_slope * np.maximum(at - known[-1], 0))


def duration_s(step: StepTime, prefill: Floats, decoding: Floats, context: Floats, pairs: Floats) -> Floats:
    """The time of steps with these prompt tokens, decoding requests, context tokens and attention pairs."""
    by_count_s = curve_s(step.tokens_s, prefill + decoding) + curve_s(step.decoding_s, decoding)
    context_s = step.context_token_s * context
    return (
        by_count_s
        + context_s
        + (prefill > 0) * (step.prefill_s - step.context_overlap * context_s)
        + step.attention_s * pairs
    )


def decode_step_s(step: StepTime, decoding: int) -> float:
    """A step with no prompt, and short contexts. A fit may put its time into either curve."""
    return float(duration_s(step, *map(np.array, (0, decoding, 64 * decoding, 0))))


def slowed_step(step: StepTime, factor: float) -> StepTime:
    return replace(
        step,
        tokens_s=[(count, factor * seconds) for count, seconds in step.tokens_s],
        decoding_s=[(count, factor * seconds) for count, seconds in step.decoding_s],
        prefill_s=factor * step.prefill_s,
        context_token_s=factor * step.context_token_s,
        attention_s=factor * step.attention_s,
    )


def slowed(model: EngineModel, factor: float) -> EngineModel:
    """The same engine, with all its times multiplied by `factor`."""
    step = slowed_step(model.step, factor)
    return replace(model, step=step, request_s=factor * model.request_s, input_token_s=factor * model.input_token_s)
