"""Computes a point's figures from its records. docs/metrics.md defines each of them."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from labctl.core.point_figures import tokens_per_s
from labctl.core.results import Failures, Load, Point, Summary
from labctl.metrics import intervals, throughput
from labctl.metrics.columns import Flags, Floats, RecordColumns, Timings, known

_LEVELS = {"p50": 0.5, "p90": 0.9, "p95": 0.95, "p99": 0.99}


def summarise(
    columns: RecordColumns,
    load: Load,
    slo_s: Mapping[str, float] | None = None,
    percentile: float = 95,
    price_per_hour: float | None = None,
) -> Point:
    """Computes the point's figures. `validity.judge` then decides whether they can be trusted."""
    sources = {record.tokens_from for record in columns.successes if record.tokens_from}
    point = Point(
        load=load,
        ok=int(columns.ok.sum()),
        failed=int((~columns.ok).sum()),
        saturated=not load.concurrency and throughput.queue_grew(columns),
        ttft_ms=_summary(known(columns.ttft_s), 1000),
        ttfat_ms=_summary(known(columns.ttfat_s), 1000),
        tpot_ms=_summary(known(columns.tpot_s), 1000),
        itl_ms=_summary(columns.itl_s, 1000),
        e2e_ms=_summary(known(columns.e2e_s), 1000),
        input_tokens=_summary(known(columns.of_ok("input_tokens"))),
        output_tokens=_summary(known(columns.output_tokens)),
        input_tokens_by_turn=_input_tokens_by_turn(columns),
        client_lag_ms=_summary(columns["send_lag_s"] + columns["read_lag_s"], 1000),
        failures=_failures(columns),
        tokens_from=" and ".join(sorted(sources)) or None,
        cache_hit_rate=_cache_hit_rate(columns),
        repeated_prompts=sum(record.repeated_prompt for record in columns.records),
        texts_per_request=columns.records[0].texts if columns.records else None,
        image_tokens=columns.records[0].image_tokens if columns.records else None,
        answer_outcomes=dict(Counter(each.answer_outcome for each in columns.successes if each.answer_outcome)),
        acceptance_rate=_acceptance_rate(columns),
    )
    if len(columns) > 1 and (span_s := columns.start_s[-1] - columns.start_s[0]) and not load.concurrency:
        point.offered_per_s = (len(columns) - 1) / float(span_s)
    for name, values_s in columns.latencies_s.items():
        _add_intervals(point, f"{name}_ms", (known(values_s) * 1000).round(6))
    point.unsupported += [
        f"itl_ms.{name}" for name, level in _LEVELS.items() if intervals.ALPHA < level ** len(columns.itl_s) < 1
    ]

    if point.ok:
        _add_rates(point, columns)
    if slo_s and len(columns):
        apply_slo(point, columns, slo_s, percentile)
    apply_price(point, price_per_hour)
    return point


def apply_slo(point: Point, timings: Timings, slo_s: Mapping[str, float], percentile: float) -> None:
    """Sets the point's SLO attainment and goodput. It leaves `slo_met` None if the records cannot decide it."""
    if point.ok and not all(_has_latency(timings, name) for name in slo_s):
        # Such records can prove a miss but not a pass. Those of another tool or an earlier release do not say when the
        # answer began, but it was not before the first token.
        limits_s = {**slo_s, "ttft": min(slo_s.get("ttfat", np.inf), slo_s.get("ttft", np.inf))}
        point.slo_met = None if _reaches_percentile(requests_within_slo(timings, limits_s), percentile) else False
        return
    good = requests_within_slo(timings, slo_s)
    point.slo_attainment, point.slo_met = float(good.mean()), _reaches_percentile(good, percentile)
    point.intervals["slo_attainment"] = intervals.of_share(good)
    if point.window and point.window.steady:
        goodput = throughput.per_s(timings, point.window, good.astype(np.float64))
        point.goodput_per_s, point.intervals["goodput_per_s"] = goodput


def _has_latency(timings: Timings, name: str) -> bool:
    # Any streamed answer can be judged by a limit on TPOT, even one of a single token.
    return bool(len(known(timings.latency_s("ttft" if name == "tpot" else name))))


def requests_within_slo(timings: Timings, slo_s: Mapping[str, float]) -> Flags:
    # An answer of one token has no TPOT (NaN), and so cannot miss that limit.
    missed: Flags = np.any([timings.latency_s(name) > limit for name, limit in slo_s.items()], axis=0)
    return timings.ok & ~missed


def _reaches_percentile(good: Flags, percentile: float) -> bool:
    return bool(100 * good.sum() >= percentile * len(good) - 1e-9)


def slo_met_by_summary(point: Point, slo_s: Mapping[str, float], percentile: float) -> bool | None:
    """Judges a point that has no records by its percentiles. Returns None if they prove neither a pass nor a miss."""
    if not point.ok:
        return False if point.failed else None
    failed = point.failed / (point.ok + point.failed)
    allowed = (1 - percentile / 100 - failed) / (1 - failed)  # The share of the successes that may be too slow.
    max_share_over = 0.0
    for name, limit_s in slo_s.items():
        shares_over = [1.0]
        for level_name, level in (_LEVELS | {"max": 1.0}).items():
            if (value_ms := point.figure(f"{name}_ms.{level_name}")) is None:
                continue
            if value_ms <= limit_s * 1000:
                shares_over.append(1 - level)
            elif 1 - level >= allowed - 1e-9:
                return False
        max_share_over += min(shares_over)  # At worst, different requests miss each limit.
    if allowed < -1e-9:
        return False
    return True if max_share_over <= allowed + 1e-9 else None


def apply_price(point: Point, price_per_hour: float | None) -> None:
    if price_per_hour and (throughput_per_s := tokens_per_s(point)):
        point.cost_per_mtok = price_per_hour / 3600 / throughput_per_s * 1e6


def _summary(values: NDArray[np.floating], scale: float = 1) -> Summary:
    if not len(values):
        return Summary()
    figures = [values.mean(dtype=np.float64), *np.quantile(values, [*_LEVELS.values(), 1])]
    return Summary(*(float(figure) * scale for figure in figures))


def _add_intervals(point: Point, metric: str, values: Floats) -> None:
    if not len(values):
        return
    point.intervals[f"{metric}.mean"] = intervals.of_mean(values)
    for name, level in _LEVELS.items():
        point.intervals[f"{metric}.{name}"] = interval = intervals.of_quantile(values, level)
        if None in interval:
            point.unsupported.append(f"{metric}.{name}")


def _add_rates(point: Point, columns: RecordColumns) -> None:
    point.window = window = throughput.steady_window(columns, point.load, point.saturated)
    if not window.steady:  # Ramp-up and drain alone would give a throughput that is too low.
        return
    point.requests_per_s, point.intervals["requests_per_s"] = throughput.per_s(columns, window, np.ones(len(columns)))
    if len(known(columns.output_tokens)) == point.ok:
        rate = throughput.per_s(columns, window, columns.output_tokens)
        point.output_tokens_per_s, point.intervals["output_tokens_per_s"] = rate
    if point.texts_per_request:
        point.texts_per_s, point.intervals["texts_per_s"] = throughput.per_s(columns, window, columns["texts"])
        if len(known(input_tokens := columns.of_ok("input_tokens"))) == point.ok:
            rate = throughput.per_s(columns, window, input_tokens)
            point.input_tokens_per_s, point.intervals["input_tokens_per_s"] = rate


def _input_tokens_by_turn(columns: RecordColumns) -> list[float]:
    turn = columns["turn"]
    if not turn.any():
        return []
    inputs = columns.of_ok("input_tokens")
    by_turn = (known(inputs[turn == each]) for each in np.unique(turn))
    return [float(each.mean()) for each in by_turn if len(each)]


def _failures(columns: RecordColumns) -> dict[str, Failures]:
    failures: dict[str, Failures] = {}
    for record in columns.records:
        if record.cause:
            failures.setdefault(record.cause, Failures(0, record.message or "")).count += 1
    return failures


def _cache_hit_rate(columns: RecordColumns) -> float | None:
    cached = columns.of_ok("cached_tokens")
    # vLLM omits the field when a request had no cache hit. So if any request reports it, a missing value means 0.
    total = np.nansum(columns.of_ok("input_tokens"))
    return float(np.nansum(cached) / total) if len(known(cached)) and total else None


def _acceptance_rate(columns: RecordColumns) -> float | None:
    proposed = sum(record.draft_tokens or 0 for record in columns.successes)
    return sum(record.accepted_tokens or 0 for record in columns.successes) / proposed if proposed else None
