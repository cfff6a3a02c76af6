import random

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from labctl.core.results import Load
from labctl.metrics import intervals
from labctl.metrics.columns import RecordColumns
from labctl.metrics.point_summary import summarise
from tests.metrics.queues import poisson_queue, record

RATE = Load(rate=1)

requests = st.lists(
    st.builds(
        record,
        start_s=st.integers(0, 10**5).map(lambda ms: ms / 1000),
        ttft_s=st.floats(0.001, 5),
        gap_s=st.floats(0.001, 0.1),
        tokens=st.integers(1, 50),
        cause=st.sampled_from([None, None, None, "http_500"]),
    ),
    min_size=1,
    max_size=40,
    unique_by=lambda each: each.start_s,
)


def test_the_definitions():
    records = [record(0, 0.1, 0.01, 11), record(0, 0.3, 0.04, 6), record(0, 0.2, tokens=1)]
    point = summarise(RecordColumns(records), RATE, price_per_hour=3.6)
    assert (point.ttft_ms.mean, point.ttft_ms.p50, point.ttft_ms.max) == approx((200, 200, 300))
    assert point.e2e_ms.mean == approx(300)
    assert point.tpot_ms.mean == approx(25), "one value a request, and none for a single token"
    assert point.itl_ms.mean == approx(20), "every gap, pooled"
    assert (point.window.steady, point.requests_per_s, point.cost_per_mtok) == (False, None, None)


def test_what_was_not_measured_is_none():
    point = summarise(RecordColumns([record(0, cause="http_500", message="no")]), RATE, {"ttft": 1}, price_per_hour=1)
    assert (point.ok, point.failed, point.slo_attainment) == (0, 1, 0)
    assert {point.ttft_ms.p50, point.requests_per_s, point.output_tokens_per_s, point.cost_per_mtok} == {None}


def test_a_request_must_meet_every_limit():
    records = [record(0), record(1, ttft_s=0.6), record(2, gap_s=0.06), record(3, cause="cut"), record(4, tokens=1)]
    point = summarise(RecordColumns(records), RATE, {"ttft": 0.5, "tpot": 0.05}, percentile=40)
    assert (point.slo_attainment, point.slo_met) == (0.4, True)


@pytest.mark.parametrize("waves", [2, 3, 4, 20])
def test_streams_that_end_in_waves_give_the_true_throughput(waves):
    records = [record(wave * 0.2) for wave in range(waves) for _ in range(8)]
    point = summarise(RecordColumns(records), Load(concurrency=8), price_per_hour=3.6)
    assert point.cost_per_mtok == approx(1000 / 440)
    assert (point.window.steady, point.requests_per_s, point.output_tokens_per_s) == (True, approx(40), approx(440))


def test_an_overloaded_server_shows_its_capacity():
    assert summarise(poisson_queue(0, rate=20, count=200, slots=2), RATE).requests_per_s == approx(10, rel=0.02)


@pytest.mark.parametrize(("level", "fewest"), [("p95", 59), ("p99", 299)])
def test_a_percentile_needs_enough_requests(level, fewest):
    def unsupported(count):
        return summarise(RecordColumns(record(0.25 * n, ttft_s=0.125) for n in range(count)), RATE).unsupported

    assert f"ttft_ms.{level}" in unsupported(fewest - 1)
    assert f"ttft_ms.{level}" not in unsupported(fewest)


def test_slow_requests_that_cluster_support_less():
    values = np.array([1.0] * 140 + [9.0 + n for n in range(20)] + [1.0] * 140)
    assert intervals.of_quantile(values, 0.95)[1] is None
    assert intervals.of_quantile(np.random.default_rng(0).permutation(values), 0.95)[1] is not None


@pytest.mark.parametrize("figure", ["mean", "p50", "p95"])
def test_intervals_hold_the_truth_though_a_queue_ties_requests_together(figure):
    truth = getattr(summarise(poisson_queue(-1, 7, 100_000, slots=2), RATE).ttft_ms, figure)
    found = [
        summarise(poisson_queue(seed, 7, 500, slots=2), RATE).intervals[f"ttft_ms.{figure}"] for seed in range(100)
    ]
    assert sum((low or 0) <= truth <= (high or np.inf) for low, high in found) >= 90


@pytest.mark.parametrize(
    ("rate", "count", "least", "most"), [(5, 60, 0, 2), (8, 300, 0, 5), (13, 300, 95, 100), (20, 40, 90, 100)]
)
def test_a_growing_queue_is_told_from_chance(rate, count, least, most):
    marked = sum(summarise(poisson_queue(seed, rate, count, slots=2), RATE).saturated for seed in range(100))
    assert least <= marked <= most


def test_a_server_that_is_only_filling_up_is_not_saturated():
    assert not summarise(RecordColumns(record(n * 0.01, gap_s=1) for n in range(200)), RATE).saturated


@given(requests, st.randoms(use_true_random=False))
def test_the_order_of_records_changes_nothing(records, generator: random.Random):
    assert summarise(RecordColumns(generator.sample(records, len(records))), RATE) == summarise(
        RecordColumns(records), RATE
    )


@given(requests)
def test_figures_agree_with_plain_arithmetic(records):
    point = summarise(RecordColumns(records), RATE, {"ttft": 1.0005})
    ttfts_s = [each.first_s - each.start_s for each in records if not each.cause]
    assert (point.ok, point.ok + point.failed) == (len(ttfts_s), len(records))
    assert point.slo_attainment == approx(sum(ttft_s <= 1.0005 for ttft_s in ttfts_s) / len(records))
    if ttfts_s:
        _, *levels = msgspec.structs.astuple(point.ttft_ms)
        assert levels == sorted(levels)
        assert point.ttft_ms.mean == approx(1000 * sum(ttfts_s) / len(ttfts_s))
    if point.window and point.window.steady:
        assert 0 <= point.goodput_per_s <= point.requests_per_s + 1e-9 <= point.output_tokens_per_s + 2e-9


@given(requests)
def test_a_failure_never_improves_attainment(records):
    failed = [msgspec.structs.replace(records[0], cause="cut"), *records[1:]]
    before, after = (summarise(RecordColumns(each), RATE, {"e2e": 2}).slo_attainment for each in (records, failed))
    assert after <= before
