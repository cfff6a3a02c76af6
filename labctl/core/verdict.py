"""Whether a point measured the server under the load that was asked for.

A *problem* means that it did not, and makes the point not valid. A *warning* is something to know
when reading a valid point. An overloaded or failing server is neither: that is a result.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from labctl.core.columns import Columns, known
from labctl.core.records import CLIENT_LIMIT
from labctl.core.results import Point

# The client's lag matters when it moves a TTFT percentile by more than both a time and a share.
_LAG_LIMITS = {50: (0.003, 0.05), 99: (0.020, 0.10)}
# The share of the asked concurrency that may be lost between one answer and the next request.
_IDLE_SHARE = 0.05
# The share by which lengths may miss. Text tokenised afresh rarely splits as it was generated.
_LENGTH_SHARE = 0.02
_RETOKENISED_SHARE = 0.10
# Chunks closer than this came together: no engine takes so little for a step.
_TOGETHER_S = 0.0002


def judge(point: Point, columns: Columns, problems: Sequence[str] = (), warnings: Sequence[str] = ()) -> None:
    """Give `point` its verdict: what the records show, and what the caller saw while measuring."""
    point.problems = [*problems, *_problems(point, columns)]
    point.warnings = [*warnings, *_warnings(point)]
    point.valid = not point.problems


def _problems(point: Point, columns: Columns) -> Iterator[str]:
    if limit := point.failures.get(CLIENT_LIMIT):
        yield f"{limit.count} requests hit a limit of this machine, not of the server: {limit.message}"
    if not point.ok:
        yield "no request succeeded"
        return
    if uncounted := point.ok - len(known(columns.output_tokens)):
        yield f"the server sent no usage for {uncounted} requests; pass --tokenizer to count their tokens"
    yield from _client_lag(point, columns)
    yield from _length_gaps(point, columns)
    yield from _buffering(columns)


def _client_lag(point: Point, columns: Columns) -> Iterator[str]:
    advice = ("give it more --workers" if point.workers else "use --tool builtin") + ", or a machine with idle cores"
    send_lag_s = columns["send_lag_s"]
    lag_s = columns["read_lag_s"] + (0 if point.load.concurrency else send_lag_s)
    for percentile, (limit_s, share) in _LAG_LIMITS.items():
        read_s = np.nanpercentile(columns.ttft_s, percentile)
        added_s = read_s - np.nanpercentile(np.maximum(columns.ttft_s - lag_s, 0), percentile)
        if added_s > max(limit_s, share * read_s):
            yield f"the client lagged, adding up to {added_s * 1000:.0f} ms to TTFT p{percentile}; {advice}"
            return
    idle = send_lag_s.sum() / (send_lag_s + columns.end_s - columns.start_s).sum()
    if point.load.concurrency and idle > _IDLE_SHARE:
        yield f"the client lagged, leaving the streams idle {idle:.0%} of the time; {advice}"


def _length_gaps(point: Point, columns: Columns) -> Iterator[str]:
    advice = {
        "input": "pass the model's own --tokenizer, and check that the server does not cut prompts",
        "output": "the server ignores ignore_eos or ran out of context; "
        "--body ignore_eos=false accepts the lengths that the model chooses",
    }
    for side, hint in advice.items():
        asked, got = columns.of_ok(f"asked_{side}_tokens"), columns.of_ok(f"{side}_tokens")
        both = ~np.isnan(asked + got)
        share = _LENGTH_SHARE if point.tokens_from == "usage" else _RETOKENISED_SHARE
        if np.abs(asked - got)[both].sum() > share * asked[both].sum():
            yield f"{side} length was {got[both].mean():.1f} tokens, not the {asked[both].mean():.1f} asked; {hint}"


def _buffering(columns: Columns) -> Iterator[str]:
    # A few hundred requests tell as much as all of them.
    ok = [record for record in columns.records if record.cause is None]
    sample = ok[:: max(1, len(ok) // 200)]
    if any(record.last_s != record.first_s and not record.gaps_s for record in sample):  # Its tool kept no gaps.
        return
    gaps_s = [np.frombuffer(record.gaps_s, dtype=np.float32) for record in sample]
    reads = np.median([1 + np.count_nonzero(gaps > _TOGETHER_S) for gaps in gaps_s])
    chunks = np.median([1 + len(gaps) for gaps in gaps_s])
    tokens = np.median([record.output_tokens or 1 for record in sample])
    # Speculative decoding puts a few tokens in a chunk; it does not bunch chunks or hold back answers.
    bunched = chunks >= 4 * reads or (reads == 1 and tokens >= 8)
    if bunched and np.nanmedian(columns.e2e_s) > 0.02:
        yield (
            f"answers of {tokens:.0f} tokens came in {reads:.0f} large read(s), so something, often a proxy, "
            "buffers the stream and TTFT and ITL are not the engine's; measure the engine directly"
        )


def _warnings(point: Point) -> Iterator[str]:
    if point.window and not point.window.steady:
        yield "too short for a steady window: throughput runs from the first start to the last completion"
    if point.repeated_prompts:
        rate = point.cache_hit_rate
        yield (
            f"{point.repeated_prompts} of {point.ok + point.failed} requests repeated an earlier prompt, which "
            f"a prefix cache answers faster (hit rate: {'not reported' if rate is None else f'{rate:.0%}'}); "
            "give more prompts or fewer requests"
        )
