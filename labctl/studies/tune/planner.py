"""Chooses the settings of the next trial. docs/sizing.md describes the method.

A *group* is the trials that differ only in settings which the simulator predicts. Each group needs one start of the
engine, for its calibration. It gets another only if the simulator expects a gain from that.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from labctl.core.results import Trial
from labctl.spec.search_space import Dimension
from labctl.studies.tune import NOISE, space_parts
from labctl.studies.tune.grid_search import GridSearch, grid_values
from labctl.studies.tune.predictor import Predictor, Settings, TuningTarget

# After this many calibrations that failed and none that worked, the trials spend no more time on them.
_MOST_FAILED_CALIBRATIONS = 2
# A group is given up after this many crashes.
_MOST_CRASHES = 4


class Planner:
    def __init__(
        self,
        space: Mapping[str, Dimension],
        target: TuningTarget | None,
        why_cannot_start: Callable[[Settings], str | None] = lambda _: None,
    ) -> None:
        """`target` is None if the trials cannot calibrate. Optuna then chooses all the settings."""
        self._target, self.why_cannot_start = target, why_cannot_start
        self._defaults = dict(target.defaults) if target else {}
        simulated, self._measured = space_parts.split(space, target.simulated_settings if target else ())
        self._grid = {name: grid_values(each, self._defaults[name]) for name, each in simulated.items()}
        # By the number of the trial whose calibration it has.
        self._predictors: dict[int, Predictor] = {}
        # What the simulator proposes for a group, by the numbers of the trials that the group had then.
        self._proposals: dict[tuple[int, ...], Trial | None] = {}
        # One example of the settings that were left out, for each reason why the engine would not start.
        self.dropped: dict[str, Settings] = {}

    @property
    def simulated(self) -> set[str]:
        """One text for each of the different settings that this worker has simulated."""
        asked = (settings for each in self._predictors.values() for settings in each.simulated)
        return {json.dumps(self._changes(settings), sort_keys=True) for settings in asked}

    def calibrates(self, done: Sequence[Trial]) -> bool:
        """Whether the next trial should calibrate a model."""
        failed = sum(bool(each.calibration) for each in done)
        return bool(self._target) and (
            any(each.usable_calibration for each in done) or failed < _MOST_FAILED_CALIBRATIONS
        )

    def propose(self, done: list[Trial], running: list[Trial], samples: Iterable[dict[str, Any]]) -> Trial | None:
        """A trial that has not run yet, or None. `samples` are Optuna's proposals, and are made only when needed."""
        taken = [each.settings for each in (*done, *running)]
        if {} not in taken:
            return Trial(settings={})
        for trial in done:  # Some defaults are known only once the engine runs.
            self._defaults |= trial.capacity.engine_settings if trial.capacity and not trial.settings else {}
        if self._target and (
            any(each.usable_calibration for each in done) or not all(each.settings for each in running)
        ):
            if refinement := self._refinement(done, running):
                return refinement
            samples = self._first_trials_of_groups(done, running, samples)
        untried = (each for each in samples if self._changes(each) not in map(self._changes, taken))
        return next((Trial(settings=each) for each in untried if self._is_possible(each)), None)

    def _refinement(self, done: list[Trial], running: list[Trial]) -> Trial | None:
        """The settings that are predicted to beat the best trial by the most, if that is more than the noise."""
        best, to_beat = None, (1 + NOISE) * max((each.score for each in done), default=0)
        for trial in done:
            group = [each for each in done if self._group_of(each) == self._group_of(trial)]
            if trial is not group[0] or self._group_of(trial) in map(self._group_of, running):
                continue
            if (numbers := tuple(each.number for each in group)) not in self._proposals:
                self._proposals[numbers] = self._search_group(group)
            if (proposal := self._proposals[numbers]) and proposal.score > to_beat:
                best, to_beat = proposal, proposal.score
        return best and Trial(settings=best.settings, predicted_per_s=best.predicted_per_s)

    def _search_group(self, group: list[Trial]) -> Trial | None:
        """With the group's latest calibration, which covers the most promising load. The score is a predicted one."""
        calibrated = [(each, calibration) for each in group if (calibration := each.usable_calibration)]
        crashed = [self._defaults | each.settings for each in group if each.outcome == "crashed"]
        if not (self._target and self._grid and calibrated) or len(crashed) >= _MOST_CRASHES:
            return None
        (trial, calibration), started = calibrated[-1], [each for each in group if each.capacity]
        predictor = self._predictors.setdefault(trial.number, Predictor(self._target, trial, calibration, group))
        healthy = [self._defaults | each.settings for each in started]

        def is_allowed(settings: Settings) -> bool:
            return not self._may_crash(settings, crashed, healthy) and self._is_possible(self._changes(settings))

        search = GridSearch(predictor, self._grid, is_allowed)
        best = search.best_from(self._group_of(trial) | self._on_grid(trial.settings))
        tried_per_s = max(predictor.capacity_per_s(each.settings) for each in started)
        if not best or predictor.capacity_per_s(best) <= (1 + NOISE) * tried_per_s:
            return None
        measured_per_s = trial.capacity and trial.capacity.per_s
        score = predictor.corrected_per_s(best) * (trial.score / measured_per_s if measured_per_s else 1)
        settings = self._changes(search.nearest_to_defaults(best))
        return Trial(settings=settings, predicted_per_s=predictor.corrected_per_s(settings), score=score)

    def _may_crash(self, settings: Settings, crashed: Sequence[Settings], healthy: Sequence[Settings]) -> bool:
        """A crash is blamed on the settings that were higher than in any healthy start, or else on the lower ones.

        After one crash, settings are left out that go as far in all of those. After a second, one of them is enough.
        """
        blames = all if len(crashed) == 1 else any
        for crash in crashed:
            raised = [name for name in self._grid if all(crash[name] > each[name] for each in healthy)]
            lowered = [name for name in self._grid if all(crash[name] < each[name] for each in healthy)]
            as_far = [settings[name] >= crash[name] for name in raised]
            as_far = as_far or [settings[name] <= crash[name] for name in lowered]
            if (as_far and blames(as_far)) or all(settings[name] == crash[name] for name in self._grid):
                return True
        return False

    def _first_trials_of_groups(
        self, done: list[Trial], running: list[Trial], samples: Iterable[dict[str, Any]]
    ) -> Iterable[dict[str, Any]]:
        """Of the groups that have had no start. They get the scheduler settings of the best trial so far."""
        started = [self._group_of(each) for each in (*done, *running) if each.outcome != "skipped"]
        scheduler = self._on_grid(max(done, key=lambda each: each.score).settings if done else {})
        for values in space_parts.listed(self._measured) or samples:
            if self._group_of(Trial(settings=values)) not in started:
                yield self._changes(values | scheduler)

    def _group_of(self, trial: Trial) -> dict[str, Any]:
        return {name: value for name, value in self._changes(trial.settings).items() if name not in self._grid}

    def _on_grid(self, settings: Settings) -> dict[str, Any]:
        """The nearest point of the grid. The defaults may lie outside the space."""
        full = {**self._defaults, **settings}
        return {
            name: min((abs(value - full[name]), value) for value in values)[1] for name, values in self._grid.items()
        }

    def _changes(self, settings: Settings) -> dict[str, Any]:
        return {name: value for name, value in settings.items() if value != self._defaults.get(name)}

    def _is_possible(self, settings: Settings) -> bool:
        if reason := self.why_cannot_start(settings):
            self.dropped.setdefault(reason, settings)
        return not reason
