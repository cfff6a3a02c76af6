import json

import pytest

from labctl.analysis.regression import differences
from labctl.core.results import Load
from labctl.metrics.point_summary import summarise
from tests.analysis.stores import add_run
from tests.metrics.queues import poisson_queue


@pytest.mark.parametrize("count", [40, pytest.param(400, marks=pytest.mark.slow)])
def test_an_unchanged_server_raises_at_most_one_false_alarm_in_twenty(count):
    def points(seed):
        return [
            summarise(poisson_queue(f"{seed} {rate}", rate, count, slots=2), Load(rate=rate)) for rate in (3, 7, 9, 15)
        ]

    runs = [points(seed) for seed in range(200)]
    found = [
        differences(list(zip(old, new, strict=True)), 0.05) for old, new in zip(runs[::2], runs[1::2], strict=True)
    ]
    assert sum(any(each.verdict == "worse" for each in one) for one in found) <= 5


def test_a_slower_run_fails_and_the_same_one_passes(labctl, tmp_path):
    def run(slots, seed):
        return add_run(tmp_path / "results", slots=slots, rates=[7], count=2000, seed=seed)

    baseline = run(slots=8, seed=0)
    run(slots=8, seed=1)
    assert not json.loads(labctl(f"report --json --baseline {baseline.id}").stdout)["regression"]
    run(slots=2, seed=2)
    lines = labctl(f"report --baseline {baseline.path}", status=1).stdout.splitlines()
    assert [line.split()[-1] for line in lines if "ttft_ms.p95" in line or "tpot_ms.p50" in line] == ["WORSE", "same"]


@pytest.mark.slow
@pytest.mark.wall_clock
def test_a_slower_server_fails_and_the_same_one_passes(labctl, serve):
    options = "--concurrency 8 --requests 80 --input-tokens 16 --output-tokens 6"
    baseline = labctl.run(serve(gap_s=0.01), options)
    labctl.run(serve(gap_s=0.01), options)
    assert not json.loads(labctl(f"report --json --baseline {baseline['id']}").stdout)["regression"]
    labctl.run(serve(gap_s=0.013), options)
    lines = labctl(f"report --baseline {baseline['path']}", status=1).stdout.splitlines()
    assert [line.split()[-1] for line in lines if "tpot_ms.p50" in line or "ttft_ms.p50" in line] == ["same", "WORSE"]


def test_new_failures_are_a_regression(labctl, serve):
    options = "--concurrency 20 --requests 200 --input-tokens 16 --output-tokens 2"
    baseline = labctl.run(serve(), options)
    labctl.run(serve(fault="http_500", fault_every=4), options)
    found = json.loads(labctl(f"report --json --baseline {baseline['id']}", status=1).stdout)["differences"]
    assert [each["verdict"] for each in found if each["figure"] == "failed_share"] == ["worse"]


def test_only_equal_workloads_are_compared_and_an_unfinished_run_cannot_pass(labctl, tmp_path):
    baseline = add_run(tmp_path / "results")
    add_run(tmp_path / "results", input_tokens=99)
    assert "differs in input_tokens" in labctl.refusal(f"report --baseline {baseline.id}")
    add_run(tmp_path / "results")
    assert "No regression" in labctl(f"report --baseline {baseline.id}").stdout
    add_run(tmp_path / "results", change=lambda run: setattr(run, "status", "failed"))
    assert "It cannot pass: the run is failed" in labctl(f"report --baseline {baseline.id}", status=1).stdout
