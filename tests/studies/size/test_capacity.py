"""The search for a capacity, on a virtual clock."""

import pytest
from pytest import approx

from labctl.studies.size.capacity_search import SearchGoal, find_capacity
from tests.standins.simulated import Batching, Case, Slots, VirtualClock

SLOTS = Case(Slots(16, 0.05, 0.008), {"ttft": 0.2})


def search(case, seed=0, **goal):
    return find_capacity(VirtualClock(case, seed), SearchGoal(case.slo, case.percentile, **goal))


@pytest.mark.parametrize(
    ("case", "binding"),
    [
        (SLOTS, "ttft"),
        (Case(Slots(1, 0.05, 0.008), {"ttft": 1}), "ttft"),
        (Case(Batching(0.01, 3e-4, 1e-5), {"tpot": 0.025, "ttft": 1}), "tpot"),
        (Case(Slots(2, 0.02, 0), {"e2e": 0.1}, streams=False), "e2e"),
        (Case(Batching(0.005, 0, 2e-5), {"e2e": 0.2}, output_tokens=1, spread=0.3, streams=False), "e2e"),
    ],
    ids=["46 a second", "2 a second", "batching", "embeddings in slots", "embeddings in batches"],
)
@pytest.mark.parametrize("searches", [3, pytest.param(10, marks=pytest.mark.slow)])
def test_all_but_one_search_are_within_5_percent_and_hold_the_truth(case, binding, searches):
    truth, result = case.true_capacity(100_000), [search(case, seed) for seed in range(searches)]
    assert sum(each.per_s == approx(truth, rel=0.05) for each in result) >= searches - 1
    assert sum(each.interval[0] <= truth <= each.interval[1] for each in result) >= searches - 1
    assert {each.binding for each in result} == {binding}


def test_a_limit_on_tpot_alone_ends_at_saturation():
    result = search(Case(SLOTS.server, {"tpot": 0.05}))
    assert (result.per_s, result.binding) == (approx(16 / 0.298, rel=0.05), "saturation")


def test_less_time_gives_a_wider_interval():
    case = Case(Slots(1, 0.05, 0.008), {"ttft": 1})
    short, long = search(case, limit_s=30), search(case)
    assert short.interval[0] < long.interval[0] < long.interval[1] < short.interval[1]
    assert (short.ended, short.seconds) == ("the time limit was reached", approx(30, abs=3))


def test_too_little_time_gives_no_figure():
    assert search(SLOTS, limit_s=1).per_s is None


def test_an_slo_that_a_single_request_misses_is_reported_at_once():
    result = search(Case(SLOTS.server, {"ttft": 1, "tpot": 0.005}))
    assert (result.per_s, result.binding, result.seconds) == (0, "tpot", approx(3 * 0.298))


def test_a_search_that_cannot_win_gives_up():
    pruned = search(SLOTS, to_beat=150)
    assert pruned.pruned
    assert pruned.seconds < search(SLOTS).seconds / 5
