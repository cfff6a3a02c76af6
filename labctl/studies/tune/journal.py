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
# An Optuna trial has its plan in this attribute. The study has each result in one that begins with the other.
_PLAN, _RESULT = "plan", "result-"

# Takes the trials that have a result, those that are running, and Optuna's proposals. Returns the next trial, if any.
Propose = Callable[[list[Trial], list[Trial], Iterator[dict[str, Any]]], Trial | None]

optuna.logging.set_verbosity(optuna.logging.ERROR)


class TrialClaim(NamedTuple):
    """The trial that one worker has reserved, and the function that stores it once it has its result."""

    trial: Trial
    record: Callable[[], None]


def _distribution(dimension: Dimension) -> BaseDistribution:
    if dimension.choices:
        return CategoricalDistribution(dimension.choices)
    (low, high), step = dimension.ends, dimension.step
    if dimension.is_whole:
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
            complete = study.get_trials(states=[TrialState.COMPLETE])
            # Optuna leaves out a setting that some trials do not name, and the others' shares would then be wrong.
            if len(complete) < _RANDOM_TRIALS or any(len(each.params) < len(self._distributions) for each in complete):
                return {}
            return {name: float(share) for name, share in optuna.importance.get_param_importances(study).items()}

    def count_simulated(self, more: set[str]) -> int:
        """Adds to the settings that any worker has simulated, and returns how many different ones there are."""
        with self._locked_study() as study:
            known = set(study.user_attrs.get("simulated", ()))
            if more - known:
                study.set_user_attr("simulated", sorted(known | more))
            return len(known | more)

    @contextlib.contextmanager
    def claim(self, may_begin: Callable[[list[Trial], int], bool], propose: Propose) -> Iterator[TrialClaim | None]:
        """Reserves a trial that was lost, or else a new one."""
        with contextlib.ExitStack() as stack:
            with self._locked_study() as study:
                running = self._recover_lost_trials(study)
                asked = self._ask(study, running, propose) if may_begin(_results(study), len(running)) else None
                if asked:
                    stack.enter_context(self._trial_lock(asked.number))

            def record() -> None:
                assert asked and trial
                with self._locked_study() as study:
                    trial.number = len(_results(study))
                    study.set_user_attr(f"{_RESULT}{asked.number}", msgspec.to_builtins(trial))
                    self._tell(study, asked.number, trial)

            trial = _plan_of(asked) if asked else None
            yield TrialClaim(trial, record) if trial else None

    def _ask(self, study: optuna.Study, running: list[FrozenTrial], propose: Propose) -> optuna.Trial | None:
        if not study.get_trials(states=[TrialState.WAITING]):
            samples = self._samples(study)
            if not (planned := propose(_results(study), list(map(_plan_of, running)), samples)):
                return None
            _enqueue(study, planned)
        settings = _plan_of(study.get_trials(states=[TrialState.WAITING])[0]).settings
        return study.ask({name: self._distributions[name] for name in settings})

    def _samples(self, study: optuna.Study) -> Iterator[dict[str, Any]]:
        for proposal in range(_MAX_PROPOSALS):
            seed = (self._seed + len(study.trials)) % 2**32
            # In a small space TPE keeps proposing the same settings, so after three proposals they are random.
            study.sampler = optuna.samplers.TPESampler(
                n_startup_trials=_RANDOM_TRIALS if proposal < 3 else 10**9, seed=seed
            )
            study.tell(sample := study.ask(self._distributions), state=TrialState.FAIL)
            yield _settings(sample.params)

    def _recover_lost_trials(self, study: optuna.Study) -> list[FrozenTrial]:
        """Returns the trials whose worker is alive. The others are closed, and queued again if they have no result."""
        alive = []
        for trial in study.get_trials(states=[TrialState.RUNNING]):
            try:
                with self._trial_lock(trial.number).acquire(blocking=False):
                    result = study.user_attrs.get(f"{_RESULT}{trial.number}")
                    self._tell(study, trial.number, result and msgspec.convert(result, Trial))
                    if _PLAN in trial.user_attrs and not result:
                        _enqueue(study, _plan_of(trial))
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


def _enqueue(study: optuna.Study, planned: Trial) -> None:
    study.enqueue_trial(planned.settings, user_attrs={_PLAN: msgspec.to_builtins(planned)})


def _plan_of(trial: optuna.Trial | FrozenTrial) -> Trial:
    return msgspec.convert(trial.user_attrs[_PLAN], Trial)


def _results(study: optuna.Study) -> list[Trial]:
    return [msgspec.convert(each, Trial) for key, each in study.user_attrs.items() if key.startswith(_RESULT)]
