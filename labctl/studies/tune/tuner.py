"""The search for the best engine settings. A `TrialRunner` measures each trial."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Protocol

from labctl.core.errors import CrashError, InputError
from labctl.core.formatting import figure
from labctl.core.results import Capacity, Trial, Tuning
from labctl.studies.size.capacity_search import SearchGoal
from labctl.studies.summary import setting_texts
from labctl.studies.tune import REMEASURE_TRIALS
from labctl.studies.tune.journal import Journal


def trial_goal(
    slo_s: Mapping[str, float], percentile: float, limit_s: float | None, to_beat: float | None, final: bool
) -> SearchGoal:
    """A trial gets a third of the default time and half the precision. A final measurement gets all of both."""
    if final:
        return SearchGoal(slo_s, percentile, limit_s and 2 * limit_s, always_bracket=True)
    return SearchGoal(
        slo_s, percentile, limit_s, precision=0.08, to_beat=to_beat, time_factor=1 / 3, always_bracket=True, watch_s=0
    )


class TrialRunner(Protocol):
    @property
    def now_s(self) -> float: ...

    def gpus(self, settings: Mapping[str, Any]) -> int: ...

    def capacity(self, settings: Mapping[str, Any], to_beat: float | None, final: bool) -> Capacity:
        """Starts an engine and finds its capacity. Raises CrashError if the settings make it fail."""


@dataclass(frozen=True)
class Budget:
    trials: float = math.inf
    seconds: float = math.inf
    gpu_seconds: float = math.inf
    workers: int = 1

    def allows(self, done: list[Trial], running: int) -> bool:
        """Whether there is room for one more trial, and for the final measurements after it."""
        done = [each for each in done if each.outcome != "skipped"]
        if len(done) + running >= self.trials or not done:
            return len(done) + running < self.trials
        mean_s, spent_s = fmean(each.seconds for each in done), sum(each.seconds for each in done)
        gpu_seconds = [each.seconds * each.gpus for each in done]
        in_time = (spent_s + running * mean_s) / self.workers + (1 + REMEASURE_TRIALS) * mean_s <= self.seconds
        return in_time and sum(gpu_seconds) + (running + 1 + REMEASURE_TRIALS) * fmean(gpu_seconds) <= self.gpu_seconds


@dataclass(frozen=True)
class Tuner:
    runner: TrialRunner
    journal: Journal
    # Whether a trial's score is its capacity per GPU, or the capacity of the whole engine.
    per_gpu: bool
    say: Callable[[str], None]
    # Returns a reason if the engine is known not to start with some settings.
    why_cannot_start: Callable[[Mapping[str, Any]], str | None] = lambda _: None
    # One example of the settings that were left out, for each such reason.
    dropped: dict[str, Mapping[str, Any]] = field(default_factory=dict)

    def search(self, may_begin: Callable[[list[Trial], int], bool]) -> None:
        while True:
            with self.journal.claim(may_begin, self._is_possible) as claim:
                if not claim:
                    return
                best = max((each.score for each in _eligible(self.journal.trials())), default=0)
                claim.record(trial := self._run_trial(claim.settings, best))
            per_s = trial.capacity.per_s if trial.capacity else None
            result = trial.message.partition("\n")[0] or f"{figure(per_s)} requests/s"
            tried = " ".join(setting_texts(trial.settings)) or "the defaults"
            self.say(f"Trial {trial.number + 1}, {tried}: {trial.outcome}, {result}")

    def _is_possible(self, settings: Mapping[str, Any]) -> bool:
        if reason := self.why_cannot_start(settings):
            self.dropped.setdefault(reason, settings)
        return not reason

    def _run_trial(self, settings: dict[str, Any], best: float) -> Trial:
        began_s, gpus = self.runner.now_s, self.runner.gpus(settings)
        if reason := self.why_cannot_start(settings):  # The defaults are claimed even if they are impossible.
            return Trial(settings=settings, gpus=gpus, outcome="skipped", message=reason)
        trial = Trial(settings=settings, gpus=gpus)
        try:
            # The defaults are never pruned: they are the baseline for the gain.
            to_beat = best * self._score_divisor(settings) if settings and best else None
            trial.capacity = capacity = self.runner.capacity(settings, to_beat, final=False)
            if capacity.problems:
                trial.outcome, trial.message = "invalid", capacity.problems[0]
            else:
                trial.outcome = "pruned" if capacity.pruned else "measured"
                trial.score = (capacity.per_s or 0) / self._score_divisor(settings)
        except (CrashError, InputError) as crash:
            if isinstance(crash, InputError) and not settings:  # With the defaults, the workload must be wrong.
                raise
            trial.outcome, trial.message = "crashed", str(crash)[:2000]
        trial.seconds = self.runner.now_s - began_s
        return trial

    def _score_divisor(self, settings: Mapping[str, Any]) -> int:
        return self.runner.gpus(settings) if self.per_gpu else 1

    def remeasure(self, tuning: Tuning) -> None:
        """Measures the best trial and the defaults again, because the best of many noisy scores is biased upward."""
        eligible = _eligible(tuning.trials)
        if not (best := max(eligible, key=lambda each: each.score, default=None)):
            if invalid := next((each for each in tuning.trials if each.outcome == "invalid"), None):
                tuning.problem = f"no valid trial met the SLO. Trial {invalid.number + 1} is invalid: {invalid.message}"
            return
        if not best.settings:
            return
        self.say(f"Measuring trial {best.number + 1} and the defaults again")
        defaults_trial = next((each for each in eligible if not each.settings), None)
        if defaults_trial or any(each.outcome == "invalid" for each in tuning.trials if not each.settings):
            tuning.defaults = self.runner.capacity({}, None, final=True)
        tuning.winner, tuning.winner_settings = self.runner.capacity(best.settings, None, final=True), best.settings
        self._choose(tuning, tuning.winner, defaults_trial)

    def _choose(self, tuning: Tuning, winner: Capacity, defaults_trial: Trial | None) -> None:
        """Chooses between the winner and the defaults, using only valid measurements."""
        remeasured = tuning.defaults if tuning.defaults and not tuning.defaults.problems else None
        defaults_score = (
            (remeasured.per_s or 0) / self._score_divisor({})
            if remeasured
            else defaults_trial.score
            if defaults_trial
            else 0
        )
        score = 0 if winner.problems else (winner.per_s or 0) / self._score_divisor(tuning.winner_settings)
        tuning.best_settings = tuning.winner_settings if score > defaults_score else {}
        if not (score or defaults_score):
            why = f"was not valid: {winner.problems[0]}" if winner.problems else "did not meet the SLO"
            tuning.problem = f"the second measurement of the best trial {why}"
        elif score and remeasured and defaults_score:
            ratio = score / defaults_score
            # If the defaults' two measurements differ by more than their interval, the machine drifts. That adds error.
            difference = abs(math.log(defaults_trial.score / defaults_score)) if defaults_trial else 0
            drift = max(0, difference - _half_width((defaults_trial and defaults_trial.capacity) or remeasured))
            half_width = math.hypot(_half_width(winner), _half_width(remeasured), drift)
            tuning.gain, tuning.gain_interval = (
                ratio - 1,
                (ratio / math.exp(half_width) - 1, ratio * math.exp(half_width) - 1),
            )
            tuning.improved = math.log(ratio) > half_width
        else:
            # The winner beats defaults that crash or miss the SLO. No gain is claimed over an invalid measurement.
            tuning.improved = bool(score) and remeasured is tuning.defaults


def _eligible(trials: list[Trial]) -> list[Trial]:
    """The trials that may win or prune others. A resumed journal may list an invalid one as measured."""
    measured = [each for each in trials if each.outcome == "measured" and each.score]
    return [each for each in measured if not (each.capacity and each.capacity.problems)]


def _half_width(capacity: Capacity) -> float:
    """Half the width of the confidence interval on a log scale. An open interval counts as very wide."""
    low, high = capacity.interval
    return math.log(high / low) / 2 if low and high else 3
