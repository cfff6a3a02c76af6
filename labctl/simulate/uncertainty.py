"""How far a calibration can be trusted for one simulated load."""

import math

import numpy as np

from labctl.core.engine_model import Calibration, StepTime
from labctl.simulate.simulation import Simulation
from labctl.simulate.step_time import duration_s

# The error that remains however well a model fits, because no engine is exactly as simple as it.
_SMALLEST_ERROR = 0.02
# A load may exceed what was covered by this factor before it counts as an extrapolation.
_MARGIN = 1.25
# Each doubling beyond what was covered adds this error.
_ERROR_PER_DOUBLING = 0.06


def step_error(calibration: Calibration, simulation: Simulation) -> float:
    """The share by which the model's times may be wrong for this load, with 95% confidence."""
    times_s = [_typical_step_s(each, simulation) for each in (calibration.model.step, *calibration.alternatives)]
    of_fit = 2 * math.sqrt(np.mean(np.log(np.divide(times_s[1:], times_s[0])) ** 2)) if times_s[1:] else 0
    of_check = 1.5 * calibration.check.step_error if calibration.check else 0.1
    doublings = sum(math.log2(factor) for factor in _beyond_coverage(calibration, simulation).values())
    return math.hypot(_SMALLEST_ERROR, of_fit, of_check, _ERROR_PER_DOUBLING * doublings)


def extrapolations(calibration: Calibration, simulation: Simulation) -> list[str]:
    """Says in which ways this load lies beyond the one that was measured."""
    return list(_beyond_coverage(calibration, simulation))


def _beyond_coverage(calibration: Calibration, simulation: Simulation) -> dict[str, float]:
    covered, model = calibration.covered, calibration.model
    shortest, longest = np.quantile(simulation.timings["input_tokens"], [0.1, 0.9])
    running, context = simulation.most_running, simulation.most_context_tokens
    unknown_limit = "" if model.max_num_seqs else ", and the engine's limit is not known"
    unknown_cache = "" if model.cache_tokens else ", and the size of the KV cache is not known"
    factors = {
        f"prompts have {longest:,.0f} tokens, but the longest measured one had {covered.longest_input:,}": (
            longest / covered.longest_input
        ),
        f"prompts have {shortest:,.0f} tokens, but the shortest measured one had {covered.shortest_input:,}": (
            covered.shortest_input / shortest
        ),
        f"{running:,} requests run at once, but at most {covered.running:,} were measured{unknown_limit}": (
            running / max(covered.running, 1)
        ),
        f"contexts hold {context:,} tokens, but at most {covered.context_tokens:,} were measured{unknown_cache}": (
            context / max(covered.context_tokens, 1)
        ),
    }
    return {text: factor for text, factor in factors.items() if factor > _MARGIN}


def _typical_step_s(step: StepTime, simulation: Simulation) -> float:
    """The mean time of a step under this load, if each prompt is computed in one step."""
    timings = simulation.timings
    inputs, outputs, cached = (timings[name] for name in ("input_tokens", "output_tokens", "cached_tokens"))
    span_s = float(timings.end_s.max() - timings.start_s[0])
    decoding = min(max(1, float((timings.e2e_s - timings.ttft_s).sum()) / span_s), max(1, simulation.most_running))
    prefill, context = float((inputs - cached).mean()), decoding * float((inputs + outputs / 2).mean())
    pairs = float((inputs**2 - cached**2).mean()) / 2
    without_s, with_s = duration_s(
        step, np.array([0, prefill]), np.array(decoding), np.array(context), np.array([0, pairs])
    )
    return float(without_s + (with_s - without_s) * decoding / outputs.mean())
