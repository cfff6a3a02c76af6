"""Decides whether a point measured the server under the requested load.

A *problem* means that it did not, and makes the point not valid. A *warning* is something that the reader of a valid
point should know. An overloaded or failing server is neither of these: it is a valid result.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from labctl.core.formatting import figure
from labctl.core.point_figures import counted_side
from labctl.core.records import CLIENT_LIMIT, Record
from labctl.core.results import Point
from labctl.metrics import stability
from labctl.metrics.columns import RecordColumns, known

# The client's lag matters when it moves a TTFT percentile by more than both a time and a share.
_LAG_LIMITS = {50: (0.003, 0.05), 99: (0.020, 0.10)}
# The share of the time that a stream may be idle between an answer and its next request.
_IDLE_SHARE = 0.05
# How far token counts may be from those requested. Text that is tokenised again rarely splits as it was generated.
_LENGTH_SHARE = 0.02
_RETOKENISED_SHARE = 0.10
# Chunks that are closer than this arrived together, because no engine step is this fast.
_SAME_READ_S = 0.0002
# Text has about four bytes for each token. With fewer than this, the server counted tokens that it did not send.
_MIN_BYTES_PER_TOKEN = 1.5
# Conversations must send at least this share of the requested rate.
_MIN_RATE_SHARE = 0.85


def judge(point: Point, columns: RecordColumns, problems: Sequence[str] = (), warnings: Sequence[str] = ()) -> None:
    """Sets the point's problems and warnings: those that the records show, and those that the caller passes in."""
    point.problems = [*problems, *_problems(point, columns)]
    point.valid = not point.problems
    point.warnings = [*warnings, *_warnings(point, columns)]


def _problems(point: Point, columns: RecordColumns) -> Iterator[str]:
    if limit := point.failures.get(CLIENT_LIMIT):
        yield f"{limit.count} requests hit a limit of this machine, not of the server: {limit.message}"
    if not point.ok:
        yield "no request succeeded"
        return
    if uncounted := point.ok - len(known(columns.of_ok(f"{counted_side([point])}_tokens"))):
        yield f"the server sent no usage for {uncounted} requests; pass --tokenizer to count their tokens"
    yield from _client_lag(point, columns)
    # Lengths can be compared only if the server's counts are right.
    yield from list(_usage_problems(columns)) or _length_problems(point, columns)
    yield from _low_rate(point, columns)
    yield from _buffering(columns)
    if 2 * _wrong_answers(point) > sum(point.answer_outcomes.values()):
        yield (
            f"most answers did not have the requested form ({_outcomes_text(point)}); "
            "check that the server enforces the schema and parses this model's tool calls"
        )


def _wrong_answers(point: Point) -> int:
    """A model may choose to call no tool, and an answer that was cut may have been right so far."""
    return sum(count for name, count in point.answer_outcomes.items() if name not in ("valid", "no_call", "cut"))


def _outcomes_text(point: Point) -> str:
    return ", ".join(f"{count} {name}" for name, count in sorted(point.answer_outcomes.items()))


def _client_lag(point: Point, columns: RecordColumns) -> Iterator[str]:
    advice = ("give it more --workers" if point.workers else "use --tool builtin") + ", or a machine with idle cores"
    send_lag_s = columns["send_lag_s"]
    lag_s = columns["read_lag_s"] + (0 if point.load.concurrency else send_lag_s)
    for percentile, (limit_s, share) in _LAG_LIMITS.items():
        measured_s = np.nanpercentile(columns.first_output_s, percentile)
        added_s = measured_s - np.nanpercentile(np.maximum(columns.first_output_s - lag_s, 0), percentile)
        if added_s > max(limit_s, share * measured_s):
            latency = "e2e" if point.ttft_ms.mean is None else "TTFT"
            yield f"the client lagged, adding up to {added_s * 1000:.0f} ms to {latency} p{percentile}; {advice}"
            return
    idle = send_lag_s.sum() / (send_lag_s + columns.end_s - columns.start_s).sum()
    if point.load.concurrency and idle > _IDLE_SHARE:
        yield f"the client lagged, leaving the streams idle {idle:.0%} of the time; {advice}"


def _usage_problems(columns: RecordColumns) -> Iterator[str]:
    """Finds token counts from the server that cannot match the tokens that were timed."""
    advice = "so TPOT and throughput would be wrong; measure the engine directly, or another route with --endpoint"
    output, count = np.nansum(columns.output_tokens), columns.ok.sum()
    if (over := np.nansum(columns.of_ok("tokens_over_limit"))) > _LENGTH_SHARE * output:
        yield (
            f"the server counted {output / count:.1f} output tokens per request, {over / count:.1f} more than "
            f"max_tokens allows (it may echo the prompt), {advice}"
        )
    elif (columns.of_ok("reasoning_tokens") > columns.output_tokens).any() or (
        np.nansum(np.minimum(columns.of_ok("unexplained_tokens"), 0)) < -_LENGTH_SHARE * output
    ):
        yield f"the server's usage does not add up: its parts are larger than its total, {advice}"
    counted = [each for each in _sample_of_successes(columns) if each.tokens_from == "usage" and each.text_bytes]
    chunks = sum(1 + len(each.gaps_s) // 4 for each in counted)
    tokens = sum(each.output_tokens or 0 for each in counted)
    if chunks > 1.2 * tokens + 2 * len(counted) and any(each.first_answer_s != each.first_s for each in counted):
        yield f"the server's usage leaves out the reasoning that it streamed, {advice}"
    streamed = sum(map(_tokens_while_streaming, counted))
    if streamed > 2 * chunks and sum(each.text_bytes or 0 for each in counted) < _MIN_BYTES_PER_TOKEN * streamed:
        yield (
            "the server counted far more tokens than its text can hold, probably hidden reasoning, so TPOT would be "
            "too low; configure the server to stream the reasoning or report reasoning_tokens"
        )


def _tokens_while_streaming(record: Record) -> float:
    """The number of tokens that the TPOT formula assumes arrived between the first and the last text chunk."""
    decode_s = (record.last_s or 0) - (record.first_s or 0)
    streaming_s = float(np.frombuffer(record.gaps_s, dtype=np.float32).sum())
    return ((record.output_tokens or 0) - record.hidden_tokens) * streaming_s / decode_s if decode_s else 0


def _sample_of_successes(columns: RecordColumns) -> list[Record]:
    """A few hundred requests are enough for these checks."""
    return columns.successes[:: max(1, len(columns.successes) // 200)]


def _low_rate(point: Point, columns: RecordColumns) -> Iterator[str]:
    """A later turn waits for the answer before it, so conversations can fall behind the rate."""
    turns, rate = len(point.input_tokens_by_turn), point.load.rate
    if not (turns and rate and point.offered_per_s) or point.saturated or point.failed:
        return
    if len(columns) + 2 * turns < _MIN_RATE_SHARE * rate * (columns.start_s[-1] - columns.start_s[0]):
        yield (
            f"the conversations offered only {figure(point.offered_per_s)} requests/s, not the {rate:g} requested; "
            "give the point a longer --duration"
        )


def _length_problems(point: Point, columns: RecordColumns) -> Iterator[str]:
    advice = {
        "input": "pass the model's own --tokenizer, and check that the server does not cut prompts",
        "output": "the server ignores ignore_eos or ran out of context; "
        "--body ignore_eos=false accepts the lengths that the model chooses",
    }
    for side, hint in advice.items():
        requested, actual = columns.of_ok(f"asked_{side}_tokens"), columns.of_ok(f"{side}_tokens")
        both = ~np.isnan(requested + actual)
        share = _LENGTH_SHARE if point.tokens_from == "usage" else _RETOKENISED_SHARE
        if np.abs(requested - actual)[both].sum() > share * requested[both].sum():
            yield (
                f"{side} length was {actual[both].mean():.1f} tokens, not the {requested[both].mean():.1f} requested; "
                f"{hint}"
            )


def _buffering(columns: RecordColumns) -> Iterator[str]:
    sample = _sample_of_successes(columns)
    if any(each.last_s != each.first_s and not each.gaps_s and not each.text_bytes for each in sample):
        return  # The load tool did not record the gaps between chunks.
    gaps_s = [np.frombuffer(record.gaps_s, dtype=np.float32) for record in sample]
    reads = np.median([1 + np.count_nonzero(gaps > _SAME_READ_S) for gaps in gaps_s])
    chunks = np.median([1 + len(gaps) for gaps in gaps_s])
    tokens = np.median([(record.output_tokens or 1) - record.hidden_tokens for record in sample])
    # Speculative decoding puts a few tokens in a chunk; it does not bunch chunks or hold back answers.
    bunched = chunks >= 4 * reads or (reads == 1 and tokens >= 8)
    if bunched and np.nanmedian(columns.e2e_s) > 0.02:
        yield (
            f"answers of {tokens:.0f} tokens came in {reads:.0f} large read(s), so something, often a proxy, "
            "buffers the stream and TTFT and ITL are not the engine's; measure the engine directly"
        )


def _warnings(point: Point, columns: RecordColumns) -> Iterator[str]:
    if point.window and not point.window.steady:
        yield (
            "no throughput or cost is given, because the point was too short to reach a steady state; "
            "send load for at least twice as long as a request takes"
        )
    if point.repeated_prompts:
        rate = point.cache_hit_rate
        yield (
            f"{point.repeated_prompts} of {point.ok + point.failed} requests repeated an earlier prompt (cache hit "
            f"rate: {'not reported' if rate is None else f'{rate:.0%}'}); more prompts would give a more varied load"
        )
    if not point.ok:
        return
    if point.valid and point.answer_outcomes.keys() - {"valid"}:
        advice = "; raise --output-tokens to let the cut ones finish" if "cut" in point.answer_outcomes else ""
        yield f"not every answer was a valid tool call or matched its schema: {_outcomes_text(point)}{advice}"
    if unanswered := int(np.nansum(columns.of_ok("reasoning_only"))):
        yield (
            f"{unanswered} requests ended while the model was still reasoning, so they have no TTFAT; "
            "raise --output-tokens to measure it"
        )
    if point.valid and (unexplained := np.nanmean(np.abs(columns.of_ok("unexplained_tokens")))):
        yield (
            f"the server's usage does not add up: total_tokens differs from the sum of its parts by "
            f"{unexplained:.1f} tokens per request, perhaps from hidden reasoning; the figures leave those out"
        )
    if point.valid and (over := int((columns.of_ok("tokens_over_limit") > 0).sum())):
        yield f"the server counted slightly more output tokens than max_tokens allows in {over} requests"
    yield from _stability_warnings(point, columns)


def _stability_warnings(point: Point, columns: RecordColumns) -> Iterator[str]:
    if len(stalls_s := stability.stalls_s(columns)):
        times = "once" if len(stalls_s) == 1 else f"{len(stalls_s)} times"
        yield (
            f"the server stalled {times} during the point, sending nothing for up to {stalls_s.max():.1f} s; "
            "the figures include that"
        )
    if change := stability.drift(point, columns):
        yield (
            f"the server changed during the point: median {change.latency.upper()} went from "
            f"{figure(change.earlier_s * 1000)} ms to {figure(change.later_s * 1000)} ms by {change.at_s:.0f} s, "
            "and the figures mix both; a longer --duration shows where it settles"
        )
