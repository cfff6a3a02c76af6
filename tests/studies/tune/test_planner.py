"""Which settings the simulator proposes. benchmarks/tuning.py measures how good they are."""

import dataclasses

import pytest
from msgspec.structs import replace

from labctl.cluster.engine_checks import StartChecks
from labctl.core.engine_model import Calibration, Coverage, EngineModel, StepTime
from labctl.core.results import Capacity, Run, Trial, Tuning
from labctl.simulate.capacity import Traffic
from labctl.simulate.requests import RequestSource
from labctl.spec.search_space import Dimension, doubling
from labctl.studies.tune import predictor
from labctl.studies.tune.grid_search import grid_values
from labctl.studies.tune.planner import Planner
from labctl.studies.tune.predictor import TuningTarget
from labctl.studies.tune.tune_summary import summarise_tuning
from labctl.studies.tune.tuner import Budget
from labctl.workload.conversations import Workload
from tests.labs import EXISTING, lab_of
from tests.specs import parse_spec
from tests.standins.simulated import Case
from tests.standins.virtual_bench import simulating_tuner, tuned
from tests.standins.virtual_engine import Gpu

SEQS, TOKENS, MEMORY = "max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization"
DEFAULTS = {SEQS: 8, TOKENS: 2048, MEMORY: 0.9, "tensor_parallel_size": 1}
MODEL = EngineModel(step=StepTime(tokens_s=[(0, 0.01), (100, 0.011)]), max_num_batched_tokens=2048)


@pytest.fixture(autouse=True)
def short_simulations(monkeypatch):
    monkeypatch.setattr(predictor, "_REQUESTS", 800)


def planner_of(estimate=lambda _: None, **choices):
    traffic = Traffic(RequestSource(Workload(0, 100, 20)))
    target = TuningTarget(DEFAULTS, (SEQS, TOKENS, MEMORY), traffic, {"ttft": 0.3}, 95, estimate)
    return Planner({name: Dimension(choices=each) for name, each in choices.items()}, target)


def measured(per_s, number=0, cache_tokens=None, problem=None, **settings):
    covered = Coverage(shortest_input=1, longest_input=100, running=8, context_tokens=400)
    calibration = Calibration(model=replace(MODEL, cache_tokens=cache_tokens), covered=covered, problem=problem)
    capacity = Capacity(per_s=per_s, interval=(None, None), binding="ttft", ended="", seconds=1, basis="verified")
    return Trial(number=number, settings=settings, capacity=capacity, score=per_s, calibration=calibration)


def crashed(number, **settings):
    return Trial(number=number, settings=settings, outcome="crashed")


def proposal(planner, *done, running=(), samples=()):
    trial = planner.propose(list(done), [Trial(settings=each) for each in running], samples)
    return trial and trial.settings


def test_only_the_setting_that_limits_is_changed_and_the_prediction_is_no_score():
    planner = planner_of(**{SEQS: [4, 8, 16, 32], TOKENS: [1024, 2048, 4096], MEMORY: [0.8, 0.9, 0.95]})
    trial = planner.propose([first := measured(30)], [], ())
    assert (trial.settings, trial.score, trial.predicted_per_s > 90) == ({SEQS: 32}, 0, True)
    assert proposal(planner, first, measured(100, 1, **trial.settings)) is None


def test_of_settings_that_tie_those_nearest_to_the_defaults_are_proposed():
    assert proposal(planner_of(**{SEQS: [16, 64, 256]}), measured(30, cache_tokens=1600)) == {SEQS: 16}


@pytest.mark.parametrize("estimate", [lambda _: None, lambda settings: 4000 * (settings.get(MEMORY, 0.9) - 0.7)])
def test_an_engine_that_is_bound_by_its_cache_gets_more_memory(estimate):
    planner = planner_of(estimate, **{MEMORY: [0.7, 0.9, 0.95]})
    assert proposal(planner, measured(15, cache_tokens=600)) == {MEMORY: 0.95}


def test_a_second_start_shows_that_more_memory_gives_no_more_cache():
    done = measured(15, cache_tokens=600), measured(15, 1, cache_tokens=600, **{MEMORY: 0.92})
    assert proposal(planner_of(**{MEMORY: [0.92, 0.99]}), *done) is None


def test_a_bump_in_the_fitted_step_time_does_not_hide_the_gain_of_a_smaller_batch():
    bumpy = StepTime(tokens_s=[(0, 0.016), (128, 0.019), (512, 0.085), (2048, 0.18)])
    (first := measured(1)).calibration.model = replace(MODEL, step=bumpy)
    target = TuningTarget(DEFAULTS, [TOKENS], Traffic(RequestSource(Workload(0, 4000, 60))), {"tpot": 0.06}, 95)
    assert proposal(Planner({TOKENS: Dimension(choices=[512])}, target), first) == {TOKENS: 512}


def test_after_a_crash_nothing_is_proposed_that_needs_as_much_memory():
    planner = planner_of(**{SEQS: [16, 32, 64], TOKENS: [1024, 2048]})
    assert proposal(planner, measured(30), crashed(1, **{SEQS: 32})) == {SEQS: 16}


def test_other_settings_get_one_start_each_with_the_best_scheduler_settings():
    planner = planner_of(**{SEQS: [8, 32], "tensor_parallel_size": [1, 2]})
    done = [measured(30), measured(100, 1, **{SEQS: 32})]
    assert (settings := proposal(planner, *done)) == {SEQS: 32, "tensor_parallel_size": 2}
    assert proposal(planner, *done, measured(90, 2, **settings)) is None


def test_a_second_worker_starts_only_what_needs_no_calibration():
    planner = planner_of(**{SEQS: [8, 32], "tensor_parallel_size": [1, 2]})
    assert (settings := proposal(planner, running=[{}])) == {"tensor_parallel_size": 2}
    assert proposal(planner, running=[{}, settings], samples=[{SEQS: 32}]) is None


def test_optuna_chooses_among_many_settings_that_are_not_simulated():
    planner = planner_of(**{SEQS: [4, 8], "threads": list(range(20))})
    assert proposal(planner, measured(30), samples=[{SEQS: 4, "threads": 17}]) == {"threads": 17}


def test_without_a_model_optuna_chooses_everything_and_the_summary_says_why():
    planner = planner_of(**{SEQS: [4, 32]})
    done = [measured(30, problem="it stalled"), measured(9, 1, problem="it stalled", **{SEQS: 4})]
    assert proposal(planner, done[0], samples=[{SEQS: 4}]) == {SEQS: 4}
    assert (planner.calibrates(done[:1]), planner.calibrates(done)) == (True, False)
    lines = summary_of(Tuning(trials=done, engine_starts=2)).lines
    assert "Optuna chose the settings, as the simulator does not describe this engine: it stalled." in lines


def summary_of(tuning):
    spec = {"space": {SEQS: {"choices": [4]}}, "slo": {"ttft": "1s"}, "percentile": 95}
    run = Run(study="tune", model="m", gpu="l4", engine="vllm", tool="builtin", seed=1, spec=spec, tuning=tuning)
    run.status = "complete"
    return summarise_tuning(run)


def test_the_summary_tells_what_was_predicted():
    alone = summary_of(Tuning(trials=[measured(30)], simulated=40, engine_starts=1))
    assert alone.lines[0] == "Keep the defaults: no setting is predicted to gain more than 3%."
    assert "The engine was started 1 time(s), and 40 settings were simulated." in alone.lines
    second = replace(measured(20, 1, **{SEQS: 4}), predicted_per_s=50)
    table = summary_of(Tuning(trials=[measured(30), second], simulated=40, engine_starts=2)).table
    assert (table.header[1:3], table.rows[1][1:4]) == (["req/s", "predicted"], ["20.0", "50.0", "verified"])


@pytest.mark.parametrize(
    ("dimension", "values"),
    [
        (doubling(16, 70), [16, 20, 24, 28, 32, 40, 48, 50, 56, 64, 70]),
        (Dimension(low=0.8, high=0.95, step=0.05), [0.8, 0.85, 0.9, 0.95]),
        (Dimension(low=100, high=300, step=5), [100, 110, 130, 160, 190, 225, 255, 300]),
        (Dimension(choices=[9, 3]), [3, 9]),
    ],
)
def test_the_grid_lies_in_the_space(dimension, values):
    assert grid_values(dimension, default=50) == values


def test_time_is_counted_for_the_busiest_worker():
    trials = [Trial(settings={}, seconds=10, worker=worker) for worker in (0, 0, 0, 1)]
    assert [Budget(seconds=each).allows(trials, 0) for each in (79, 80)] == [False, True]


@pytest.mark.slow
def test_an_engine_with_too_few_slots_is_tuned_in_four_starts(tmp_path):
    def case_of(settings):
        return Case(dataclasses.replace(Gpu(), **{SEQS: 8} | settings), {"ttft": 1}, 300, 100, 0.3)

    tuner = simulating_tuner(tmp_path, case_of, {SEQS: Dimension(choices=[4, 16, 64])}, defaults=DEFAULTS)
    found = tuned(tuner)
    assert (tuner.runner.started, found.engine_starts) == ([{}, {SEQS: 64}] * 2, 4)
    true_gain = case_of(found.best_settings).true_capacity(10_000) / case_of({}).true_capacity(10_000) - 1
    assert found.gain == pytest.approx(true_gain, rel=0.1)


def test_the_cache_is_estimated_to_grow_by_the_memory_that_is_added():
    config = {"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
    lab = lab_of(EXISTING, gpus={"l4": {"node_selector": {"pool": "l4"}}})
    checks = StartChecks(parse_spec({"study": "tune", "model": "m", "gpu": "l4", "slo": "ttft=1s"}), lab, 1000, config)
    added_tokens = checks.cache_tokens({MEMORY: 0.95}, "l4") - checks.cache_tokens({}, "l4")
    assert added_tokens == pytest.approx(0.05 * 22 * 2**30 / (32 * 8 * 128 * 2 * 2), rel=0.03)
    assert checks.cache_tokens({"cpu_offload_gb": 4}, "l4") is None
