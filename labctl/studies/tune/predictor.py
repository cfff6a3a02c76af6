"""Predicts an engine's capacity under other scheduler settings, from the calibration of one trial."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from labctl.core.engine_model import Calibration, EngineModel, StepTime
from labctl.core.results import Trial
from labctl.simulate.capacity import Traffic, predict_capacity, slo_ratio_at
from labctl.simulate.step_time import curve_s

Settings = Mapping[str, Any]

_MEMORY_SHARE = "gpu_memory_utilization"
# All settings get the same arrivals, so this many requests are enough to compare them.
_REQUESTS = 3000
# Until a second start shows how the KV cache grows, it is taken for this share of the engine's memory. The guess is
# low, which makes more memory look useful: an engine that is bound by its cache then gets that second start.
_GUESSED_CACHE_SHARE = 0.25


@dataclass(frozen=True)
class TuningTarget:
    """What is known about the engine and its load before any trial."""

    # All the settings that the engine has unless a trial changes them.
    defaults: Settings
    # The settings whose effect the simulator predicts.
    simulated_settings: Sequence[str]
    traffic: Traffic
    slo_s: Mapping[str, float]
    percentile: float
    # From the GPU's memory and the model's config, if they are known.
    estimate_cache_tokens: Callable[[Settings], float | None] = lambda _: None


def _smoothed(calibration: Calibration) -> StepTime:
    """The step time, with the shape that it must have where steps are filled with prompts.

    Under long prompts few steps are partly full, so the fit is rough there. A dip would lure the search, and a bump
    would hide a gain. So the curve is made convex, and a token never costs less in a small batch than in the largest
    one, nor less beyond that than on average up to it.
    """
    step = calibration.model.step
    (_, fixed_s), (most_tokens, longest_s) = step.tokens_s[0], step.tokens_s[-1]
    chords = list(itertools.combinations((each for each in step.tokens_s if each[0] >= calibration.covered.running), 2))
    curve = []
    for count, step_s in step.tokens_s:
        below_s = [float(curve_s([low, high], count)) for low, high in chords if low[0] < count < high[0]]
        curve.append((count, max(min([step_s, *below_s]), longest_s * count / most_tokens)))
    twice_s = max(float(curve_s(curve, 2 * most_tokens)), 2 * longest_s - fixed_s)
    return replace(step, tokens_s=[*curve, (2 * most_tokens, twice_s)])


@dataclass
class Predictor:
    """Its methods take settings that differ from those of `trial` only in what the simulator predicts."""

    target: TuningTarget
    trial: Trial
    calibration: Calibration
    # The earlier trials of that kind.
    others: Sequence[Trial]
    # All the settings that it was asked about.
    simulated: list[Settings] = field(default_factory=list)
    _per_s: dict[str, float] = field(default_factory=dict)

    def capacity_per_s(self, settings: Settings) -> float:
        if not (model := self._model_with(settings)):
            return 0
        if (key := repr(model)) not in self._per_s:
            target = self.target
            predicted = predict_capacity(model, target.traffic, target.slo_s, target.percentile, requests=_REQUESTS)
            self._per_s[key] = predicted.per_s
        return self._per_s[key]

    def slo_ratio(self, settings: Settings, rate: float) -> float:
        """Above 1, these settings do not sustain this rate."""
        if not (model := self._model_with(settings)):
            return math.inf
        return slo_ratio_at(model, self.target.traffic, self.target.slo_s, self.target.percentile, rate, _REQUESTS)

    def corrected_per_s(self, settings: Settings) -> float:
        """Scaled so that the trial's own settings get the capacity that was measured."""
        measured, predicted = (
            self.trial.capacity and self.trial.capacity.per_s,
            self.capacity_per_s(self.trial.settings),
        )
        return self.capacity_per_s(settings) * (measured / predicted if measured and predicted else 1)

    def _model_with(self, settings: Settings) -> EngineModel | None:
        """None if the KV cache would not hold a request."""
        self.simulated.append(settings)
        model, full = self.calibration.model, {**self.target.defaults, **settings}
        cache_tokens = self._cache_tokens(settings) if _MEMORY_SHARE in self.target.simulated_settings else None
        longest = max(sum(turns[-1][:2]) for turns in self.target.traffic.conversations(200))
        if cache_tokens is not None and cache_tokens < longest:
            return None
        return replace(
            model,
            step=_smoothed(self.calibration),
            max_num_seqs=full.get("max_num_seqs", model.max_num_seqs),
            max_num_batched_tokens=full.get("max_num_batched_tokens", model.max_num_batched_tokens),
            prefix_caching=full.get("enable_prefix_caching", model.prefix_caching),
            cache_tokens=None if cache_tokens is None else int(cache_tokens),
        )

    def _cache_tokens(self, settings: Settings) -> float | None:
        """An estimate tells how the size changes much better than it tells the size itself."""
        measured = self.calibration.model.cache_tokens
        before, after = map(self.target.estimate_cache_tokens, (self.trial.settings, settings))
        if before and after is not None:
            return (measured or max(before, self.calibration.covered.context_tokens)) + after - before
        if not measured:
            return None
        share = self._memory_share(self.trial.settings)
        slopes = [
            (calibration.model.cache_tokens - measured) / difference
            for each in self.others
            if (calibration := each.usable_calibration) and calibration.model.cache_tokens
            if (difference := self._memory_share(each.settings) - share)
        ]
        slope = max(slopes, default=measured / share / _GUESSED_CACHE_SHARE)
        return measured + max(slope, 0) * (self._memory_share(settings) - share)

    def _memory_share(self, settings: Settings) -> float:
        return float({**self.target.defaults, **settings}[_MEMORY_SHARE])
