"""A record's times and counts cover the same tokens, however the server streams and reports them."""

import json

import pytest
from pytest import approx

from labctl.core.results import Load
from labctl.measure.loadgen.exchange import Exchange
from labctl.measure.tools.tool import parse_response
from labctl.metrics import point_summary, validity
from labctl.metrics.columns import RecordColumns
from labctl.workload.conversations import Conversation
from labctl.workload.schedule import Arrival

WORD, THOUGHT = {"content": " word"}, {"reasoning_content": " hmm"}


def event(**fields):
    return b"data: %b\n\n" % json.dumps(fields).encode()


def streamed(steps, usage, start_s=0.0, finish_delay_s=0.0, **last_chunk):
    """The first step ends after 100 ms, and each further one after 20 ms. A step of None sends nothing."""
    times_s = [start_s + 0.1 + 0.02 * step for step in range(len(steps))]
    reads = [(event(choices=[{"delta": delta}]), at_s) for delta, at_s in zip(steps, times_s, strict=True) if delta]
    end_s = times_s[-1] + finish_delay_s
    usage = {"prompt_tokens": 10, "completion_tokens": len(steps)} | usage
    reads.append((event(choices=[{"delta": {}, "finish_reason": "length"}], usage=usage, **last_chunk), end_s))
    return parse_response(reads, end_s), end_s


def measured(steps, usage=None, slo_s=None, **options):
    records = []
    for start_s in range(4):
        answer, end_s = streamed(steps, usage or {}, start_s, **options)
        exchange = Exchange(Arrival(0, None, 1), Conversation([], (), 40), b"", response=answer, start_s=start_s)
        records.append(exchange.finished(end_s, forced_length=False).record)
    point = point_summary.summarise(columns := RecordColumns(records), Load(concurrency=1), slo_s)
    validity.judge(point, columns)
    return point


def reasoning(tokens):
    return {"completion_tokens_details": {"reasoning_tokens": tokens}}


HIDDEN = [None] * 30 + [WORD] * 10
TAGGED = [{"content": text} for text in ("<th", "ink>", *[" hmm"] * 26, "</think>", "\n\n", *[" word"] * 10)]
PARTS = [{"content": [{"type": "thinking", "thinking": [{"type": "text", "text": " hmm"}]}]}] * 30 + [WORD] * 10


@pytest.mark.parametrize(
    ("steps", "usage", "ttft_ms", "ttfat_ms"),
    [
        pytest.param([WORD] * 40, {}, 100, 100, id="plain"),
        pytest.param([WORD] * 39 + [None], {}, 100, 100, id="end-of-sequence token"),
        pytest.param([WORD] * 10 + [None] * 30, {}, 100, 100, id="withheld tail"),
        pytest.param(HIDDEN, reasoning(30), 700, 700, id="hidden reasoning"),
        pytest.param(HIDDEN, {"reasoning_tokens": 30}, 700, 700, id="SGLang's spelling"),
        pytest.param(HIDDEN, reasoning(30) | {"completion_tokens": 10, "total_tokens": 50}, 700, 700, id="apart"),
        pytest.param([None] * 25 + [WORD] * 10 + [None] * 5, reasoning(25), 600, 600, id="hidden at both ends"),
        pytest.param([None] * 20 + [THOUGHT] * 2 + HIDDEN[22:], reasoning(30), 500, 700, id="a summary"),
        pytest.param([THOUGHT] * 30 + [WORD] * 10, {}, 100, 700, id="streamed reasoning"),
        pytest.param([THOUGHT] * 30 + [WORD] * 10, reasoning(30), 100, 700, id="streamed and counted"),
        pytest.param([THOUGHT] * 30 + [WORD] * 10, {"completion_tokens": 10, "total_tokens": 50}, 100, 700, id="total"),
        pytest.param(TAGGED, {}, 100, 700, id="think tags"),
        pytest.param([WORD] * 28 + [{"content": "\n</think>"}, *TAGGED[29:]], {}, 100, 700, id="closing tag only"),
        pytest.param(PARTS, {}, 100, 700, id="content parts"),
        pytest.param([THOUGHT] * 30 + [{"tool_calls": [{"index": 0}]}] * 10, {}, 100, 700, id="tool call"),
    ],
)
def test_tpot_is_the_servers_true_step_time(steps, usage, ttft_ms, ttfat_ms):
    point = measured(steps, usage)
    assert (point.valid, point.warnings, point.output_tokens.mean) == (True, [], 40)
    assert (point.ttft_ms.p50, point.ttfat_ms.p50) == approx((ttft_ms, ttfat_ms))
    assert (point.tpot_ms.p50, point.e2e_ms.p50) == approx((20, 880))


def test_a_late_last_chunk_is_not_timed_when_every_token_was_streamed():
    assert measured([WORD] * 40, finish_delay_s=0.1).tpot_ms.p50 == approx(20)


def test_a_count_in_the_first_chunk_shows_the_tokens_before_it():
    reads = [(event(choices=[{"delta": WORD}], usage={"completion_tokens": n}), 0.02 * n) for n in range(31, 41)]
    answer = parse_response([*reads, (b"data: [DONE]\n\n", 0.8)], 0.8)
    exchange = Exchange(Arrival(0, None, 1), Conversation([], (), 40), b"", response=answer)
    assert RecordColumns([exchange.finished(0.8, forced_length=True).record]).tpot_s == approx([0.02])


@pytest.mark.parametrize(
    ("steps", "usage", "problem"),
    [
        ([WORD] * 40, {"completion_tokens": 76}, "36.0 more than max_tokens allows"),
        ([WORD] * 40, {"total_tokens": 20}, "does not add up"),
        ([WORD] * 40, reasoning(90) | {"total_tokens": 50}, "does not add up"),
        ([THOUGHT] * 30 + [WORD] * 10, {"completion_tokens": 10}, "leaves out the reasoning"),
        (HIDDEN, {}, "far more tokens than its text can hold"),
    ],
)
def test_counts_that_cannot_be_right_are_not_valid(steps, usage, problem):
    (found,) = measured(steps, usage).problems
    assert problem in found


def test_a_total_above_its_parts_is_reported():
    point = measured(HIDDEN, {"completion_tokens": 10, "total_tokens": 50})
    assert (point.tpot_ms.p50, "30.0 tokens per request" in point.warnings[0]) == (approx(20), True)


@pytest.mark.parametrize(("slo_s", "met"), [({"ttft": 0.2}, True), ({"ttfat": 0.2}, False), ({"ttfat": 0.8}, True)])
def test_an_slo_can_limit_the_first_token_or_the_first_answer_token(slo_s, met):
    assert measured([THOUGHT] * 30 + [WORD] * 10, slo_s=slo_s).slo_met is met


def test_a_request_that_only_reasons_misses_any_limit_on_the_first_answer_token():
    point = measured([THOUGHT] * 40, slo_s={"ttfat": 60})
    assert (point.slo_met, point.ttfat_ms.p50, "raise --output-tokens" in point.warnings[0]) == (False, None, True)


@pytest.mark.parametrize(
    ("usage", "last_chunk"),
    [
        ({"prompt_tokens_details": {"cached_tokens": 8}}, {}),
        ({"prompt_cache_hit_tokens": 8}, {}),
        ({"cached_tokens": 8}, {}),
        ({"num_cached_tokens": 8}, {}),
        ({"cache_read_input_tokens": 8, "prompt_tokens_details": {"cached_tokens": 0}}, {}),
        ({}, {"timings": {"cache_n": 8}}),
    ],
)
def test_cache_hits_are_read_as_each_server_spells_them(usage, last_chunk):
    assert measured([WORD] * 4, usage, **last_chunk).cache_hit_rate == 0.8


@pytest.mark.parametrize(
    ("texts", "answer"),
    [
        (["<think>", "\nA capital.\n", "</", "think", ">\n\nPa", "ris"], "Paris"),
        (["\n<think>a > b</think>Paris"], "Paris"),
        (["The tag ", "</think>", " ends <think>"], "The tag </think> ends <think>"),
        (["<think>", "never ending"], ""),
        ([" ", "a", " > ", "b"], " a > b"),
    ],
)
def test_tagged_reasoning_is_kept_out_of_the_answer(texts, answer):
    assert streamed([{"content": text} for text in texts], {})[0].content.decode() == answer
