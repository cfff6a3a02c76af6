"""The engine's own latencies over a point, and whether the client saw much longer ones.

vLLM has two processes. The core schedules requests and runs the model. The front end speaks HTTP, and turns text into
tokens and back. The core measures the queue, prefill and decode times and the TPOT, so these stay true when the front
end falls behind. The front end measures the TTFT and the end-to-end latency, so those hide part of its own delay.
SGLang and NIM 1 measure everything in the front end, where only the delay of a router or a proxy shows.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from labctl.core.results import Load
from labctl.metrics.columns import Floats, RecordColumns, known

_HISTOGRAMS = ("e2e", "ttft", "tpot", "queue", "prefill", "decode")
COUNTERS = tuple(f"engine_{name}_{part}" for name in _HISTOGRAMS for part in ("sum_s", "count"))

# The engine's means are those of the point's requests if the two counts differ by at most this share.
_COUNT_TOLERANCE = 0.02
# With fewer requests, a single pause of the client or the engine could decide the comparison.
FEWEST_REQUESTS = 20
# A delay matters when it is over this time for the mean request, and over this share of the figure.
_MIN_DELAY_S = 0.05
_MIN_DELAY_SHARE = 0.10


class LatencyGap(NamedTuple):
    """A mean latency that was much longer at the client than in the engine."""

    metric: str
    client_s: float
    engine_s: float


def matching_start_s(counts: Sequence[tuple[float, float]], columns: RecordColumns) -> float | None:
    """The time of the first reading after which the engine finished the point's requests and no others.

    `counts` are the times and values of its count of finished requests. The first reading fits, unless it was missed
    or requests from before the point were still running, as they are with conversations.
    """
    for time_s, count in counts:
        later = np.count_nonzero(columns.ok & (columns.end_s > time_s))
        if not later or 2 * later < columns.ok.sum():
            break
        if _counts_match(counts[-1][1] - count, int(later)):
            return time_s
    return None


def means_s(growth: Mapping[str, float], columns: RecordColumns) -> dict[str, float]:
    """Returns the mean of each histogram that counted exactly the point's requests.

    `growth` holds the increase of each of `COUNTERS`.
    """
    ok, with_tpot = int(columns.ok.sum()), len(known(columns.tpot_s))
    means = {}
    for name in _HISTOGRAMS:
        total_s, count = growth.get(f"engine_{name}_sum_s"), growth.get(f"engine_{name}_count")
        if total_s is None or not count:
            continue
        if name != "tpot":
            if _counts_match(count, ok):
                means[name] = total_s / count
        # An answer of one token has no TPOT. SGLang leaves it out, and vLLM counts it as 0.
        elif with_tpot and (_counts_match(count, with_tpot) or _counts_match(count, ok)):
            one_token = int(np.count_nonzero(columns.output_tokens == 1))
            counted = min(count, count - one_token, key=lambda each: abs(each - with_tpot))
            means[name] = total_s / max(counted, 1)
    return means


def find_gap(
    engine_s: Mapping[str, float], columns: RecordColumns, load: Load, remote: bool = False
) -> LatencyGap | None:
    """Compares the client's latencies with `engine_s`, from `means_s`. It ignores constant network delay."""
    in_core = {"queue", "prefill", "decode"} <= engine_s.keys()
    if columns.ok.sum() < FEWEST_REQUESTS or not (in_core or {"ttft", "e2e"} <= engine_s.keys()):
        return None
    engine_ttft_s = engine_s["queue"] + engine_s["prefill"] if in_core else engine_s["ttft"]
    engine_e2e_s = engine_ttft_s + engine_s["decode"] if in_core else engine_s["e2e"]

    # The client's own delays have a check of their own.
    client_lag_s = columns.of_ok("read_lag_s") + (0 if load.concurrency else columns.of_ok("send_lag_s"))
    ttft_s, e2e_s = columns.first_output_s - client_lag_s, columns.e2e_s - client_lag_s
    # Tokens that the server does not stream move time between TTFT and TPOT, but add none to the whole request.
    outside_s = _mean(e2e_s) - engine_e2e_s

    if "tpot" in engine_s:
        tpot_s = _mean(columns.tpot_s)
        extra_s = tpot_s - engine_s["tpot"]
        delay_s = min(extra_s * _mean(columns.output_tokens - 1), outside_s)
        if extra_s > _MIN_DELAY_SHARE * engine_s["tpot"] and delay_s > _MIN_DELAY_S:
            return LatencyGap("TPOT", tpot_s, engine_s["tpot"])

    # No constant delay can be longer than the fastest request's TTFT. To a remote server, a request that opens a
    # connection takes two more round trips, for TCP and TLS.
    constant_delay_s = float(np.nanmin(ttft_s)) * (3 if remote else 1)
    constant_delay_s += _step_s(engine_s["prefill"], columns) if in_core else 0
    delay_s = min(_mean(ttft_s) - engine_ttft_s, outside_s) - constant_delay_s
    # Streams and traces send bursts, which would wait in the engine's queue if they did not wait in front of it.
    # There the delay matters only when it keeps the engine short of work.
    if delay_s > max(_MIN_DELAY_S, _MIN_DELAY_SHARE * _mean(ttft_s if load.rate else e2e_s)):
        return LatencyGap("TTFT" if len(known(columns.ttft_s)) else "e2e", _mean(columns.first_output_s), engine_ttft_s)
    return None


def _step_s(prefill_s: float, columns: RecordColumns) -> float:
    """A high estimate of the engine step that is running when a request arrives. vLLM's queue time starts after it.

    A request is more likely to arrive during a long step than a short one, so the means are weighted by length.
    """
    tokens = known(columns.of_ok("input_tokens"))
    of_prefill_s = prefill_s * (_weighted_mean(tokens) / tokens.mean() if tokens.sum() else 1)
    return max(float(of_prefill_s), _weighted_mean(columns.itl_s.astype(np.float64)))


def _weighted_mean(values: Floats) -> float:
    return float(np.average(values, weights=values)) if values.sum() > 0 else 0


def _mean(values: Floats) -> float:
    return float(np.nanmean(values))


def _counts_match(count: float, expected: int) -> bool:
    return abs(count - expected) <= _COUNT_TOLERANCE * expected
