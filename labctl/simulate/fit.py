"""Fits a model of an engine to measured loads, and checks it on the requests that were held out."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace as changed
from typing import Any

import numpy as np
from msgspec.structs import replace

from labctl.core.engine_model import Calibration, Coverage, EngineModel, StepTime
from labctl.simulate import step_regression
from labctl.simulate.latency_fit import fit_to_latencies, most_at_once
from labctl.simulate.observed_steps import ObservedSteps, observed_steps
from labctl.simulate.replay import MeasuredLoad, check_on_held_out, log_errors, mismatch
from labctl.simulate.requests import BLOCK_TOKENS
from labctl.simulate.step_time import decode_step_s

# With fewer steps that hold both a prompt and decoding requests, the model is fitted to the latencies instead.
_FEWEST_PREFILL_STEPS = 3
# A limit, or a less usual scheduler, is believed only if it lowers the error of the replay to this share.
_CLEARLY_BETTER = 0.9
# The gauge of the KV cache is too coarse below this share.
_SMALLEST_CACHE_USE = 0.01
_FULL_STEPS = 5


def fit(loads: Sequence[MeasuredLoad], settings: Mapping[str, Any], cache_tokens: int | None = None) -> Calibration:
    """`settings` are those that the engine is known to run with. The other limits are learnt from the loads."""
    fitted = [each for each in loads if each.is_fitted.any()]
    steps = [_steps_of(each) for each in fitted] if all(map(_shows_steps, fitted)) else []
    known = EngineModel(
        step=StepTime(tokens_s=[]),
        max_num_batched_tokens=settings.get("max_num_batched_tokens") or step_regression.USUAL_BUDGET,
        max_num_seqs=settings.get("max_num_seqs"),
        cache_tokens=cache_tokens,
        prefix_caching=settings.get("enable_prefix_caching", True),
    )
    covered = _coverage(fitted, steps)
    # At a real limit the batch stays full for a while. A passing peak shows only that requests came in slowly.
    may_be_full = not steps or sum(np.sum(each.decoding == covered.running) for each in steps) >= _FULL_STEPS
    if step_regression.count_prefill_steps(steps) >= _FEWEST_PREFILL_STEPS:
        budget = settings.get("max_num_batched_tokens") or step_regression.token_budget(steps)
        step, alternatives = step_regression.fit_step_time(steps, budget)
        cache_tokens = cache_tokens or _cache_from_gauge(fitted, steps, budget)
        model = replace(known, step=step, max_num_batched_tokens=budget, cache_tokens=cache_tokens)
        model = _with_limits(model, covered, fitted, may_be_full)
        candidates = [replace(model, schedules_ahead=each) for each in (True, False)]
        model = min((_with_outside_latency(each, fitted) for each in candidates), key=lambda each: _error(each, fitted))
    else:
        model, alternatives = fit_to_latencies(known, fitted)
        # Latencies alone hardly show whether it plans ahead. vLLM does, so that stands unless it fits clearly worse.
        other = fit_to_latencies(replace(known, schedules_ahead=False), fitted)
        if _error(other[0], fitted) < _CLEARLY_BETTER * _error(model, fitted):
            model, alternatives = other
        if (limited := _with_limits(model, covered, fitted, may_be_full)) != model:
            model, alternatives = fit_to_latencies(limited, fitted)

    queue = _with_outside_latency(_with_limits(_plain_queue(known, fitted), covered, fitted, may_be_full), fitted)
    if _error(queue, fitted) < _error(model, fitted):
        model, alternatives = queue, []
    check = check_on_held_out(model, loads)
    problem = mismatch(check) if check else None
    return Calibration(model=model, alternatives=alternatives, covered=covered, check=check, problem=problem)


def _shows_steps(load: MeasuredLoad) -> bool:
    """Whether nearly every token came in a chunk of its own, from one engine."""
    return load.replicas == 1 and len(load.columns.itl_s) > 0.7 * float(np.nansum(load.columns.output_tokens - 1))


def _steps_of(load: MeasuredLoad) -> ObservedSteps:
    steps = observed_steps(load.columns.records)
    # Later turns at the start mean that there was a lead-in, whose requests have no records.
    has_lead_in = load.columns["turn"].any() and not load.concurrency
    from_s = np.nanquantile(load.columns.e2e_s, 0.95) if has_lead_in else -np.inf
    return changed(steps, usable=steps.usable & (steps.end_s > from_s) & (steps.end_s < load.fit_until_s))


def _coverage(loads: Sequence[MeasuredLoad], steps: Sequence[ObservedSteps]) -> Coverage:
    inputs = [request.input_tokens for each in loads for request in each.requests]
    peaks = [(each.decoding.max(), each.context_tokens.max()) for each in steps] or list(map(most_at_once, loads))
    running, context_tokens = np.max(peaks, axis=0).astype(int).tolist()
    return Coverage(
        shortest_input=min(inputs), longest_input=max(inputs), running=running, context_tokens=context_tokens
    )


def _error(model: EngineModel, loads: Sequence[MeasuredLoad]) -> float:
    """Each load counts alike, so that a small burst of long prompts weighs as much as a large one of short prompts."""
    return float(np.mean([np.nanmean(np.abs(log_errors(model, each))) for each in loads]))


def _cache_from_gauge(loads: Sequence[MeasuredLoad], steps: Sequence[ObservedSteps], budget: int) -> int | None:
    """The engine reports the share of its KV cache that is in use, and the tokens in it are known."""
    sizes, weights = [], []
    for load, each in zip(loads, steps, strict=True):
        cached = np.nan_to_num(load.columns["cached_tokens"])
        if cached.mean() > (shared := np.median(cached)) + BLOCK_TOKENS:
            continue  # A prefix is held only once, and it is not known which requests share which.
        prefill = each.prefill(budget)[0]
        for sample in load.samples:
            step = int(np.searchsorted(each.end_s, sample.time_s))
            is_quiet = 0 < step < len(prefill) and each.usable[step] and not prefill[step - 1 : step + 3].any()
            if sample.metric == "kv_cache_use" and sample.value > _SMALLEST_CACHE_USE and is_quiet:
                held = each.context_tokens[step] + shared + each.decoding[step] * (BLOCK_TOKENS / 2 - shared)
                sizes.append(held / sample.value)
                # The rounding to blocks matters least where the contexts are long.
                weights.append(sample.value * held / each.decoding[step])
    return int(np.quantile(sizes, 0.5, weights=weights, method="inverted_cdf")) if sizes else None


def _with_limits(
    model: EngineModel, covered: Coverage, loads: Sequence[MeasuredLoad], may_be_full: bool
) -> EngineModel:
    """Takes the most requests, or context tokens, that were seen at once for a limit, if that explains the waiting."""
    # Unless more requests were sent than ran at once, that number is the client's limit and not the engine's.
    may_be_limited = not model.max_num_seqs and max(each.most_in_flight for each in loads) > covered.running
    slots = [None, covered.running] if may_be_full and may_be_limited else [model.max_num_seqs]
    full_cache = covered.context_tokens + BLOCK_TOKENS
    caches = [model.cache_tokens]
    if model.batches and not (model.cache_tokens and model.cache_tokens > 0.9 * full_cache):
        # The cache was fuller than the contexts show, and a prompt that had to wait left some of it empty.
        full_cache += BLOCK_TOKENS * covered.context_tokens // (covered.longest_input + covered.shortest_input)
        caches += [full_cache, full_cache + covered.longest_input // 8]
    # An error of less than a step is noise, however much it shrinks.
    best, best_error, step_s = model, np.inf, decode_step_s(model.step, 1)
    for cache_tokens, max_num_seqs in itertools.product(caches, slots):
        candidate = replace(model, max_num_seqs=max_num_seqs, cache_tokens=cache_tokens)
        if (error := _waiting_error(candidate, loads)) < _CLEARLY_BETTER * best_error - step_s:
            best, best_error = candidate, error
    return best


def _waiting_error(model: EngineModel, loads: Sequence[MeasuredLoad]) -> float:
    """The mean error of TTFT in seconds, in which long waits count most."""
    errors_s = [(each.replay_s(model) - each.latencies_s)[0, each.is_fitted] for each in loads]
    return float(np.nanmean(np.abs(np.hstack(errors_s))))


def _with_outside_latency(model: EngineModel, loads: Sequence[MeasuredLoad]) -> EngineModel:
    """Fits what the steps do not explain of the TTFT, on the requests that found no other one waiting."""
    from scipy.optimize import nnls

    model, rows = replace(model, request_s=0, input_token_s=0), []
    for load in loads:
        start_s, ttft_s = load.columns.start_s, load.latencies_s[0]
        others_wait_until_s = np.append(-np.inf, np.fmax.accumulate(start_s + ttft_s)[:-1])
        predicted_s = load.replay_s(model)[0]
        alone = load.is_fitted & (start_s >= others_wait_until_s) & ~np.isnan(ttft_s)
        inputs = [each.input_tokens for each in load.requests]
        rows.append(np.array([inputs, ttft_s - predicted_s, ttft_s])[:, alone])
    inputs, extra_s, ttft_s = np.hstack(rows)
    design, weight = np.column_stack([np.ones(len(inputs)), inputs]), 1 / np.sqrt(ttft_s)
    for _ in range(8):  # These weights give the least absolute errors, which a few slow requests do not move.
        values = nnls(design * weight[:, None], extra_s * weight)[0]
        weight = 1 / np.sqrt(np.maximum(np.abs(extra_s - design @ values), 0.1 * ttft_s))
    return replace(model, request_s=float(values[0]), input_token_s=float(values[1]))


def _plain_queue(known: EngineModel, loads: Sequence[MeasuredLoad]) -> EngineModel:
    token_s = float(np.nanmean(np.hstack([each.columns.tpot_s[each.is_fitted] for each in loads])))
    queue = replace(known, step=StepTime(tokens_s=[(1, token_s)]), batches=False, cache_tokens=None)
    return _with_outside_latency(queue, loads)
