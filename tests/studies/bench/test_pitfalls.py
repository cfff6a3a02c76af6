"""The ways in which benchmarks give wrong numbers, each against a server whose true figures are known."""

import itertools
import resource
import signal
import time

import numpy as np
import psutil
import pytest
from pytest import approx

from tests.command import records, wait_until

SHORT = "--input-tokens 32 --output-tokens 8"


def true_ms(server, end="first_s", last=None):
    """The median, from the server's own log."""
    return np.median([(entry[end] - entry["received_s"]) * 1000 for entry in server.requests()[-(last or 0) :]])


@pytest.mark.wall_clock
def test_latencies_are_those_of_the_servers_own_log(labctl, serve):
    server = serve(ttft_s=0.1, gap_s=0.01)
    point = labctl.point(server, "--concurrency 4 --requests 24 --input-tokens 40 --output-tokens 21 --warmup 0")
    assert point["ttft_ms"]["p50"] == approx(true_ms(server), abs=3)
    assert point["e2e_ms"]["p50"] == approx(true_ms(server, "last_s"), abs=3)
    assert (point["tpot_ms"]["p50"], point["itl_ms"]["mean"]) == approx((10, 10), rel=0.1)
    assert (point["input_tokens"]["mean"], point["output_tokens"]["mean"], point["tokens_from"]) == (40, 21, "usage")
    assert server.log()["most_running"] == 4


def test_no_prompt_recurs_across_requests_points_or_runs(labctl, serve):
    server = serve(prefix_cache=True, ttft_s=0.01)
    runs = [labctl.run(server, f"--concurrency 2,4 --requests 12 {SHORT}") for _ in range(2)]
    openings = [tuple(entry["words"][:3]) for entry in server.requests()]
    assert len(set(openings)) == len(openings) == 2 * 2 * (12 + 4)
    assert [point["cache_hit_rate"] for run in runs for point in run["points"]] == [0] * 4


def test_a_seed_repeats_the_prompts_and_the_cache_hits_are_flagged(labctl, serve):
    server = serve(prefix_cache=True, ttft_s=0.01)
    first, second = (labctl.point(server, f"--concurrency 1 --requests 6 --seed 3 {SHORT}") for _ in range(2))
    assert (first["cache_hit_rate"], second["cache_hit_rate"]) == (0, 24 / 32)
    assert any("has seen this --seed" in warning for warning in second["warnings"])


@pytest.mark.wall_clock
def test_a_cold_start_stays_out_of_the_figures(labctl, serve):
    warmed = labctl.point(serve(cold_requests=3), f"--concurrency 2 --requests 8 {SHORT}")
    cold = labctl.point(serve(cold_requests=3), f"--concurrency 2 --requests 8 --warmup 0 {SHORT}")
    assert warmed["ttft_ms"]["max"] < 500 < cold["ttft_ms"]["max"]


@pytest.mark.wall_clock
def test_ttft_ends_at_reasoning_and_not_at_the_role(labctl, serve):
    server = serve(ttft_s=0.1, gap_s=0.03, reasoning_tokens=5)
    point = labctl.point(server, f"--concurrency 4 --requests 8 {SHORT}")
    assert point["ttft_ms"]["p50"] == approx(true_ms(server, last=8), abs=5)
    assert point["ttfat_ms"]["p50"] == approx(250, rel=0.1)


@pytest.mark.wall_clock
def test_a_chunk_is_not_taken_for_a_token(labctl, serve):
    point = labctl.point(serve(tokens_per_chunk=3, gap_s=0.01), "--concurrency 4 --requests 8 --output-tokens 31")
    assert point["output_tokens"]["mean"] == 31
    assert (point["tpot_ms"]["p50"], point["itl_ms"]["p50"]) == approx((10, 30), rel=0.1)


@pytest.mark.parametrize(
    ("fault", "cause", "message"),
    [
        ("http_500", "http_500", "out of"),
        ("error_event", "stream_error", "CUDA out of memory"),
        ("empty", "empty", "no generated text"),
        ("cut", "truncated", "stopped after 1 chunks"),
    ],
)
def test_failures_are_counted_by_cause_and_miss_the_slo(labctl, serve, fault, cause, message):
    server = serve(fault=fault, fault_every=4)
    point = labctl.point(server, f"--concurrency 2 --requests 20 --warmup 0 --slo ttft=10s {SHORT}")
    assert (point["ok"], point["failed"], point["slo_attainment"], point["slo_met"]) == (15, 5, 0.75, False)
    assert point["failures"][cause]["count"] == 5
    assert message in point["failures"][cause]["message"]
    assert point["output_tokens"]["mean"] == 8
    assert len(server.requests()) == 20, "a failed request is not sent again"


def test_a_run_with_no_success_still_reports(labctl, serve):
    result = labctl(f"bench --model m --url {serve(fault='always_500').url} --rate 50 --requests 5", status=1)
    assert "5 failed with http_500: out of luck" in result.stdout
    (point,) = labctl.stored()[0]["points"]
    assert (point["problems"], point["ttft_ms"]["p50"], point["requests_per_s"]) == (
        ["no request succeeded"],
        None,
        None,
    )


@pytest.mark.wall_clock
def test_a_connection_closed_as_it_is_reused_is_no_failure_and_no_latency(labctl, serve):
    server = serve(closes_after_s=0.04)
    run = labctl.run(server, f"--concurrency 1 --requests 10 {SHORT}")
    (point,) = run["points"]
    assert (point["ok"], point["failed"]) == (10, 0)
    assert sum(record["resent"] for record in records(run)) >= 5
    assert point["ttft_ms"]["p50"] == approx(true_ms(server, last=10), abs=10)


def test_a_response_that_never_ends_after_done_holds_nothing_up(labctl, serve):
    assert labctl.point(serve(ends_response=False), f"--concurrency 2 --requests 6 {SHORT}")["ok"] == 6


@pytest.mark.wall_clock
def test_time_in_the_servers_queue_is_timed(labctl, serve):
    server = serve(slots=1, ttft_s=0.1, gap_s=0)
    point = labctl.point(server, "--rate 100 --arrivals constant --requests 20 --output-tokens 2 --warmup 0")
    last = server.requests()[-1]
    assert point["ttft_ms"]["max"] == approx((last["first_s"] - last["received_s"]) * 1000, rel=0.05)
    assert point["ttft_ms"]["max"] >= 20 * 100 - 19 * 10


def test_a_paused_client_times_from_when_requests_were_due_and_is_not_valid(labctl, serve):
    server = serve()
    process = labctl.start(f"bench --model m --url {server.url} --rate 20 --requests 60 --warmup 0 {SHORT}")
    wait_until(server.requests)
    (worker,) = psutil.Process(process.pid).children()
    worker.send_signal(signal.SIGSTOP)
    time.sleep(1.5)
    worker.send_signal(signal.SIGCONT)
    assert "NOT VALID" in labctl.finish(process, status=1).stdout
    (point,) = labctl.stored()[0]["points"]
    assert point["ttft_ms"]["p99"] > 1000
    assert "the client lagged" in point["problems"][0]


def few_files(soft, hard):
    return {"limits": {resource.RLIMIT_NOFILE: (soft, hard)}}


@pytest.mark.parametrize("limits", [(64, 4096), (100, 100)], ids=["raised", "spread over processes"])
def test_a_limit_on_open_files_caps_no_concurrency(labctl, serve, limits):
    server = serve(ttft_s=1)
    point = labctl.point(server, f"--concurrency 150 --requests 150 --warmup 0 {SHORT}", **few_files(*limits))
    assert (point["ok"], server.log()["most_running"]) == (150, 150)


def test_a_limit_that_is_hit_is_the_clients_fault(labctl, serve):
    options = f"--rate 500 --requests 200 --warmup 0 {SHORT}"
    point = labctl.point(serve(ttft_s=1), options, status=1, **few_files(64, 64))
    assert "hit a limit of this machine" in point["problems"][0]


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ({"stops_after": 5}, "output length was 5.0 tokens, not the 8.0 requested"),
        ({"extra_input_tokens": 9}, "input length was 41.0 tokens, not the 32.0 requested"),
        ({"chunks_per_write": 8}, "buffers the stream"),
    ],
)
def test_other_lengths_or_a_buffered_stream_are_not_valid(labctl, serve, config, problem):
    server = serve(**config)
    point = labctl.point(server, f"--concurrency 2 --requests 6 {SHORT}", status=1)
    assert not point["valid"]
    assert any(problem in each for each in point["problems"])
    assert all(entry["body"]["ignore_eos"] for entry in server.requests())


@pytest.mark.wall_clock
def test_special_tokens_that_fill_a_forced_answer_are_timed(labctl, serve):
    point = labctl.point(serve(gap_s=0.02, special_from=2), "--concurrency 2 --requests 4 --output-tokens 16")
    assert point["tpot_ms"]["p50"] > 15


@pytest.mark.wall_clock
def test_throughput_leaves_out_ramp_up_and_drain(labctl, serve):
    server = serve(ttft_s=0.5, gap_s=0.05)
    point = labctl.point(server, "--rate 20 --arrivals constant --requests 60 --output-tokens 11 --warmup 0")
    assert point["window"]["steady"]
    assert (point["requests_per_s"], point["output_tokens_per_s"]) == approx((20, 220), rel=0.03)  # Not 15.2.


@pytest.mark.wall_clock
def test_a_rate_above_capacity_is_valid_and_saturated(labctl, serve):
    server = serve(slots=2, ttft_s=0.2, gap_s=0)
    below, above = labctl.run(server, "--rate 5,20 --arrivals constant --requests 24 --output-tokens 2")["points"]
    assert (below["saturated"], above["saturated"], above["valid"]) == (False, True, True)
    assert above["requests_per_s"] == approx(10, rel=0.1)
    assert above["telemetry"]["requests_waiting_max"] > 0


def test_a_p99_of_ten_requests_is_marked(labctl, serve):
    result = labctl(f"bench --model m --url {serve().url} --concurrency 2 --requests 10 {SHORT}")
    assert "* Too few requests" in result.stdout
    (point,) = labctl.stored()[0]["points"]
    assert {"ttft_ms.p95", "ttft_ms.p99"} <= set(point["unsupported"])
    assert point["intervals"]["ttft_ms.p99"][1] is None


@pytest.mark.parametrize(("fault", "cause"), [("stall", "stalled"), ("trickle", "unfinished")])
def test_a_stream_that_never_finishes_fails_at_a_deadline(labctl, serve, fault, cause):
    options = f"--concurrency 2 --requests 6 --warmup 0 --timeout 1s --drain 2s {SHORT}"
    point = labctl.point(serve(fault=fault, fault_every=6), options)
    assert (point["ok"], point["failures"][cause]["count"]) == (5, 1)


@pytest.mark.wall_clock
def test_arrivals_do_not_wait_for_answers(labctl, serve):
    server = serve(ttft_s=1)
    run = labctl.run(server, f"--rate 50 --requests 50 --warmup 0 {SHORT}")
    received_s = [entry["received_s"] for entry in server.requests()]
    gaps_s = [later - earlier for earlier, later in itertools.pairwise(received_s)]
    due_s = np.diff([record["start_s"] for record in records(run)])
    assert np.median(np.abs(gaps_s - due_s)) < 0.005
    assert np.std(due_s) > 0.4 * np.mean(due_s), "Poisson, not constant"


@pytest.mark.slow
@pytest.mark.wall_clock
def test_by_default_a_point_is_long_enough_to_meet_a_stall_every_20_seconds(labctl, serve):
    point = labctl.point(serve(ttft_s=0.1, stalls=(20, 2)), f"--rate 20 {SHORT}")
    assert point["window"]["end_s"] > 59
    assert point["ttft_ms"]["p95"] == approx(1100, rel=0.25)
    assert any("the server stalled" in warning for warning in point["warnings"])
