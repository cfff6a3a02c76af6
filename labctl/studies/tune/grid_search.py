"""Searches a grid of scheduler settings in the simulator, one setting at a time."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from labctl.spec.search_space import Dimension
from labctl.studies.tune.predictor import Predictor, Settings

# Settings whose predicted capacities differ by less than this factor tie.
_TIE = 1.015
# A range of whole numbers is searched at 4, 5, 6 and 7 times each power of two, and any other at this many values.
_MULTIPLES, _FRACTIONS = (4, 5, 6, 7), 7
_MOST_LISTED = 33
# If a value misses the SLO by this factor at the best rate so far, the values beyond it are not simulated.
_HOPELESS_RATIO = 2


def grid_values(dimension: Dimension, default: Any) -> list[Any]:
    """The values of one setting that are simulated, in rising order. A range includes the default if it lies within."""
    if dimension.choices:
        return sorted(dimension.choices)
    (low, high), step = dimension.ends, dimension.step
    if listed := dimension.values(_MOST_LISTED):
        return listed
    if dimension.is_whole:
        values = [1, 2, 3, *(each << power for power in range(high.bit_length()) for each in _MULTIPLES)]
    else:
        values = np.linspace(low, high, _FRACTIONS).round(3).tolist()
    within = [each for each in (low, *values, high, default) if each is not None and low <= each <= high]
    return sorted({round(low + round((each - low) / step) * step, 6) if step else each for each in within})


@dataclass(frozen=True)
class GridSearch:
    predictor: Predictor
    grid: Mapping[str, Sequence[Any]]
    # False for settings that must not be proposed.
    is_allowed: Callable[[Settings], bool]

    def best_from(self, start: Settings) -> Settings | None:
        """Changes one setting after the other, until no change of a single one gains anything."""
        best, unchanged = start if self.is_allowed(start) else None, 0
        for name in itertools.cycle(self.grid):
            better = self._best_along(name, best or start, best)
            best, unchanged = better, unchanged + 1 if better is best else 1
            if unchanged == len(self.grid):
                break
        return best

    def nearest_to_defaults(self, best: Settings) -> Settings:
        """Among the settings that tie with `best`. A needless change is a risk that the simulator does not see."""
        enough_per_s = self.predictor.capacity_per_s(best) / _TIE
        for name in self.grid:
            ties = (each for each in self._toward_default(best, name) if self._sustains(each, enough_per_s))
            best = next(ties, best)
        return best

    def _best_along(self, name: str, start: Settings, best: Settings | None) -> Settings | None:
        """One simulation at the best rate so far rules out most candidates, which is quicker than their capacities."""
        candidates: list[Settings] = [{**start, name: value} for value in self.grid[name]]
        while candidates:
            if to_beat := _TIE**0.5 * self.predictor.capacity_per_s(best) if best else 0:
                assert best
                lower = [each for each in reversed(candidates) if each[name] < best[name]]
                higher = [each for each in candidates if each[name] > best[name]]
                promising = [*self._promising(lower, to_beat), *self._promising(higher, to_beat)]
                candidates = [each for _, each in sorted(promising, key=itemgetter(0))]
            while candidates:
                if self.is_allowed(each := candidates.pop(0)) and self.predictor.capacity_per_s(each) > to_beat:
                    best = each
                    break
            candidates.sort(key=itemgetter(name))
        return best

    def _promising(self, candidates: list[Settings], rate: float) -> Iterator[tuple[float, Settings]]:
        """Those that meet the SLO at this rate, each with its SLO ratio. They must lead away from the best."""
        for each in candidates:
            if (ratio := self.predictor.slo_ratio(each, rate)) > _HOPELESS_RATIO:
                return
            if ratio <= 1:
                yield ratio, each

    def _toward_default(self, settings: Settings, name: str) -> Iterator[Settings]:
        """The values that are nearer to the default than the present one, nearest first."""
        default = self.predictor.target.defaults[name]
        for value in sorted(self.grid[name], key=lambda each: abs(each - default)):
            if min(default, settings[name]) <= value <= max(default, settings[name]) and value != settings[name]:
                yield {**settings, name: value}

    def _sustains(self, settings: Settings, rate: float) -> bool:
        may_sustain = self.predictor.slo_ratio(settings, rate) <= 1 and self.is_allowed(settings)
        return may_sustain and self.predictor.capacity_per_s(settings) >= rate
