"""Older layouts, sweeps, appended files and saturation. AIPerf 0.7 wrote its files; the rest are modelled."""

import copy
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import pytest
from pytest import approx

from labctl.analysis.imports import importer
from labctl.core.results import Load
from labctl.store import run_folders

DATA = Path(__file__).parents[1] / "data"
OLDER = DATA / "older-imports"


@pytest.fixture
def run_import(tmp_path):
    def run(path=tmp_path, **labels):
        return importer.import_all([path], tmp_path / "store", importer.ImportOptions(**labels), lambda _: None)

    return run


def only_point(outcome):
    assert outcome.failures == []
    (run,) = outcome.runs
    (point,) = run.points
    return point


def append(file, *results):
    with file.open("a") as opened:
        opened.writelines(("\n" if opened.tell() else "") + json.dumps(each) for each in results)


def vllm(rate=8.0, **fields):
    """Sending takes 25 s at the default rate, and one answer 14.4 s."""
    return {
        "date": "20250601-120008", "backend": "vllm", "model_id": "org/model", "num_prompts": 200,
        "request_rate": rate, "max_concurrency": None, "duration": 39.4, "completed": 200,
        "total_input_tokens": 200_000, "total_output_tokens": 204_800, "mean_ttft_ms": 55.0, "median_ttft_ms": 53.0,
        "p99_ttft_ms": 100.0, "mean_tpot_ms": 14.0, "median_tpot_ms": 14.0, "p99_tpot_ms": 16.0,
    } | fields  # fmt: skip


def sglang(rate=2.0, **fields):
    """The fields of 0.4.1, the oldest."""
    return {
        "backend": "sglang", "dataset_name": "random", "request_rate": rate, "max_concurrency": None,
        "total_input_tokens": 400, "total_output_tokens": 12, "mean_e2e_latency_ms": 140.0,
        "median_e2e_latency_ms": 140.0, "median_ttft_ms": 100.0, "median_itl_ms": 20.0, "duration": 2.0, "completed": 4,
    } | fields  # fmt: skip


def test_appending_to_a_file_adds_only_the_new_points_to_its_run(run_import, tmp_path):
    append(tmp_path / "results.json", vllm(5), vllm(10))
    (first,) = run_import().runs
    append(tmp_path / "results.json", vllm("inf"))
    assert run_import().known == 2
    (run,), _ = run_folders.list_runs(tmp_path / "store")
    assert (run.id, [point.load for point in run.points]) == (first.id, [Load(5), Load(10), Load(concurrency=200)])
    assert run_import().runs == []


def test_a_new_point_joins_a_run_that_an_earlier_release_imported(run_import, tmp_path):
    append(tmp_path / "results.json", vllm(5))
    (first,) = run_import().runs
    first.spec |= {"max_duration": 120.0, "objective": "cost", "temperature": 0.0}
    with run_folders.RunFolder(tmp_path / "store", first):
        append(tmp_path / "results.json", vllm(10))
    (run,) = run_import().runs
    assert (run.id, [point.load for point in run.points]) == (first.id, [Load(5), Load(10)])


def test_a_bad_line_is_named_and_the_others_are_imported(run_import, tmp_path):
    file = tmp_path / "results.json"
    file.write_text("\n".join([json.dumps(vllm(1)), json.dumps(vllm(2))[:90], json.dumps(vllm(4))]))
    outcome = run_import()
    assert [point.load.rate for point in outcome.runs[0].points] == [1, 4]
    assert outcome.failures[0].startswith(f"cannot import result 2 of {file}: it is truncated")


def test_repeated_sweeps_other_lengths_and_other_days_are_separate_runs(run_import, tmp_path):
    results = [vllm(rate, date=f"20250601-1{hour}0{rate}00") for rate in (1, 2) for hour in (2, 3)]
    results += [vllm(3, total_input_tokens=800_000), vllm(4, date="20250603-120000")]
    results += [vllm(5, date="20250601-131000", total_input_tokens=212_000)]
    for number, result in enumerate(results):
        append(tmp_path / f"{number}.json", result)
    assert sorted([point.load.rate for point in run.points] for run in run_import().runs) == [
        [1, 2],
        [1, 2, 5],
        [3],
        [4],
    ]


def test_concurrent_imports_store_a_run_once(run_import, tmp_path, monkeypatch):
    append(tmp_path / "results.json", vllm(5), vllm(10))
    all_have_read, locked = threading.Barrier(3), importer._locked
    monkeypatch.setattr(importer, "_locked", lambda *given: (all_have_read.wait(30), locked(*given))[1])
    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(lambda _: run_import().known, range(3))) == [0, 2, 2]
    assert [len(run.points) for run in run_folders.list_runs(tmp_path / "store")[0]] == [2]


@pytest.mark.parametrize(
    ("fields", "saturated"),
    [
        pytest.param({}, False, id="long answers"),
        pytest.param({"duration": 60}, False, id="one answer far longer than the mean"),
        pytest.param({"p99_ttft_ms": 4000}, False, id="a few long prompts"),
        pytest.param({"duration": 46, "median_ttft_ms": 3300, "p99_ttft_ms": 6500}, True, id="a quarter too much load"),
        pytest.param({"duration": 100, "median_ttft_ms": 30_000, "p99_ttft_ms": 60_000}, True, id="far too much"),
        pytest.param({"duration": 200}, True, id="the rate was never delivered"),
    ],
)
def test_a_summary_is_saturated_only_if_it_fell_behind(run_import, tmp_path, fields, saturated):
    append(tmp_path / "result.json", result := vllm(**fields))
    point = only_point(run_import())
    assert (point.saturated, point.requests_per_s) == (saturated, approx(200 / result["duration"]))
    assert "including ramp-up and drain" in point.warnings[0]


def test_a_summary_with_no_success_has_no_figures(run_import, tmp_path):
    append(tmp_path / "result.json", vllm(completed=0, median_ttft_ms=0))
    point = only_point(run_import())
    assert (point.valid, point.failed, point.ttft_ms.p50, point.requests_per_s) == (False, 200, None, None)


def test_vllms_local_end_time_becomes_a_utc_start(run_import, tmp_path):
    append(file := tmp_path / "result.json", vllm(date="20250601-153100", duration=60))
    written_s = datetime.fromisoformat("2025-06-01T10:01:01Z").timestamp()
    os.utime(file, (written_s, written_s))
    outcome = run_import()
    assert (outcome.runs[0].started, outcome.notes) == ("2025-06-01T10:00:00.000+00:00", set())


def test_a_copied_vllm_file_is_taken_to_be_in_this_machines_zone(run_import, tmp_path):
    append(tmp_path / "result.json", vllm(date="20250601-153100", duration=60))
    outcome = run_import()
    assert datetime.fromisoformat(outcome.runs[0].started) == datetime(2025, 6, 1, 15, 30).astimezone()
    assert "time zone" in outcome.notes.pop()


@pytest.mark.parametrize(("limit", "valid"), [(2, False), (64, True)])
def test_a_concurrency_limit_under_a_rate_matters_only_if_it_was_reached(run_import, tmp_path, limit, valid):
    result = json.loads((DATA / "imports" / "vllm-detailed.json").read_text())
    append(tmp_path / "result.json", result | {"request_rate": 12, "max_concurrency": limit})
    assert only_point(run_import()).valid == valid


def test_sglang_details_give_latencies_and_failures_but_no_secret(run_import, tmp_path):
    key = "sk-Abcdefgh0123456789"
    details = {
        "ttfts": [0.1] * 4 + [0],
        "itls": [[0.02, 0.02]] * 4 + [[]],
        "input_lens": [100] * 5,
        "output_lens": [3] * 4 + [0],
        "errors": [""] * 4 + [f"\x1b[31mbad key {key}"],
        "server_info": {"model_path": "org/model", "tp_size": 2, "dp_size": 2, "api_key": key},
    }
    append(tmp_path / "out.jsonl", sglang(**details), sglang(float("inf"), **details))
    (run,) = run_import().runs
    assert (run.tool, run.model, run.gpu_count) == ("sglang-bench", "org/model", 4)
    assert [point.load for point in run.points] == [Load(2), Load(concurrency=5)]
    point = run.points[0]
    assert (point.ok, point.failed, point.ttft_ms.p95, point.tpot_ms.p95) == approx((4, 1, 100, 20))
    assert point.failures["error"].message == "bad key <hidden>"
    assert key not in Path(run.path, run_folders.MANIFEST).read_text()


@pytest.mark.parametrize(("name", "failed", "warnings"), [("sglang_0601_6_100_3.jsonl", 2, 1), ("out.jsonl", 0, 2)])
def test_an_sglang_summary_says_when_its_failures_are_unknown(run_import, tmp_path, name, failed, warnings):
    append(tmp_path / name, sglang())
    outcome = run_import(model="org/given")
    point = only_point(outcome)
    assert (outcome.runs[0].model, point.failed, len(point.warnings)) == ("org/given", failed, warnings)
    assert (point.ttft_ms.p50, point.e2e_ms.p50, point.tpot_ms.p50, point.saturated) == (100, 140, None, False)


def test_guidellm_0_1(run_import, tmp_path):
    request = {"first_token_time": 0.1, "decode_times": {"data": [0.02] * 9}, "prompt_token_count": 20}
    results = [request | {"output_token_count": 10, "start_time": 1e9 + n, "end_time": 1e9 + n + 0.3} for n in range(4)]
    benchmark = {"mode": "asynchronous", "rate": 1.0, "results": results, "errors": [{"message": "refused"}]}
    append(tmp_path / "report.json", {"benchmarks": [{"benchmarks": [benchmark], "args": {"model": "org/model"}}]})
    point = only_point(run_import())
    assert (point.load, point.ok, point.failed) == (Load(1), 4, 1)
    assert (point.ttft_ms.p50, point.tpot_ms.p50, point.itl_ms.p50) == approx((100, 20, 20), rel=1e-3)


def test_a_guidellm_0_2_sweep_is_one_run(run_import, tmp_path):
    (constant,) = json.loads((OLDER / "guidellm-0.2.json").read_text())["benchmarks"]
    synchronous, throughput = copy.deepcopy(constant), copy.deepcopy(constant)
    synchronous["args"]["strategy"] = {"type_": "synchronous"}
    synchronous["requests"]["successful"][0]["prompt_tokens"] = 200
    throughput["args"]["strategy"] = {"type_": "throughput", "max_concurrency": None}
    for request in throughput["requests"]["successful"]:
        request["start_time"] = constant["start_time"]
    append(tmp_path / "sweep.json", {"benchmarks": [synchronous, throughput, constant]})
    (run,) = run_import().runs
    assert [point.load for point in run.points] == [Load(concurrency=1), Load(concurrency=4), Load(2)]
    point = run.points[2]
    assert (point.ok, point.ttft_ms.p50, point.tpot_ms.p50) == approx((4, 100, 20), rel=1e-3)
    assert run.spec["arrivals"] == "constant"


def test_guidellms_own_figures_are_used_if_it_kept_only_a_sample(run_import, tmp_path):
    report = json.loads((DATA / "imports" / "benchmarks.json").read_text())
    del report["benchmarks"][0]["requests"]["successful"][2:]
    values = {"time_to_first_token_ms": 100, "inter_token_latency_ms": 10, "request_latency": 0.17}
    for name, value in (values | {"prompt_token_count": 21, "output_token_count": 8}).items():
        figures = dict.fromkeys(("mean", "median", "max", "p90", "p95", "p99"), value)
        report["benchmarks"][0]["metrics"][name] = {"successful": figures | {"percentiles": figures}}
    append(tmp_path / "benchmarks.json", report)
    point = only_point(run_import())
    assert (point.ok, point.failed) == (10, 2)
    assert (point.ttft_ms.p50, point.tpot_ms.p50, point.e2e_ms.p50) == approx((100, 10, 170))


@pytest.mark.parametrize("name", ["*", "*_aiperf.json"], ids=["with records", "summary alone"])
def test_aiperf_0_7(run_import, tmp_path, name):
    for file in (OLDER / "aiperf-0.7").glob(name):
        shutil.copy(file, tmp_path)
    point = only_point(run_import())
    assert (point.load, point.ok, point.ttft_ms.p50) == (Load(concurrency=2), 6, approx(113, abs=1))


def test_aiperf_0_1_which_wrote_only_a_summary(run_import, tmp_path):
    summary = json.loads((OLDER / "aiperf-0.7" / "profile_export_aiperf.json").read_text())
    records = {"ttft": {"unit": "ms", "p50": 113}, "request_count": {"avg": 6}, "request_throughput": {"avg": 3}}
    kept = {name: summary[name] for name in ("input_config", "start_time")}
    append(tmp_path / "profile_export_aiperf.json", kept | {"records": records})
    point = only_point(run_import())
    assert (point.ok, point.ttft_ms.p50, point.requests_per_s) == (6, 113, 3)


def test_an_aiperf_sweep_over_folders_is_one_run(run_import, tmp_path):
    for concurrency in (2, 4):
        folder = shutil.copytree(OLDER / "aiperf-0.7", tmp_path / f"m-openai-chat-concurrency{concurrency}")
        summary = json.loads((folder / "profile_export_aiperf.json").read_text())
        summary["input_config"]["loadgen"]["concurrency"] = concurrency
        (folder / "profile_export_aiperf.json").write_text(json.dumps(summary))
        with (folder / "profile_export.jsonl").open("a") as file:
            file.write("\n" * concurrency)  # Identical files would be one point.
    assert [[point.load.concurrency for point in run.points] for run in run_import().runs] == [[2, 4]]


def test_genai_perfs_older_flat_settings(run_import, tmp_path):
    shutil.copy(next((DATA / "imports").glob("*/*concurrency2/profile_export.json")), tmp_path)
    lengths = {"synthetic_input_tokens_mean": 550, "synthetic_input_tokens_stddev": 9, "output_tokens_mean": -1}
    config = {"tokenizer": "openai-community/gpt2", "output_tokens_stddev": 0, **lengths}
    append(tmp_path / "profile_export_genai_perf.json", {"input_config": config})
    (run,) = run_import().runs
    assert [run.spec[name] for name in ("input_tokens", "input_stddev", "output_tokens")] == [550, 9, 32]


@pytest.mark.parametrize(
    ("name", "content", "versions"),
    [
        ("benchmarks.json", {"benchmarks": [{"new": 1}]}, "GuideLLM 0.1 to 0.8"),
        ("benchmarks.json", [1], "GuideLLM 0.1 to 0.8"),
        ("profile_export_aiperf.json", {"input_config": {}}, "AIPerf 0.1 to 0.13"),
        ("profile_export.json", {"experiments": 1}, "genai-perf 0.0.11 to 0.0.16"),
        ("result.json", {"model_id": "m", "num_prompts": 1}, "vLLM 0.7 to 0.36"),
        ("out.jsonl", sglang(completed=None), "SGLang 0.4 to 1.0"),
    ],
)
def test_an_unknown_layout_names_the_versions_that_are_read(run_import, tmp_path, name, content, versions):
    append(tmp_path / name, content)
    (failure,) = run_import().failures
    assert versions in failure and "KeyError" not in failure
