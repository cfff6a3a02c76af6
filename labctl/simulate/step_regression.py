"""Fits the step time to steps whose duration and work were observed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from labctl.core.engine_model import Curve, StepTime
from labctl.metrics.columns import Flags, Floats
from labctl.simulate.observed_steps import ObservedSteps

ALTERNATIVES = 8
USUAL_BUDGET = 2048
_BUDGETS = [size << power for power in range(10) for size in (128, 192)]
# Steps are summed in groups, because a late chunk makes one step look longer and the next one shorter.
_FEWEST_GROUP_STEPS, _MOST_GROUP_STEPS = 4, 24
# The columns of the regression: five single terms, and then the slopes of the two curves between their knots.
_CURVES_FROM = 5
_TOKEN_KNOTS = (0, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
_DECODING_KNOTS = (0, 2, 4, 8, 16, 32, 64, 128, 256, 512)
# How much a bend in a curve costs, compared with the same relative error in one group.
_STIFFNESS = 0.5
# Attention to this many tokens costs far less than the rest of a token's work. Short prompts alone cannot show that.
_ATTENTION_TOKENS = 200
# A group that took this many times as long as predicted held a stall, which is no part of the step time.
_STALL = 3
# The first tokens of many short prompts reach the client in clumps, so their steps are not known well. A group with
# this many prompts, of fewer than this many tokens on average, gets this weight.
_CROWD_PROMPTS, _CROWD_TOKENS, _CROWD_WEIGHT = 6, 100, 0.02


class _Work(NamedTuple):
    duration_s: Floats
    prefill: Floats
    decoding: Floats
    context_tokens: Floats
    pairs: Floats


def _usable_work(points: Sequence[ObservedSteps], budget: int) -> _Work:
    parts = []
    for steps in points:
        prefill, pairs = steps.prefill(budget)
        parts.append(
            np.array([steps.duration_s, prefill, steps.decoding, steps.context_tokens, pairs])[:, steps.usable]
        )
    return _Work(*np.hstack(parts))


def count_prefill_steps(points: Sequence[ObservedSteps]) -> int:
    """How many steps show what a prompt costs. Others must have been decoding in them."""
    return sum(len({each.last_step for each in steps.prompts if steps.usable[each.last_step]}) for steps in points)


def token_budget(points: Sequence[ObservedSteps]) -> int:
    """The engine's `max_num_batched_tokens`: the one that puts the prompts into the steps that were slow."""

    def error(budget: int) -> float:
        work = _usable_work(points, budget)
        design = np.column_stack([np.ones(len(work.prefill)), *work[1:]])
        design /= np.maximum(design.max(axis=0), 1)
        return float(np.abs(design @ np.linalg.lstsq(design, work.duration_s)[0] - work.duration_s).sum())

    most_decoding = max(steps.decoding.max() for steps in points)
    errors = {budget: error(budget) for budget in _BUDGETS if budget >= most_decoding}
    # If no step was ever full, all the large budgets fit alike, and the usual one is taken. Otherwise a budget that is
    # too small fits far worse than the true one, and one that is too large only a little worse.
    if errors.get(USUAL_BUDGET, np.inf) <= 1.02 * (least := min(errors.values())):
        return USUAL_BUDGET
    return min(budget for budget, each in errors.items() if each <= 1.15 * least)


def fit_step_time(points: Sequence[ObservedSteps], budget: int) -> tuple[StepTime, list[StepTime]]:
    """Returns the best fit, and fits to resampled stretches of the steps (a block bootstrap)."""
    work = _usable_work(points, budget)
    tokens = work.prefill + work.decoding
    token_knots, decoding_knots = _knots(_TOKEN_KNOTS, tokens), _knots(_DECODING_KNOTS, work.decoding)
    per_step = np.column_stack(
        [
            *(np.ones(len(tokens)), work.prefill > 0, work.context_tokens, work.pairs),
            work.context_tokens * (work.prefill == 0),
            _along_segments(tokens, token_knots),
            _along_segments(work.decoding, decoding_knots),
        ]
    )
    groups = _group_starts(work.prefill)
    design, observed_s = np.add.reduceat(per_step, groups), np.add.reduceat(work.duration_s, groups)
    prompts = np.add.reduceat(np.hstack([_prompts_ending(each)[each.usable] for each in points]), groups)
    is_crowd = (prompts >= _CROWD_PROMPTS) & (np.add.reduceat(work.prefill, groups) < _CROWD_TOKENS * prompts)
    weights = np.where(is_crowd, _CROWD_WEIGHT, 1)
    first_decoding = _CURVES_FROM + len(token_knots) - 1
    token_s = work.duration_s[work.prefill > 0].sum() / work.prefill.sum()
    priors = np.vstack(
        [
            np.eye(design.shape[1])[3] * _ATTENTION_TOKENS / token_s,
            _bends(token_knots, tokens, work.duration_s, _CURVES_FROM, design.shape[1]),
            _bends(decoding_knots, work.decoding, work.duration_s, first_decoding, design.shape[1]),
        ]
    )

    def fit(counts: Floats) -> StepTime:
        values = _robust_fit(design, observed_s, weights * counts, priors).tolist()
        fixed_s, prefill_s, context_s, attention_s, overlapped_s = values[:_CURVES_FROM]
        return StepTime(
            tokens_s=_curve(token_knots, values[_CURVES_FROM:first_decoding], fixed_s),
            decoding_s=_curve(decoding_knots, values[first_decoding:], 0),
            prefill_s=prefill_s,
            context_token_s=context_s + overlapped_s,
            context_overlap=overlapped_s / (context_s + overlapped_s or 1),
            attention_s=attention_s,
        )

    stretch, generator = np.arange(len(groups)) * 24 // len(groups), np.random.default_rng(0)
    alternatives = [fit(generator.exponential(size=24)[stretch]) for _ in range(ALTERNATIVES)]
    return fit(np.ones(len(groups))), alternatives


def _prompts_ending(steps: ObservedSteps) -> Floats:
    return np.bincount([each.last_step for each in steps.prompts], minlength=len(steps.end_s)).astype(np.float64)


def _group_starts(prefill: Floats) -> list[int]:
    """A prompt may be counted a step early or late, so a group ends between two steps without one, if it can."""
    is_quiet, starts = ((prefill == 0) & (np.roll(prefill, 1) == 0)).tolist(), [0]
    for step in range(len(prefill) - 1):
        if step - starts[-1] >= (_FEWEST_GROUP_STEPS if is_quiet[step] else _MOST_GROUP_STEPS):
            starts.append(step)
    return starts


def _knots(usual: Sequence[int], counts: Floats) -> Floats:
    """The last segment is kept wide, because its slope is the one that extrapolates."""
    return np.array([*(each for each in usual if each < 0.6 * counts.max()), counts.max()])


def _along_segments(counts: Floats, knots: Floats) -> Floats:
    return np.clip(counts[:, None] - knots[:-1], 0, np.diff(knots))


def _bends(knots: Floats, counts: Floats, duration_s: Floats, first_column: int, columns: int) -> Floats:
    """A row for each inner knot: the change of slope there, as a share of a step's time."""
    rows = np.zeros((len(knots) - 2, columns))
    for row, knot in enumerate(knots[1:-1]):
        typical_s = np.quantile(duration_s[counts >= knot], 0.25)
        rows[row, first_column + row : first_column + row + 2] = np.array([1, -1]) * _STIFFNESS * knot / 2 / typical_s
    return rows


def _robust_fit(design: Floats, observed_s: Floats, counts: Floats, priors: Floats) -> Floats:
    """Non-negative least squares of the relative errors, with Huber's weights. `priors` are pulled to zero."""
    from scipy.optimize import nnls

    scale, trust = np.maximum(design.max(axis=0), 1), np.ones(len(observed_s))
    expected_s = np.maximum(observed_s, np.median(observed_s) / 2)
    for _ in range(4):
        # A long group says more about where the time goes, so its relative error counts more.
        weight = np.sqrt(counts * trust / expected_s / np.median(expected_s))
        rows = np.vstack([design * weight[:, None], priors]) / scale
        values: Floats = nnls(rows, np.append(observed_s * weight, np.zeros(len(priors))), maxiter=10_000)[0] / scale
        expected_s = np.maximum(design @ values, 1e-6)
        errors = np.abs(observed_s / expected_s - 1)
        trust = np.minimum(1, max(0.03, 3 * np.median(errors)) / np.maximum(errors, 1e-9))
    # Hiccups take time too, so the total must come out right.
    counted: Flags = observed_s < _STALL * expected_s
    return values * float((counts @ (observed_s * counted)) / (counts @ (expected_s * counted)))


def _curve(knots: Floats, slopes: Sequence[float], at_zero_s: float) -> Curve:
    seconds = at_zero_s + np.cumsum([0, *np.diff(knots) * slopes])
    return list(zip(map(int, knots), seconds.tolist(), strict=True))
