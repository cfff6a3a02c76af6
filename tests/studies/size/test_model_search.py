"""Calibration, simulation and verification, against engines on a virtual clock."""

import pytest
from pytest import approx

from labctl.studies.size.capacity_search import SearchGoal
from labctl.studies.size.model_search import search_capacity
from tests.standins.simulated import Case, Slots
from tests.standins.virtual_engine import Changing, Gpu, VirtualServer, slowing, stalling

CHAT = Case(Gpu(), {"ttft": 1, "tpot": 0.05}, 800, 100, 0.2)
QUEUE = Case(Slots(40, 0.05, 0.008), {"ttft": 0.2})


def search(case, course=None, **goal):
    return search_capacity(VirtualServer(case, 0, course), SearchGoal(case.slo, **goal))


def truth_near(case, capacity):
    """Long requests overlap more, so their truth needs more of them."""
    return case.true_capacity(max(15_000, 60 * case.output_tokens), capacity.per_s / 1.1, capacity.per_s * 1.1)


@pytest.mark.parametrize(
    "case",
    [CHAT, pytest.param(Case(Gpu(cache_tokens=150_000), {"ttft": 3, "tpot": 0.05}, 600, 900), marks=pytest.mark.slow)],
    ids=["5 s requests", "40 s requests"],
)
def test_an_engine_is_sized_in_two_to_three_minutes(case):
    capacity, calibration = search(case)
    assert (capacity.basis, calibration.problem, capacity.notes) == ("verified", None, [])
    assert capacity.per_s == approx(truth_near(case, capacity), rel=0.05)
    assert capacity.verified_per_s == approx(capacity.per_s, rel=0.12)
    assert 120 <= capacity.seconds <= 180


def test_a_plain_queue_with_long_requests_is_sized_and_named():
    case = Case(Slots(20, 0.4, 0.03), {"ttft": 3}, 512, 600, 0.2)
    capacity, _ = search(case)
    assert (
        capacity.interval[0] < case.true_capacity(200_000, 0.6, 1) < capacity.interval[1] < 1.1 * capacity.interval[0]
    )
    assert "plain queue with 20 slots" in capacity.notes[0] and capacity.seconds <= 180


def test_a_server_that_the_model_does_not_describe_is_probed():
    case = Case(Slots(6, 0.02, 0.003, noise=0.4), {"ttft": 0.25})
    capacity, calibration = search(case)
    assert (capacity.basis, capacity.per_s) == ("probes", approx(case.true_capacity(100_000), rel=0.05))
    assert calibration.problem in capacity.notes[0] and capacity.seconds >= 120


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "slow_case"),
    [
        (QUEUE, Case(Slots(40, 0.075, 0.012), QUEUE.slo)),
        (Case(Slots(40, 0.05, 0.008, 0.4), {"ttft": 0.3}), Case(Slots(40, 0.075, 0.012, 0.4), {"ttft": 0.3})),
    ],
    ids=["with a model", "with probes"],
)
def test_a_server_that_slows_after_a_minute_gets_its_later_capacity(case, slow_case):
    capacity, _ = search(case, slowing(60, 1.5))
    assert capacity.per_s == approx(slow_case.true_capacity(100_000), rel=0.05)
    assert any("capacity after that" in note for note in capacity.notes)


@pytest.mark.slow
def test_a_small_server_that_slows_after_a_minute_gets_its_later_capacity():
    capacity, _ = search(Case(Slots(8, 0.1, 0.02), {"ttft": 1}), slowing(60, 1.5))
    assert capacity.per_s == approx(Case(Slots(8, 0.15, 0.03), {"ttft": 1}).true_capacity(100_000, 4, 10), rel=0.05)
    assert "capacity after that" in capacity.notes[0]


def test_stalls_that_break_the_slo_leave_no_capacity():
    capacity, calibration = search(QUEUE, stalling(20, 2))
    assert (capacity.per_s, capacity.ended) == (0, "its stalls break the SLO at any rate") and calibration.problem


@pytest.mark.slow
def test_rarer_stalls_lower_the_capacity():
    capacity, _ = search(QUEUE, course := stalling(30, 0.8))
    truth = Case(Changing(QUEUE.server, course), QUEUE.slo).true_capacity(100_000, 20, 150)
    assert capacity.interval[0] < truth < capacity.interval[1] and capacity.per_s < 1.05 * truth
    assert "stalled" in capacity.notes[-1]


@pytest.mark.slow
def test_a_short_time_limit_is_kept_and_its_risk_named():
    capacity, _ = search(CHAT, limit_s=70)
    assert capacity.basis == "verified" and capacity.seconds <= 72
    assert "watched for only" in capacity.notes[0]
