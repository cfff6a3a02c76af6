"""`estimate --from`, on runs of an engine that was simulated separately, step by step."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from pytest import approx

from labctl.core.engine_model import Calibration, Coverage, EngineModel, FitCheck, StepTime
from labctl.core.errors import InputError
from labctl.core.results import Load, Run
from labctl.metrics.columns import RecordColumns
from labctl.metrics.point_summary import summarise
from labctl.simulate import fit
from labctl.simulate.replay import MeasuredLoad
from labctl.simulate.requests import Request
from labctl.simulate.simulation import simulate
from labctl.store import record_files, run_folders
from labctl.studies.estimate import Estimate, stored_fit
from labctl.studies.estimate.estimate_summary import summarise_estimate
from labctl.studies.estimate.from_runs import estimate_from_runs
from tests.specs import parse_spec
from tests.standins.simulated import Batching, Case
from tests.standins.virtual_engine import Gpu, VirtualServer

DATA = Path(__file__).parents[2] / "data"
MEASURED = Case(Gpu(), {}, input_tokens=400, output_tokens=40, spread=0.3)
# The same engine twice: for the tests' own simulation, and as a calibration.
EXACT = Case(Batching(0.01, 1e-4, 1e-4, 12, 1000), {"ttft": 0.5}, input_tokens=200, output_tokens=30)
CALIBRATION = Calibration(
    model=EngineModel(
        step=StepTime(tokens_s=[(0, 0.01), (1000, 0.11)]),
        max_num_batched_tokens=1000,
        max_num_seqs=12,
        cache_tokens=20_000,
        schedules_ahead=False,
    ),
    covered=Coverage(shortest_input=50, longest_input=800, running=12, context_tokens=9000),
    check=FitCheck(
        requests=80, ttft_error=0.02, tpot_error=-0.01, step_error=0, request_error=0.01, corrected_ttft_error=0.02
    ),
)


def add_run(store, records=None, load=None, run_fields=(), **options):
    spec = parse_spec(
        {"model": "org/m", "gpu": "l4", "rate": 1, "input_tokens": 200, "output_tokens": 30, "tool": "builtin"}
        | options
    )
    run = Run(model="org/m", gpu=spec.site, engine="vllm", tool="builtin", seed=0, spec=spec.public())
    run = replace(run, status="complete", **dict(run_fields))
    with run_folders.RunFolder(store, run) as folder:
        if records:
            run.points.append(summarise(RecordColumns(records), load or Load(rate=8)))
            record_files.write_records(record_files.records_path(folder.path, 0), records)
        folder.save()
    return run


def calibrated(store, calibration=CALIBRATION, run_fields=(), **options):
    return add_run(store, run_fields={"calibration": calibration, **dict(run_fields)}, **options)


def measured(count=300, rate=8):
    start_s, inputs, outputs = MEASURED.requests(rate, count, np.random.default_rng(0))
    return VirtualServer(MEASURED, 0).records(start_s, inputs.astype(int).tolist(), outputs.astype(int).tolist())


def estimates(*runs, lab_prices=(), **options):
    return estimate_from_runs(Estimate.parse({"from": [run.path for run in runs], **options}), dict(lab_prices))


def option(run, **options):
    return estimates(run, **options)[0].options[0]


def refusal(run, **options):
    with pytest.raises(InputError) as caught:
        estimates(run, **options)
    return str(caught.value)


def true_timings(case, rate):
    return case.timings(case.requests(rate, 6000, np.random.default_rng(5)), 0)


def test_a_benchmark_predicts_another_workload(tmp_path):
    found = option(add_run(tmp_path, measured()), input_tokens=600, output_tokens=25, rate=7)
    truth = true_timings(Case(Gpu(), {}, input_tokens=600, output_tokens=25), 7)
    assert (found.basis, found.check.requests) == ("calibrated", 90)
    assert found.tpot_ms == approx(1000 * np.median(truth.tpot_s), rel=0.05)
    low, high = found.intervals["ttft_tail_ms"]
    assert low < 1000 * np.percentile(truth.ttft_s, 95) < high


def test_only_the_beginning_of_a_large_run_is_fitted(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_fit, "_MOST_REQUESTS", 150)
    check = stored_fit.calibration_of(add_run(tmp_path, measured(600))).check
    assert 30 < check.requests <= 45 and abs(check.tpot_error) < 0.03


def test_records_are_read_back_with_the_times_of_their_chunks(tmp_path):
    records = measured(5)
    records[1].gaps_s = b""
    record_files.write_records(tmp_path / "r.parquet", records)
    assert record_files.read_records(tmp_path / "r.parquet", 3) == records[:3]


def test_the_streams_of_a_benchmark_are_not_taken_for_the_engines_limit():
    # The time outside the steps is not fitted yet, and waiting for a slot would explain a part of it.
    model = replace(CALIBRATION.model, max_num_seqs=None, schedules_ahead=True)
    arrivals = ((None, [Request(100 + each * 37 % 200, 10 + each * 7 % 30)]) for each in range(150))
    records = simulate(replace(model, request_s=0.03), arrivals, concurrency=4).records()
    covered = replace(CALIBRATION.covered, running=4)
    loads = [MeasuredLoad(records, concurrency=4)]
    assert fit._with_limits(model, covered, loads, may_be_full=True).max_num_seqs is None


def test_a_run_without_the_times_of_its_chunks_predicts_shorter_prompts(tmp_path):
    found = option(add_run(tmp_path, [replace(each, gaps_s=b"") for each in measured(200)]), rate=10)
    truth = true_timings(Case(Gpu(), {}, input_tokens=200, output_tokens=30), 10)
    assert found.ttft_ms == approx(1000 * np.median(truth.ttft_s), rel=0.2)


def test_capacity_replicas_and_cost(tmp_path):
    run = calibrated(tmp_path, run_fields={"price_per_hour": 2})
    found, truth = option(run, slo="ttft=500ms", rate=60), EXACT.true_capacity(20_000)
    assert found.capacity_interval[0] < truth < found.capacity_interval[1] < 1.2 * found.capacity_interval[0]
    assert (found.replicas, found.cost_per_month) == (-(-60 // truth), found.replicas * 2 * 730)
    assert found.slo_attainment >= 0.95 and not found.extrapolations


def test_the_price_is_the_given_one_or_the_runs_or_the_labs(tmp_path):
    two_replicas = {"price_per_hour": 8, "engine_settings": {"replicas": 2}, "hardware": {"gpus": [{}] * 4}}
    priced, unpriced = calibrated(tmp_path, run_fields=two_replicas), calibrated(tmp_path)
    assert option(priced, price="L4=1", lab_prices={"l4": 3}).cost_per_month == 2 * 730
    assert option(priced, replicas=3, lab_prices={"l4": 3}).cost_per_month == 3 * 4 * 730
    assert option(unpriced, lab_prices={"l4": 3}).cost_per_month == 3 * 730
    assert option(unpriced).cost_per_month is None
    assert "--price names t4" in refusal(unpriced, price="t4=1")


def test_a_rate_just_above_what_is_sustained_has_no_latency(tmp_path):
    timings = true_timings(EXACT, 1000)
    most = len(timings) / timings.end_s.max()
    below, above, far = estimates(calibrated(tmp_path), rate=[0.9 * most, 1.01 * most, 50 * most])[0].options
    assert (below.overloaded, above.overloaded, far.overloaded) == (False, True, True)
    assert (above.ttft_ms, above.tpot_tail_ms, far.ttft_ms) == (None, None, None)
    assert [above.requests_per_s, far.requests_per_s] == approx([most, most], rel=0.03)
    assert below.tpot_ms == approx(1000 * np.median(true_timings(EXACT, 0.9 * most).tpot_s), rel=0.05)


def test_turns_lose_their_history_behind_a_router(tmp_path):
    run, chat = calibrated(tmp_path), {"turns": 3, "think_time": "1s", "follow_up_tokens": 20}
    one, many = (option(run, rate=2 * replicas, replicas=replicas, **chat) for replicas in (1, 20))
    assert many.ttft_ms > 1.5 * one.ttft_ms


def test_bursts_need_more_replicas_than_the_capacity_says(tmp_path):
    found = option(calibrated(tmp_path), slo="ttft=300ms", rate=12, arrivals="bursty", burstiness=5)
    assert found.capacity_per_s > 12 and found.replicas > 1 and found.slo_attainment >= 0.95


def test_the_workload_is_the_runs_own_unless_it_is_changed(tmp_path):
    run = calibrated(tmp_path, prefix_tokens=64, turns=2, think_time="1s", arrivals="constant")
    (own,), (changed,) = estimates(run), estimates(run, input_tokens=300, turns=1, rate=1)
    assert (own.input_tokens, own.workload) == (200, {"prefix_tokens": 64, "turns": 2, "think_time": 1})
    assert (changed.input_tokens, changed.output_tokens) == (300, 30)
    assert changed.workload == {"prefix_tokens": 64, "arrivals": "constant"}


def test_a_file_of_prompts_is_needed_only_if_the_records_do_not_give_its_lengths(tmp_path):
    prompts = {"prompts": str(tmp_path / "gone.jsonl"), "input_tokens": None}
    (found,) = estimates(add_run(tmp_path, records := measured(), **prompts))
    assert found.input_tokens == round(np.mean([each.input_tokens for each in records]))
    assert "gone.jsonl, which is not there" in refusal(run := calibrated(tmp_path, **prompts))
    assert estimates(run, input_tokens=99)[0].input_tokens == 99


def test_scheduler_settings_change_the_model(tmp_path):
    run = calibrated(tmp_path)
    usual, narrow = (option(run, concurrency=8, set=each) for each in ([], "max-num-seqs=2"))
    assert narrow.ttft_ms > 10 * usual.ttft_ms and narrow.tpot_ms < usual.tpot_ms
    cached, uncached = (option(run, prefix_tokens=160, set=each) for each in ([], "enable_prefix_caching=false"))
    assert uncached.ttft_ms - cached.ttft_ms == approx(16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"set": "quantization=fp8"}, "--set quantization may change the engine's speed"),
        ({"set": ["max_num_seqs=64", "max_num_batched_tokens=32"]}, "must be at least max_num_seqs"),
        ({"gpu": "t4"}, "--gpu t4 does not apply with --from"),
        ({"model": "org/other"}, "holds only for what it measured: org/m on l4"),
        ({"input_tokens": 5000}, "the context holds 4,096"),
    ],
)
def test_what_a_calibration_cannot_predict_is_refused(tmp_path, options, message):
    limit = {"max_model_len": 4096}
    assert message in refusal(calibrated(tmp_path, run_fields={"engine_settings": limit}, set=limit), **options)


def test_a_request_that_exceeds_the_kv_cache_does_not_fit(tmp_path):
    found = option(calibrated(tmp_path), input_tokens=30_000)
    assert (found.fits, found.ttft_ms) == (False, None) and "KV cache holds about 20,000" in found.reason


def test_a_limit_that_was_never_reached_widens_the_interval_and_far_beyond_there_is_no_figure(tmp_path):
    unlimited = replace(CALIBRATION, model=replace(CALIBRATION.model, max_num_seqs=None, cache_tokens=None))
    (result,) = estimates(calibrated(tmp_path, unlimited), concurrency="8,30,900", output_tokens=200)
    near, beyond, far = result.options
    assert near.intervals["ttft_ms"][1] < 1.1 * near.ttft_ms and not near.extrapolations
    assert beyond.intervals["ttft_ms"][1] > 3 * beyond.ttft_ms and "at most 12" in beyond.extrapolations[0]
    assert far.ttft_ms is None and "labctl calibrate" in far.reason
    assert "extrapolates beyond the measured load at concurrency 30" in " ".join(summarise_estimate(result).lines)


def test_runs_that_give_no_model_are_refused(tmp_path):
    slowing = measured()
    for each in slowing[200:]:
        each.end_s = each.last_s = each.last_s + 1
    without_records = add_run(tmp_path, measured(40))
    shutil.rmtree(Path(without_records.path, "records"))
    for run, message in [
        (calibrated(tmp_path, replace(CALIBRATION, problem="it drifted")), "does not describe the server: it drifted"),
        (add_run(tmp_path), "no valid point"),
        (without_records, "no per-request records"),
        (add_run(tmp_path, measured(20)), "it has 20 usable requests"),
        (add_run(tmp_path, measured(40), prefix_tokens=150), "do not say how many tokens were cached"),
        (add_run(tmp_path, slowing), "off on load that it was not fitted to; run `labctl calibrate`"),
    ]:
        assert message in refusal(run)


def test_the_command_compares_runs_and_a_report_shows_it(labctl):
    store = labctl.folder / "results"
    slow = calibrated(store, run_fields={"price_per_hour": 1})
    model = replace(CALIBRATION.model, step=StepTime(tokens_s=[(0, 0.003), (1000, 0.03)]))
    fast = calibrated(store, replace(CALIBRATION, model=model), {"price_per_hour": 2}, gpu="h100-sxm")
    text = labctl(f"estimate --from {slow.id[-6:]} --from {fast.path} --rate 50 --slo ttft=500ms").stdout
    assert max(map(len, text.splitlines())) <= 100
    words = " ".join(text.split())
    assert "For 50 requests/s: 1 × h100-sxm, at 1460 a month" in words
    assert "An estimate, not a measurement" in words and f"l4 is calibrated by run {slow.id}. On 80 requests" in words
    assert text.strip() in labctl("report").stdout
    (stored,) = json.loads(labctl("report --json").stdout)["estimates"]
    assert [(each["basis"], each["run"]) for each in stored["options"]] == [("calibrated", e.id) for e in (slow, fast)]
    assert "matches 2 runs" in labctl.refusal("estimate --from results")
    assert "has no run nothing" in labctl.refusal("estimate --from nothing")


def test_an_imported_run_and_a_store_of_format_1(labctl):
    labctl(f"import {DATA / 'imports' / 'genai-perf-analyze'}")
    (found,) = json.loads(labctl("estimate --from results --concurrency 3 --json").stdout)["options"]
    assert (found["basis"], found["tpot_ms"]) == ("calibrated", approx(10, rel=0.02))
    assert "it has 16 usable requests" in labctl.refusal(f"estimate --from {DATA / 'stores' / '1'}")
