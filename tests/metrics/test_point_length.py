"""How long a point with no length runs, and what it says of a server that changes. All on a virtual clock."""

import itertools
import random
from array import array

import numpy as np
import pytest
from pytest import approx

from labctl.core.results import Load
from labctl.metrics import stability, stopping, validity
from labctl.metrics.columns import RecordColumns
from labctl.metrics.point_summary import summarise
from labctl.workload.conversations import Workload
from labctl.workload.schedule import Schedule
from tests.metrics.queues import poisson_queue, record


def judged(columns, load):
    validity.judge(point := summarise(columns, load, price_per_hour=3.6), columns)
    return point


def run_until_stopped(rate, serve, max_duration_s=None, request_s=0):
    """`serve` gives the record of a request that starts at a time. Returns the point, and when the load stopped."""
    load = Load(rate=rate)
    schedule = Schedule(Workload(1, 8, 1), load, period_s=stopping.time_limit_s(request_s, max_duration_s))
    rule, records = stopping.StoppingRule(schedule, max_duration_s), []
    for arrival in schedule:
        if rule.is_due(now_s := arrival.offset_s):
            finished = [each for each in records if each.end_s <= now_s]
            if rule.should_stop(RecordColumns(finished), now_s, len(records) - len(finished)):
                break
        records.append(serve(now_s))
    return judged(RecordColumns(records), load), now_s


def stalling(start_s):
    """Nothing happens from 15 s to 17 s in every 20."""
    times_s, now_s = [], start_s
    for step_s in (0.1, *[0.01] * 10):
        now_s += step_s
        times_s.append(now_s := now_s + (17 - now_s % 20) * (15 <= now_s % 20 < 17))
    gaps_s = array("f", np.diff(times_s)).tobytes()
    return record(start_s, first_s=times_s[0], last_s=now_s, end_s=now_s, gaps_s=gaps_s)


def test_a_steady_server_is_watched_for_a_minute():
    point, stopped_s = run_until_stopped(20, record)
    assert (stopped_s, point.warnings) == (approx(60, abs=1), [])


def test_requests_of_90_seconds_give_the_true_throughput_and_cost():
    point, stopped_s = run_until_stopped(4, lambda start_s: record(start_s, gap_s=8.99), request_s=90)
    assert (point.valid, point.saturated, 360 <= stopped_s <= 460) == (True, False, True)
    assert (point.requests_per_s, point.cost_per_mtok) == approx((4, 1000 / 44), rel=0.04)


def test_long_requests_of_varied_length_are_not_cut_short_while_the_server_fills_up():
    lengths = random.Random(0)

    def serve(start_s):  # The pace slows as the batch fills.
        return record(start_s, gap_s=0.04 + 0.06 * min(start_s / 100, 1), tokens=lengths.randint(50, 1700))

    point, _ = run_until_stopped(4, serve, request_s=35)
    assert (point.saturated, point.requests_per_s) == (False, approx(4, rel=0.05))


def test_a_point_with_no_steady_window_gives_no_throughput_or_cost():
    point, stopped_s = run_until_stopped(4, lambda start_s: record(start_s, gap_s=8.99), max_duration_s=100)
    assert (stopped_s, point.ttft_ms.p50) == (approx(100, abs=1), approx(100))
    assert {point.requests_per_s, point.output_tokens_per_s, point.cost_per_mtok} == {None}
    assert "too short to reach a steady state" in point.warnings[0]


def test_an_overloaded_server_is_left_early_and_shows_its_capacity():
    free_s = itertools.count(0, 0.2)
    point, stopped_s = run_until_stopped(15, lambda start_s: record(start_s, max(0, next(free_s) - start_s) + 0.1))
    assert (point.saturated, stopped_s < 20, point.requests_per_s) == (True, True, approx(5, rel=0.05))


def test_a_stall_every_20_seconds_is_in_the_figures_and_is_reported():
    point, _ = run_until_stopped(20, stalling)
    assert point.ttft_ms.p95 == approx(1100, rel=0.15)
    assert any("stalled" in each and "up to 2.0 s" in each for each in point.warnings)


def test_a_stall_is_seen_in_the_middle_of_a_single_stream():
    records = [stalling(0.15)]
    while records[-1].end_s < 40:
        records.append(stalling(records[-1].end_s))
    assert stability.stalls_s(RecordColumns(records)) == approx([2, 2], abs=0.11)


def test_a_server_that_slows_down_is_watched_up_to_the_cap_and_reported():
    point, stopped_s = run_until_stopped(20, lambda start_s: record(start_s, gap_s=0.01 if start_s < 40 else 0.02))
    assert stopped_s == approx(120, abs=1)
    assert any("median TPOT went from 10.0 ms to 20.0 ms" in each for each in point.warnings)


@pytest.mark.parametrize(("rate", "count"), [(0.2, 30), (5, 300), (8, 500), (9, 1000)])
def test_idle_time_and_ordinary_queueing_are_seldom_taken_for_a_change(rate, count):
    points = [judged(poisson_queue(seed, rate, count, slots=2), Load(rate=rate)) for seed in range(20)]
    assert sum(any("during the point" in each for each in point.warnings) for point in points) <= 1


@pytest.mark.parametrize("seed", range(5))
def test_conversations_offer_the_rate_asked_with_all_their_turns_from_the_start(seed):
    schedule = Schedule(Workload(seed, 8, 1, turns=4), Load(rate=0.9), duration_s=120, think_s=5, lead_in_s=21)
    starts_s = [(turn, arrival.offset_s + 6 * turn) for arrival in schedule for turn in range(arrival.turns)]
    measured = [turn for turn, start_s in starts_s if 0 <= start_s < 120]
    assert np.bincount(measured).tolist() == [27] * 4
