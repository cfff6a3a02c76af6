"""Invalid measurements decide nothing in a search, and impossible settings are never started."""

import pytest

from labctl.core.results import Capacity, Run
from labctl.spec.search_space import Dimension
from labctl.studies.tune.journal import Journal
from labctl.studies.tune.planner import Planner
from labctl.studies.tune.tune_summary import summarise_tuning
from labctl.studies.tune.tuner import Budget, Tuner
from tests.standins.virtual_bench import trial_goal

LAG = "the client fell behind"


class Bench:
    """An engine carries as many requests a second as it has slots. `invalid` lists pairs of slots and `final`."""

    now_s = 0

    def __init__(self, invalid):
        self.invalid, self.started = invalid, []

    def gpus(self, settings):
        return 1

    def capacity(self, settings, goal, final):
        self.started.append(slots := settings.get("slots", 8))
        return Capacity(
            per_s=slots,
            interval=(0.99 * slots, 1.01 * slots),
            binding="ttft",
            ended="",
            pruned=bool(goal.to_beat and slots < goal.to_beat),
            seconds=1,
            problems=[LAG] if (slots, final) in self.invalid else [],
        ), None


def tuned(folder, choices, invalid=(), impossible=(), trials=20):
    def obstacle(settings):
        return "it cannot start" if settings.get("slots", 8) in impossible else None

    journal = Journal(folder, space := {"slots": Dimension(choices=choices)}, seed=1)
    planner = Planner(space, None, obstacle)
    tuner = Tuner(bench := Bench(invalid), journal, planner, trial_goal({"ttft": 1}), True, lambda _: None)
    tuner.search(Budget(trials=trials).allows)
    tuner.remeasure(found := tuner.so_far())
    spec = {"space": {"slots": {}}, "slo": {"ttft": "1s"}, "percentile": 95, "objective": "cost"}
    run = Run(study="tune", model="m", gpu="l4", engine="vllm", tool="builtin", seed=1, spec=spec, tuning=found)
    run.status = "complete"
    return run, bench.started


def outcomes(run):
    return {trial.settings.get("slots"): trial.outcome for trial in run.tuning.trials}


def test_an_invalid_trial_does_not_win(tmp_path):
    run, _ = tuned(tmp_path, [16, 64], invalid=[(64, False)])
    assert outcomes(run) == {None: "measured", 16: "measured", 64: "invalid"}
    assert (run.tuning.best_settings, run.tuning.gain, run.succeeded) == ({"slots": 16}, 1, True)
    assert f"An invalid trial: {LAG}" in summarise_tuning(run).lines


def test_an_invalid_trial_prunes_no_other(tmp_path):
    run, _ = tuned(tmp_path, [4], invalid=[(8, False), (8, True)])
    assert outcomes(run) == {None: "invalid", 4: "measured"}
    assert (run.tuning.best_settings, run.tuning.gain, run.tuning.improved) == ({"slots": 4}, None, False)
    assert "The gain is unknown" in summarise_tuning(run).lines[0]


def test_a_winner_whose_second_measurement_is_invalid_is_not_chosen(tmp_path):
    run, _ = tuned(tmp_path, [16], invalid=[(16, True)])
    assert (run.tuning.best_settings, run.tuning.gain, run.tuning.improved) == ({}, None, False)
    assert summarise_tuning(run).lines[0].startswith("Keep the defaults")


def test_defaults_whose_trial_was_invalid_are_measured_again_and_can_win(tmp_path):
    run, _ = tuned(tmp_path, [4], invalid=[(8, False)])
    assert (run.tuning.best_settings, run.tuning.gain, run.succeeded) == ({}, -0.5, True)


@pytest.mark.parametrize("invalid", [[(8, False), (16, False)], [(8, False), (8, True), (16, True)]])
def test_with_no_valid_measurement_the_run_fails_and_says_why(tmp_path, invalid):
    run, _ = tuned(tmp_path, [16], invalid)
    assert (run.tuning.best_settings, run.succeeded) == ({}, False)
    assert LAG in run.problems[0]


def test_impossible_settings_are_not_started_and_use_up_no_trial(tmp_path):
    run, started = tuned(tmp_path, [16, 32, 64, 128], impossible=[8, 32, 64], trials=2)
    assert set(started) == {16, 128}
    assert (outcomes(run)[None], run.tuning.best_settings) == ("skipped", {"slots": 128})
