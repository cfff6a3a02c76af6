"""The search for the best settings, apart from how a trial is measured."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Protocol

from labctl.core.errors import CrashError, InputError
from labctl.core.formatting import figure
from labctl.core.results import Capacity, Trial, Tuning
from labctl.studies.size.capacity_search import Goal
from labctl.studies.summary import setting_texts
from labctl.studies.tune import REMEASURE_TRIALS
from labctl.studies.tune.journal import Journal


def goal_of(
    slo_s: Mapping[str, float], percentile: float, limit_s: float | None, to_beat: float | None, final: bool
) -> Goal:
    """A trial is a third of the usual search, and stops at a wider interval."""
    if final:
        return Goal(slo_s, percentile, limit_s and 2 * limit_s, insists=True)
    return Goal(slo_s, percentile, limit_s, precision=0.08, to_beat=to_beat, effort=1 / 3, insists=True)


class TrialRunner(Protocol):
    """Where trials are run."""

    @property
    def now_s(self) -> float: ...

    def gpus(self, settings: Mapping[str, Any]) -> int: ...

    def capacity(self, settings: Mapping[str, Any], to_beat: float | None, final: bool) -> Capacity:
        """Starts an engine and searches. Raises CrashError if the settings make it fail."""


@dataclass(frozen=True)
class Budget:
    trials: float = math.inf
    seconds: float = math.inf
    gpu_seconds: float = math.inf
    workers: int = 1

    def allows(self, done: list[Trial], running: int) -> bool:
        """One more trial, with the final measurements still to come."""
        done = [each for each in done if each.outcome != "skipped"]
        if len(done) + running >= self.trials or not done:
            return len(done) + running < self.trials
        mean_s, spent_s = fmean(each.seconds for each in done), sum(each.seconds for each in done)
        held = [each.seconds * each.gpus for each in done]
        in_time = (spent_s + running * mean_s) / self.workers + (1 + REMEASURE_TRIALS) * mean_s <= self.seconds
        return in_time and sum(held) + (running + 1 + REMEASURE_TRIALS) * fmean(held) <= self.gpu_seconds


@dataclass(frozen=True)
class Tuner:
    runner: TrialRunner
    journal: Journal
    # Whether a trial scores its capacity for each GPU, which is to say for its cost.
    per_gpu: bool
    say: Callable[[str], None]
    # Why the engine surely cannot start with some settings, where that is known beforehand.
    obstacle: Callable[[Mapping[str, Any]], str | None] = lambda _: None
    # One example of the settings that were left out, for each such reason.
    dropped: dict[str, Mapping[str, Any]] = field(default_factory=dict)

    def search(self, may_begin: Callable[[list[Trial], int], bool]) -> None:
        while True:
            with self.journal.claim(may_begin, self._is_possible) as claim:
                if not claim:
                    return
                best = max((each.score for each in _eligible(self.journal.trials())), default=0)
                claim.record(trial := self._trial(claim.settings, best))
            per_s = trial.capacity.per_s if trial.capacity else None
            found = trial.message.partition("\n")[0] or f"{figure(per_s)} requests/s"
            tried = " ".join(setting_texts(trial.settings)) or "the defaults"
            self.say(f"Trial {trial.number + 1}, {tried}: {trial.outcome}, {found}")

    def _is_possible(self, settings: Mapping[str, Any]) -> bool:
        if reason := self.obstacle(settings):
            self.dropped.setdefault(reason, settings)
        return not reason

    def _trial(self, settings: dict[str, Any], best: float) -> Trial:
        began_s, gpus = self.runner.now_s, self.runner.gpus(settings)
        if reason := self.obstacle(settings):  # The defaults are claimed even if they are impossible.
            return Trial(settings=settings, gpus=gpus, outcome="skipped", message=reason)
        trial = Trial(settings=settings, gpus=gpus)
        try:
            # The defaults are never pruned: they are what a gain is measured from.
            to_beat = best * self._divisor(settings) if settings and best else None
            trial.capacity = found = self.runner.capacity(settings, to_beat, final=False)
            if found.problems:
                trial.outcome, trial.message = "invalid", found.problems[0]
            else:
                trial.outcome = "pruned" if found.pruned else "measured"
                trial.score = (found.per_s or 0) / self._divisor(settings)
        except (CrashError, InputError) as crash:
            if isinstance(crash, InputError) and not settings:  # Then the workload is at fault.
                raise
            trial.outcome, trial.message = "crashed", str(crash)[:2000]
        trial.seconds = self.runner.now_s - began_s
        return trial

    def _divisor(self, settings: Mapping[str, Any]) -> int:
        return self.runner.gpus(settings) if self.per_gpu else 1

    def remeasure(self, found: Tuning) -> None:
        """The best of many noisy trials is partly lucky, so it and the defaults are measured anew."""
        eligible = _eligible(found.trials)
        if not (best := max(eligible, key=lambda each: each.score, default=None)):
            if invalid := next((each for each in found.trials if each.outcome == "invalid"), None):
                found.problem = f"no valid trial met the SLO. Trial {invalid.number + 1} is invalid: {invalid.message}"
            return
        if not best.settings:
            return
        self.say(f"Measuring trial {best.number + 1} again, beside the defaults")
        first = next((each for each in eligible if not each.settings), None)
        if first or any(each.outcome == "invalid" for each in found.trials if not each.settings):
            found.defaults = self.runner.capacity({}, None, final=True)
        found.winner, found.winner_settings = self.runner.capacity(best.settings, None, final=True), best.settings
        self._judge(found, found.winner, first)

    def _judge(self, found: Tuning, winner: Capacity, first: Trial | None) -> None:
        """Chooses between the winner and the defaults, by valid measurements only. `first` is the defaults' trial."""
        again = found.defaults if found.defaults and not found.defaults.problems else None
        defaults_score = (again.per_s or 0) / self._divisor({}) if again else first.score if first else 0
        score = 0 if winner.problems else (winner.per_s or 0) / self._divisor(found.winner_settings)
        found.best_settings = found.winner_settings if score > defaults_score else {}
        if not (score or defaults_score):
            why = f"was not valid: {winner.problems[0]}" if winner.problems else "did not meet the SLO"
            found.problem = f"the second measurement of the best trial {why}"
        elif score and again and defaults_score:
            ratio = score / defaults_score
            # If the defaults moved between their two starts by more than chance, that is noise that no search can see.
            moved = abs(math.log(first.score / defaults_score)) if first else 0
            drift = max(0, moved - _half_width((first and first.capacity) or again))
            half = math.hypot(_half_width(winner), _half_width(again), drift)
            found.gain, found.gain_interval = ratio - 1, (ratio / math.exp(half) - 1, ratio * math.exp(half) - 1)
            found.improved = math.log(ratio) > half
        else:
            # Defaults that crash or miss the SLO are beaten. Against an invalid measurement nothing is claimed.
            found.improved = bool(score) and again is found.defaults


def _eligible(trials: list[Trial]) -> list[Trial]:
    """The trials that may win or prune others. A resumed journal may list an invalid one as measured."""
    measured = [each for each in trials if each.outcome == "measured" and each.score]
    return [each for each in measured if not (each.capacity and each.capacity.problems)]


def _half_width(capacity: Capacity) -> float:
    low, high = capacity.interval
    return math.log(high / low) / 2 if low and high else 3
