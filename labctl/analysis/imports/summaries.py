"""Points made from a tool's own figures, for files that do not say when each request was sent."""

import math

import msgspec

from labctl.core.results import Load, Point, Summary

# The wait must grow by both this time and this share of the sending time. 5% is what an overload of 10% gives.
_QUEUE_S, _QUEUE_SHARE = 1.0, 0.05
# In chat data sets the longest answer is up to about this many times the mean.
_LONGEST_TO_MEAN = 5


def empty_point(load: Load, ok: int, failed: int) -> Point:
    return Point(
        load=load,
        ok=ok,
        failed=failed,
        saturated=False,
        ttft_ms=Summary(),
        tpot_ms=Summary(),
        itl_ms=Summary(),
        e2e_ms=Summary(),
        input_tokens=Summary(),
        output_tokens=Summary(),
        client_lag_ms=Summary(),
    )


def completed(point: Point, duration_s: float) -> Point:
    """Adds the throughput and the verdict to a point that has its counts, latencies and lengths."""
    if not point.ok:  # The tools write latencies of 0 then.
        point = msgspec.structs.replace(empty_point(point.load, 0, point.failed), failures=point.failures)
        point.problems = ["no request succeeded"]
    else:
        point.requests_per_s = point.ok / duration_s
        if point.output_tokens.mean:
            point.output_tokens_per_s = point.output_tokens.mean * point.requests_per_s
        point.saturated = _queue_grew(point, duration_s)
        point.warnings = [
            "the throughput is the tool's average over the whole run, including ramp-up and drain, so the steady "
            "throughput is higher and the cost lower; the file does not say when each request was sent"
        ]
        if point.load.rate and not point.saturated and _answer_s(point) > (point.ok + point.failed) / point.load.rate:
            point.warnings.append(
                "one answer took longer than sending all the requests, so the run is too short to show whether the "
                "server keeps up with this rate; run the tool with more requests"
            )
    # The round trip checks the types of the file's values, so that the manifest can be read back.
    return msgspec.json.decode(msgspec.json.encode(point), type=Point, strict=False)


def _answer_s(point: Point) -> float:
    """How long a typical request took."""
    if point.tpot_ms.mean is None:
        return (point.e2e_ms.p50 or 0) / 1000
    return ((point.ttft_ms.p50 or 0) + point.tpot_ms.mean * ((point.output_tokens.mean or 1) - 1)) / 1000


def _queue_grew(point: Point, duration_s: float) -> bool:
    """A healthy run lasts for the sending time plus one answer, so its average throughput is below its rate too.

    A growing queue has two signs: the run lasts longer than that, and the slowest requests wait far longer than the
    median one for their first token. The first sign alone is enough if no answer is long enough to explain it.
    """
    if not point.load.rate:
        return False
    count, ttft = point.ok + point.failed, point.ttft_ms
    sending_s = count / point.load.rate
    overrun_s = duration_s - sending_s - _answer_s(point)
    # While a queue grows evenly, the longest wait is twice the median.
    longest_wait_ms = ttft.p99 or ttft.p95 or ttft.p90 or 2 * (ttft.p50 or 0)
    if min(overrun_s, (longest_wait_ms - (ttft.p50 or 0)) / 1000) > max(_QUEUE_S, _QUEUE_SHARE * sending_s):
        return True
    chance_s = 3 * math.sqrt(count) / point.load.rate  # Three standard deviations of a Poisson sending time.
    longest_s = max((point.e2e_ms.p99 or 0) / 1000, _LONGEST_TO_MEAN * _answer_s(point))
    return duration_s > sending_s * (1 + _QUEUE_SHARE) + chance_s + longest_s
