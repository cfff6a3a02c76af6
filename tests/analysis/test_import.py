"""Files that the real tools wrote, against servers with a TTFT of 100 ms and 10 ms a token."""

import json
import shutil
from pathlib import Path

import pytest
from pytest import approx

SAMPLES = Path(__file__).parents[1] / "data" / "imports"


def imported(labctl, *arguments, status=0):
    return json.loads(labctl("import --json", *arguments, status=status).stdout)["runs"]


@pytest.mark.parametrize(
    ("name", "tool", "loads", "counts", "tokens"),
    [
        ("genai-perf-analyze", "genai-perf", [{"concurrency": 2}, {"concurrency": 4}], (20, 0), 32),
        ("aiperf", "aiperf", [{"rate": 5}], (25, 0), 32),
        ("vllm-detailed.json", "vllm-bench", [{"concurrency": 2}], (10, 2), 8),
        ("vllm-summary.json", "vllm-bench", [{"rate": 10}], (10, 2), 8),
        ("benchmarks.json", "guidellm", [{"rate": 10}], (10, 2), 8),
    ],
)
def test_each_tools_results_give_the_true_figures(labctl, name, tool, loads, counts, tokens):
    (run,) = imported(labctl, SAMPLES / name, "--gpu=A100_80")
    assert (run["tool"], run["gpu"], run["model"]) == (tool, "a100-80", "openai-community/gpt2")
    assert [point["load"] for point in run["points"]] == loads
    for point in run["points"]:
        assert ((point["ok"], point["failed"]), point["output_tokens"]["mean"], point["valid"]) == (
            counts,
            tokens,
            True,
        )
        assert (point["ttft_ms"]["p50"], point["tpot_ms"]["p50"]) == approx((100, 10), rel=0.05)
    labctl("report --slo ttft=1s --output report.html")


def test_a_tree_is_imported_once_and_a_truncated_file_is_reported(labctl, tmp_path):
    tree = shutil.copytree(SAMPLES, tmp_path / "old" / "L4")
    (tree / "notes.json").write_text('{"of": "something else"}')
    export = next(tree.glob("*/*concurrency2/profile_export.json"))
    whole = export.read_bytes()
    export.write_bytes(whole[:50_000])
    result = labctl("import old", status=1)
    assert f"cannot import {export}: it is truncated" in result.stderr
    assert sorted((run["tool"], run["gpu"], len(run["points"])) for run in labctl.stored()) == [
        ("aiperf", "l4", 1),
        ("genai-perf", "l4", 1),
        ("guidellm", "l4", 1),
        ("vllm-bench", "l4", 2),
    ]

    export.write_bytes(whole)
    assert [run["points"][0]["load"] for run in imported(labctl, tree.rename(tmp_path / "moved"))] == [
        {"concurrency": 2}
    ]
    assert imported(labctl, tmp_path) == []


def test_counts_that_were_saved_as_decimals_give_a_run_that_reads_back(labctl, tmp_path):
    result = json.loads((SAMPLES / "vllm-summary.json").read_text(), parse_int=float)
    (tmp_path / "resaved.json").write_text(json.dumps(result))
    assert imported(labctl, "resaved.json") == labctl.stored()


def test_a_path_with_no_results_is_wrong_input(labctl, tmp_path):
    assert "no result files were found" in labctl.refusal("import .")
    assert "there is no file or folder nowhere" in labctl.refusal("import nowhere")


def test_a_ramp_is_not_taken_for_one_load(labctl, tmp_path):
    result = json.loads((SAMPLES / "vllm-summary.json").read_text())
    (tmp_path / "ramp.json").write_text(json.dumps(result | {"request_rate": "inf", "ramp_up_strategy": "linear"}))
    assert "ramped up" in labctl("import ramp.json", status=1).stderr
