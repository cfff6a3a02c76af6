"""The search for the best engine settings. A `Planner` chooses each trial, and a `TrialRunner` measures it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Protocol

from labctl.core.engine_model import Calibration
from labctl.core.errors import CrashError, InputError
from labctl.core.formatting import figure
from labctl.core.results import Capacity, Trial, Tuning
from labctl.studies.size.capacity_search import SearchGoal
from labctl.studies.summary import setting_texts
from labctl.studies.tune import REMEASURE_TRIALS
from labctl.studies.tune.journal import Journal
from labctl.studies.tune.planner import Planner
from labctl.system import processes


class TrialRunner(Protocol):
    @property
    def now_s(self) -> float: ...

    def gpus(self, settings: Mapping[str, Any]) -> int: ...

    def capacity(
        self, settings: Mapping[str, Any], goal: SearchGoal, final: bool
    ) -> tuple[Capacity, Calibration | None]:
        """Starts an engine and finds its capacity. Raises CrashError if the settings make it fail."""


@dataclass(frozen=True)
class Budget:
    trials: float = math.inf
    seconds: float = math.inf
    gpu_seconds: float = math.inf

    def allows(self, done: list[Trial], running: int) -> bool:
        """Whether there is room for one more trial, and for the final measurements after it."""
        done = [each for each in done if each.outcome != "skipped"]
        if len(done) + running >= self.trials or not done:
            return len(done) + running < self.trials
        # Workers leave when there is nothing for them to start, so the busiest one tells how much time has passed.
        spent_s = max(sum(each.seconds for each in done if each.worker == trial.worker) for trial in done)
        gpu_seconds = [each.seconds * each.gpus for each in done]
        in_time = spent_s + (1 + REMEASURE_TRIALS) * fmean(each.seconds for each in done) <= self.seconds
        return in_time and sum(gpu_seconds) + (running + 1 + REMEASURE_TRIALS) * fmean(gpu_seconds) <= self.gpu_seconds


@dataclass(frozen=True)
class Tuner:
    runner: TrialRunner
    journal: Journal
    planner: Planner
    # That of a trial.
    goal: SearchGoal
    # Whether a trial's score is its capacity per GPU, or the capacity of the whole engine.
    per_gpu: bool
    say: Callable[[str], None]
    worker: int = 0

    def search(self, may_begin: Callable[[list[Trial], int], bool]) -> None:
        while True:
            began_s = self.runner.now_s
            with self.journal.claim(may_begin, self.planner.propose) as claim:
                self.journal.count_simulated(self.planner.simulated)
                if not claim:
                    return
                trial, tried = claim.trial, " ".join(setting_texts(claim.trial.settings)) or "the defaults"
                if trial.predicted_per_s:
                    self.say(f"The simulator predicts {figure(trial.predicted_per_s)} requests/s with {tried}")
                self._run_trial(trial, self.journal.trials())
                trial.seconds, trial.worker = self.runner.now_s - began_s, self.worker
                claim.record()
            per_s = trial.capacity.per_s if trial.capacity else None
            result = trial.message.partition("\n")[0] or f"{figure(per_s)} requests/s"
            self.say(f"Trial {trial.number + 1}, {tried}: {trial.outcome}, {result}")

    def search_to_the_end(self, may_begin: Callable[[list[Trial], int], bool]) -> None:
        """Also waits for the other workers. Their results can lead to more trials, and a lost trial is repeated."""
        while True:
            known = len(self.journal.trials())
            self.search(may_begin)
            if self.journal.running():
                processes.pause(1)
            elif len(self.journal.trials()) == known:
                return

    def so_far(self) -> Tuning:
        """The trials that have ended, without the final measurements."""
        trials = self.journal.trials()
        defaults = next((each.capacity for each in trials if not each.settings), None)
        return Tuning(
            trials=trials,
            default_settings=defaults.engine_settings if defaults else {},
            simulated=self.journal.count_simulated(self.planner.simulated),
            engine_starts=sum(each.outcome != "skipped" for each in trials),
        )

    def _run_trial(self, trial: Trial, done: list[Trial]) -> None:
        settings, trial.gpus = trial.settings, self.runner.gpus(trial.settings)
        if reason := self.planner.why_cannot_start(settings):  # The defaults are claimed even if they are impossible.
            trial.outcome, trial.message = "skipped", reason
            return
        # The defaults are never pruned: they are the baseline for the gain.
        best = max((each.score for each in _eligible(done)), default=0)
        to_beat = best * self._score_divisor(settings) if settings and best else None
        goal = replace(self.goal, to_beat=to_beat, may_calibrate=self.planner.calibrates(done))
        try:
            capacity, trial.calibration = self.runner.capacity(settings, goal, final=False)
        except (CrashError, InputError) as crash:
            if isinstance(crash, InputError) and not settings:  # With the defaults, the workload must be wrong.
                raise
            trial.outcome, trial.message = "crashed", str(crash)[:2000]
            return
        trial.capacity = capacity
        if capacity.problems:
            trial.outcome, trial.message = "invalid", capacity.problems[0]
        else:
            trial.outcome = "pruned" if capacity.pruned else "measured"
            trial.score = (capacity.per_s or 0) / self._score_divisor(settings)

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
            tuning.defaults = self._measure_again({}, tuning)
        tuning.winner, tuning.winner_settings = self._measure_again(best.settings, tuning), best.settings
        self._choose(tuning, tuning.winner, defaults_trial)

    def _measure_again(self, settings: Mapping[str, Any], tuning: Tuning) -> Capacity:
        """As `size` would, or in twice the time of a trial."""
        slo_s, percentile, limit_s = self.goal.slo_s, self.goal.percentile, self.goal.limit_s
        has_model = any(each.usable_calibration for each in tuning.trials)
        goal = SearchGoal(slo_s, percentile, limit_s and 2 * limit_s, always_bracket=True, may_calibrate=has_model)
        tuning.engine_starts = (tuning.engine_starts or 0) + 1
        return self.runner.capacity(settings, goal, final=True)[0]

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
    """The trials that may win or prune others."""
    return [each for each in trials if each.outcome == "measured" and each.score]


def _half_width(capacity: Capacity) -> float:
    """Half the width of the confidence interval on a log scale. An open interval counts as very wide."""
    low, high = capacity.interval
    return math.log(high / low) / 2 if low and high else 3
