"""Stores a tuning's trials in an Optuna journal, which several workers share and which survives a kill.

A worker holds a file lock for its trial, and the operating system releases that lock when the worker dies. So a trial
that is running but not locked has lost its worker. That is not the fault of its settings, and it is tried again.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import msgspec
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from labctl.core.results import Trial
from labctl.spec.search_space import Dimension

FILE = "journal.log"
# The TPE sampler begins with this many random trials.
_RANDOM_TRIALS = 5
# After this many proposals that were all tried before or impossible, the space counts as exhausted.
_MAX_PROPOSALS = 100

SettingsFilter = Callable[[Mapping[str, Any]], bool]

optuna.logging.set_verbosity(optuna.logging.ERROR)


class TrialClaim(NamedTuple):
    """The settings that one worker has reserved, and the function that stores their result."""

    settings: dict[str, Any]
    record: Callable[[Trial], None]


def _distribution(dimension: Dimension) -> BaseDistribution:
    if dimension.choices:
        return CategoricalDistribution(dimension.choices)
    (low, high), step = dimension.ends, dimension.step
    if all(isinstance(each, int) for each in (low, high, step or 1)):
        return IntDistribution(low, high, dimension.log, int(step or 1))
    return FloatDistribution(low, high, dimension.log, step)


class Journal:
    def __init__(self, folder: Path, space: Mapping[str, Dimension], seed: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._seed = folder, seed
        self._distributions = {name: _distribution(each) for name, each in space.items()}
        self._lock: Any = filelock.FileLock(folder / "lock")

    def trials(self) -> list[Trial]:
        """The trials that have a result."""
        with self._locked_study() as study:
            return _results(study)

    def running(self) -> int:
        with self._locked_study() as study:
            return len(self._recover_lost_trials(study))

    def importance(self) -> dict[str, float]:
        with self._locked_study() as study, warnings.catch_warnings(action="ignore"):
            if len(study.get_trials(states=[TrialState.COMPLETE])) < _RANDOM_TRIALS:
                return {}
            return {name: float(share) for name, share in optuna.importance.get_param_importances(study).items()}

    @contextlib.contextmanager
    def claim(
        self, may_begin: Callable[[list[Trial], int], bool], is_possible: SettingsFilter = lambda _: True
    ) -> Iterator[TrialClaim | None]:
        """Reserves settings that no worker has tried. The first claim has empty settings, which means the defaults."""
        with contextlib.ExitStack() as stack:
            with self._locked_study() as study:
                running = self._recover_lost_trials(study)
                trial = self._ask(study, running, is_possible) if may_begin(_results(study), len(running)) else None
                if trial:
                    stack.enter_context(self._trial_lock(trial.number))

            def record(result: Trial) -> None:
                assert trial
                with self._locked_study() as study:
                    result.number = len(_results(study))
                    results = study.user_attrs.get("results", {}) | {str(trial.number): msgspec.to_builtins(result)}
                    study.set_user_attr("results", results)
                    self._tell(study, trial.number, result)

            yield TrialClaim(_settings(trial.params), record) if trial else None

    def _ask(self, study: optuna.Study, running: list[FrozenTrial], is_possible: SettingsFilter) -> optuna.Trial | None:
        taken = [each.settings for each in _results(study)] + [_settings(each.params) for each in running]
        if {} not in taken:
            return study.ask()
        for proposal in range(_MAX_PROPOSALS):
            seed = (self._seed + len(study.trials)) % 2**32
            # In a small space TPE keeps proposing the same settings, so after three proposals they are random.
            study.sampler = optuna.samplers.TPESampler(
                n_startup_trials=_RANDOM_TRIALS if proposal < 3 else 10**9, seed=seed
            )
            trial = study.ask(self._distributions)
            proposed = _settings(trial.params)
            if proposed not in taken and is_possible(proposed):
                return trial
            study.tell(trial, state=TrialState.FAIL)
        return None

    def _recover_lost_trials(self, study: optuna.Study) -> list[FrozenTrial]:
        """Returns the trials whose worker is alive. The others are closed, and queued again if they have no result."""
        alive = []
        for trial in study.get_trials(states=[TrialState.RUNNING]):
            try:
                with self._trial_lock(trial.number).acquire(blocking=False):
                    result = study.user_attrs.get("results", {}).get(str(trial.number))
                    self._tell(study, trial.number, result and msgspec.convert(result, Trial))
                    if trial.params and not result:
                        study.enqueue_trial(trial.params)
            except filelock.Timeout:
                alive.append(trial)
        return alive

    def _tell(self, study: optuna.Study, number: int, result: Trial | None) -> None:
        """A crash scores 0, which steers the search away.

        Optuna does not learn from an invalid trial, or from the defaults, which are not a point in the search space.
        """
        if result and result.settings and result.outcome != "invalid":
            study.tell(number, result.score)
        else:
            study.tell(number, state=TrialState.FAIL)

    def _trial_lock(self, number: int) -> filelock.BaseFileLock:
        return filelock.FileLock(self.folder / f"{number}.lock")

    @contextlib.contextmanager
    def _locked_study(self) -> Iterator[optuna.Study]:
        with self._lock:
            with (self.folder / FILE).open("a+b") as file:  # A full disk can leave half a line.
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)
            storage = JournalStorage(JournalFileBackend(str(self.folder / FILE), self._lock))
            if not storage.get_all_studies():
                optuna.create_study(storage=storage, study_name="tune", direction="maximize")
            yield optuna.load_study(storage=storage, study_name="tune")


def _settings(params: Mapping[str, Any]) -> dict[str, Any]:
    return {name: float(f"{value:.6g}") if isinstance(value, float) else value for name, value in params.items()}


def _results(study: optuna.Study) -> list[Trial]:
    return msgspec.convert(list(study.user_attrs.get("results", {}).values()), list[Trial])
