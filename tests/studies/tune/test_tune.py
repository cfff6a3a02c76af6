import json
import signal
from pathlib import Path

import pytest

from labctl.core.errors import CrashError, PreemptedError
from labctl.spec.search_space import Dimension
from labctl.studies.tune.journal import FILE, Journal
from labctl.studies.tune.planner import Planner
from labctl.studies.tune.tuner import Budget, Tuner
from tests.labs import EXISTING, lab_of
from tests.small_models import LOCAL
from tests.specs import parse_spec
from tests.standins.simulated import Case, Slots
from tests.standins.virtual_bench import VirtualBench, trial_goal, tuned

SPACE = {"slots": Dimension(choices=[2, 4, 16, 64])}


def engine(settings):
    if settings.get("slots") == 64:
        raise CrashError("out of memory")
    return Case(Slots(settings.get("slots", 8), 0.05, 0.008), {"ttft": 0.3})


def tuner_of(folder, case_of=engine, space=SPACE):
    """Its trials do not calibrate, so Optuna chooses the settings."""
    goal = trial_goal({"ttft": 0.3})
    return Tuner(VirtualBench(case_of), Journal(folder, space, 1), Planner(space, None), goal, True, lambda _: None)


def test_each_setting_is_tried_once_and_the_gain_is_measured_again(tmp_path):
    found = tuned(tuner := tuner_of(tmp_path), trials=50)
    outcomes = {trial.settings.get("slots"): trial.outcome for trial in found.trials}
    assert outcomes == {None: "measured", 2: "pruned", 4: "pruned", 16: "measured", 64: "crashed"}
    assert (tuner.runner.started[0], tuner.runner.started[5:]) == ({}, [{}, {"slots": 16}])
    assert found.best_settings == {"slots": 16}
    assert found.gain_interval[0] < 1.14 < found.gain_interval[1]


def test_no_gain_is_claimed_where_settings_do_nothing(tmp_path):
    found = tuned(tuner_of(tmp_path, lambda _: engine({})), trials=5)
    assert not found.improved


def test_twice_the_gpus_must_carry_more_than_twice_the_load(tmp_path):
    space = {"tensor_parallel_size": Dimension(choices=[2])}
    assert (
        tuned(tuner_of(tmp_path, lambda settings: engine({"slots": 12} if settings else {}), space)).best_settings == {}
    )


def test_a_lost_trial_is_no_crash_and_is_tried_again(tmp_path):
    def preempted(settings):
        if settings:
            raise PreemptedError("its node was lost")
        return engine(settings)

    with pytest.raises(PreemptedError):
        tuned(first := tuner_of(tmp_path, preempted))
    with (tmp_path / FILE).open("a") as journal:
        journal.write('{"half a li')
    (second := tuner_of(tmp_path)).search(Budget(trials=2).allows)
    assert second.runner.started == first.runner.started[1:]


def test_workers_never_hold_the_same_settings(tmp_path):
    space = {"slots": Dimension(choices=[1])}
    one, two, three = (Journal(tmp_path, space, 0).claim(Budget().allows, Planner(space, None).propose) for _ in "123")
    with one as first, two as second, three as third:
        assert (first.trial.settings, second.trial.settings, third) == ({}, {"slots": 1}, None)


def test_a_result_that_comes_just_after_a_worker_found_nothing_to_start_is_not_missed(tmp_path, monkeypatch):
    tuner, known = tuner_of(tmp_path), []
    with tuner_of(tmp_path).journal.claim(Budget().allows, tuner.planner.propose) as other:

        def count_simulated(_):  # The first thing that a worker does after it has asked for a trial.
            return len(known) == 1 and other.record()

        monkeypatch.setattr(tuner.journal, "count_simulated", count_simulated)
        tuner.search_to_the_end(lambda done, running: known.append(len(done)))
    assert known == [0, 1]


@pytest.mark.parametrize("limit", ["gpu_seconds", pytest.param("seconds", marks=pytest.mark.slow)])
def test_a_budget_covers_the_final_measurements(tmp_path, limit):
    found = tuned(tuner := tuner_of(tmp_path, space={"slots": Dimension(low=1, high=40)}), **{limit: 900})
    assert len(found.trials) > 3
    assert tuner.runner.now_s <= 900


def test_an_engine_is_tuned_across_a_kill(labctl, local_model):
    trial_time = "8s" if local_model.stat().st_size else "2s"  # The real engine is slower than the stand-in.
    (labctl.folder / "space.yaml").write_text("Max-Num-Seqs: [1, 2]\n")
    line = f"tune --model {local_model} {LOCAL} --slo ttft=2s --input-tokens 40 --output-tokens 4"
    process = labctl.start(line := f"{line} --trial-time {trial_time} --space space.yaml --json")
    next(each for each in process.stderr if each.startswith("Trial 1, the defaults"))
    process.send_signal(signal.SIGKILL)
    process.wait()
    labctl.draws_plots = True
    result = labctl(line)
    assert "Resuming after 1 trial" in result.stderr
    (run,) = json.loads(result.stdout)["runs"]
    assert (run["status"], len(run["tuning"]["trials"])) == ("complete", 3)
    assert json.loads(Path(run["path"], "best.json").read_text()) == run["spec"]["set"] | run["tuning"]["best_settings"]
    assert Path(run["path"], "plots", "tuning.png").read_bytes().startswith(b"\x89PNG")
    assert not list((labctl.folder / "results" / ".tuning").iterdir())
    assert "3 trials" in labctl("report --output report.md").stdout


@pytest.mark.parametrize(
    ("options", "workers"),
    [
        ({"set": {"tensor_parallel_size": 1}}, 1),
        ({}, 2),
        ({"space": {"max_num_seqs": [8, 16], "kv_cache_dtype": ["auto", "fp8", "fp8_e5m2"]}}, 3),
        ({"time_limit": "10m"}, 2),
        ({"time_limit": "5m"}, 4),
        ({"trial_time": "20s"}, 4),
        ({"trial_time": "20s", "trials": 3}, 3),
        ({"parallel": 3}, 3),
    ],
)
def test_by_default_there_are_as_many_workers_as_starts_that_can_run_at_once(options, workers):
    lab = lab_of(EXISTING, gpus={"l4": {"node_selector": {"pool": "l4"}, "max_count": 8, "per_node": 4}})
    spec = parse_spec({"study": "tune", "model": "m", "gpu": "l4", "slo": "ttft=1s"} | options)
    assert spec.for_lab(lab).parallel == workers
