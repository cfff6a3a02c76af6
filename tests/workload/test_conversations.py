import statistics

import numpy as np
import pytest
from pytest import approx

from labctl.core.results import Load
from labctl.workload.conversations import Trace, Workload
from labctl.workload.schedule import Schedule


def words(workload, index, first=0):
    return workload.conversation(first, index).messages[0]["content"].split()


def test_a_spread_keeps_the_mean_and_stays_within_the_longest():
    workload = Workload(1, 100, 50, input_stddev=20, output_stddev=30, template_tokens=7)
    talks = [workload.conversation(0, index) for index in range(3000)]
    inputs, outputs = [talk.input_tokens for talk in talks], [talk.output_tokens for talk in talks]
    assert (statistics.fmean(inputs), statistics.stdev(inputs)) == approx((100, 20), rel=0.05)
    assert statistics.fmean(outputs) == approx(50, rel=0.05)
    assert max(inputs) <= workload.longest_input
    assert 1 <= min(outputs) <= max(outputs) <= workload.longest_output
    assert all(len(talk.messages[0]["content"].split()) + 7 == talk.input_tokens for talk in talks)


def test_no_two_prompts_begin_alike():
    workload = Workload(1, 8, 1)
    assert len({tuple(words(workload, index)[:3]) for index in range(20_000)}) == 20_000


def test_a_traces_equal_blocks_are_equal_text_within_a_point_only():
    workload = Workload(1, 1, 1, trace=Trace([0, 1], [700, 1024], [1, 1], [[5, 6], [5, 7]]))
    one, other = words(workload, 0), words(workload, 1)
    assert (len(one), len(other)) == (700, 1024)
    assert one[:512] == other[:512]
    assert one[512:515] != other[512:515]
    assert words(workload, 0, first=2)[:3] != one[:3]


@pytest.mark.parametrize("gap_cv", [0, 1, 3])
def test_arrivals_have_the_rate_and_the_spread_asked_for(gap_cv):
    schedule = Schedule(Workload(1, 8, 1), Load(rate=50), duration_s=400, gap_cv=gap_cv)
    gaps_s = np.diff([arrival.offset_s for arrival in schedule])
    assert len(gaps_s) + 1 == approx(20_000, abs=1)
    assert gaps_s.std() / gaps_s.mean() == approx(gap_cv, rel=0.05, abs=1e-6)


def test_the_rate_counts_requests_and_not_conversations():
    arrivals = list(Schedule(Workload(1, 8, 1, turns=4), Load(rate=8), requests=10, gap_cv=0))
    assert [(arrival.offset_s, arrival.turns) for arrival in arrivals] == [(0, 4), (0.5, 4), (1, 2)]


@pytest.mark.parametrize("load", [Load(rate=5), Load(concurrency=7)])
def test_workers_share_out_every_arrival_once(load):
    schedule = Schedule(Workload(1, 8, 1), load, requests=100)
    assert sorted(arrival for worker in range(3) for arrival in schedule.share(worker, 3)) == list(schedule)
