"""GuideLLM's JSON report, which has had three layouts: 0.1, 0.2 to 0.3, and 0.4 onwards."""

import contextlib
import json
import math
import statistics
from array import array
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from labctl.analysis.imports import summaries
from labctl.analysis.imports.imported_point import (
    NOT_STREAMED,
    RAMP_WARNING,
    ImportedPoint,
    UnreadPoint,
    UnsupportedError,
    error_text,
    most_in_flight,
    rounded_length,
    unread_points,
)
from labctl.core.records import Record
from labctl.core.request_kinds import DEFAULT_KIND, RequestKind, kind_named_in, text_kinds
from labctl.core.results import Load, Point, Summary
from labctl.measure.loadgen.exchange import FinishedRequest

Raw = dict[str, Any]

_MARKERS = (b'"guidellm_version"', b'"generative_benchmark"', b'"decode_times"')


@dataclass
class _GuidellmBenchmark:
    """One benchmark of any layout."""

    model: str
    strategy: Raw
    started_s: float
    kind: RequestKind
    records: list[Record]
    # How many requests were successful, errored and incomplete. The records may be only a sample of them.
    totals: Raw


def recognises(file: Path, head: bytes) -> bool:
    return file.name in ("benchmarks.json", "guidance_report.json") or any(marker in head for marker in _MARKERS)


def points(file: Path) -> list[UnreadPoint]:
    report = json.loads(file.read_bytes())
    benchmarks: list[Raw] = []
    for each in report["benchmarks"]:  # 0.1 has a list of reports, each with its own benchmarks.
        benchmarks += (
            [inner | {"args": each["args"]} for inner in each["benchmarks"]] if "benchmarks" in each else [each]
        )
    if not benchmarks:
        raise UnsupportedError("it holds no benchmarks")
    overrides = report.get("config", {}).get("benchmarks") or ()
    has_one_workload = not any(key.startswith("data") for override in overrides for key in override or ())
    lengths = _mean_lengths(benchmarks) if has_one_workload else {}
    return unread_points(file, [partial(_read, benchmark, lengths) for benchmark in benchmarks])


def _mean_lengths(benchmarks: list[Raw]) -> dict[str, int]:
    """Averages over the entire sweep, because a slow point sends too few requests to give a reliable mean."""
    records: list[Record] = []
    for raw in benchmarks:
        with contextlib.suppress(UnsupportedError, LookupError, TypeError):  # Reported when that point is read.
            records += _parsed(raw).records
    lengths = {}
    for side in ("input_tokens", "output_tokens"):
        if counts := [count for record in records if (count := getattr(record, side))]:
            lengths[side] = rounded_length(statistics.fmean(counts))
    return lengths


def _read(raw: Raw, lengths: dict[str, int]) -> ImportedPoint:
    benchmark = _parsed(raw)
    strategy, totals = benchmark.strategy, benchmark.totals
    is_sample = len(benchmark.records) < totals["successful"] + totals["errored"]
    if rate := strategy.get("rate"):
        load = Load(rate=float(f"{rate:.4g}"))
    elif strategy["type_"] in ("synchronous", "concurrent"):
        load = Load(concurrency=int(strategy.get("streams", 1)))
    elif strategy["type_"] == "throughput":  # Its limit is often unset or never reached.
        peak = raw["metrics"]["request_concurrency"]["total"]["max"] if is_sample else most_in_flight(benchmark.records)
        cut_off = 0 if is_sample else totals.get("incomplete", 0)
        limit = strategy.get("max_concurrency") or math.inf
        load = Load(concurrency=int(min(limit, max(peak, cut_off, 1))))
    else:
        raise UnsupportedError(f"its strategy, {strategy['type_']}, has no single rate or concurrency")
    imported = ImportedPoint(benchmark.model, load, benchmark.started_s)
    imported.spec = {"endpoint": benchmark.kind.name, **lengths}
    if rate and strategy["type_"] in ("constant", "poisson"):
        imported.spec["arrivals"] = strategy["type_"]
    if is_sample:
        imported.summary = _summary(raw, load, totals)
    else:
        imported.requests = [FinishedRequest(record) for record in benchmark.records]
    if strategy.get("rampup_duration"):
        imported.warnings.append(RAMP_WARNING)
    if totals.get("incomplete", 0) > 0.05 * totals["successful"]:
        imported.warnings.append(
            f"GuideLLM cancelled {totals['incomplete']} unfinished requests when its time ran out; they are not "
            "counted, so the latencies may be too low"
        )
    return imported


def _summary(raw: Raw, load: Load, totals: Raw) -> Point:
    def figures(name: str, scale: float = 1) -> Summary:
        metric = raw["metrics"][name]["successful"]
        tail = (metric["percentiles"][level] for level in ("p90", "p95", "p99"))
        return Summary(*(value * scale for value in (metric["mean"], metric["median"], *tail, metric["max"])))

    point = summaries.empty_point(load, totals["successful"], totals["errored"])
    # GuideLLM's inter-token latency is a mean for each request, which is TPOT. Its own TPOT includes the first token.
    point.ttft_ms, point.tpot_ms = figures("time_to_first_token_ms"), figures("inter_token_latency_ms")
    point.e2e_ms = figures("request_latency", scale=1000)
    point.input_tokens, point.output_tokens = figures("prompt_token_count"), figures("output_token_count")
    return summaries.completed(point, raw["end_time"] - raw["start_time"])


def _parsed(raw: Raw) -> _GuidellmBenchmark:
    if "results" in raw:
        return _from_0_1(raw)
    return _from_0_2(raw) if "worker" in raw else _from_0_4(raw)


def _from_0_1(raw: Raw) -> _GuidellmBenchmark:
    records = []
    for result in raw["results"]:
        start_s, gaps_s, ttft_s = result["start_time"], result["decode_times"]["data"], result["first_token_time"]
        record = Record(start_s=start_s, end_s=result["end_time"])
        first_s = None if ttft_s is None else start_s + ttft_s
        last_s = first_s and first_s + sum(gaps_s)
        _add_outcome(record, None, first_s, last_s, result["prompt_token_count"], result["output_token_count"])
        record.gaps_s, record.tokens_from = array("f", gaps_s).tobytes(), "chunks"
        records.append(record)
    started_s = min(record.start_s for record in records) if records else raw["concurrencies"][0]["time"]
    # Failures have no times.
    records += [
        Record(start_s=started_s, end_s=started_s, cause="error", message=error_text(error["message"]))
        for error in raw["errors"]
    ]
    strategy = {"type_": raw["mode"], "rate": raw["rate"] if raw["mode"] == "asynchronous" else None}
    totals = {"successful": len(raw["results"]), "errored": len(raw["errors"])}
    return _GuidellmBenchmark(raw["args"]["model"], strategy, started_s, DEFAULT_KIND, records, totals)


def _from_0_2(raw: Raw) -> _GuidellmBenchmark:
    strategy, requests = raw["args"]["strategy"], [*raw["requests"]["successful"], *raw["requests"]["errored"]]
    records = []
    for request in requests:
        due_s = request["scheduler_info"]["targeted_start_time"] if strategy.get("rate") else None
        record = _started(due_s, request["start_time"], request["end_time"])
        times_s = request["first_token_time"], request["last_token_time"]
        _add_outcome(record, request.get("error"), *times_s, request["prompt_tokens"], request["output_tokens"])
        records.append(record)
    kind = kind_named_in(" ".join(request["request_type"] for request in requests))
    model = raw["worker"]["backend_model"]
    return _GuidellmBenchmark(model, strategy, raw["start_time"], kind, records, raw["request_totals"])


def _from_0_4(raw: Raw) -> _GuidellmBenchmark:
    strategy, backend = raw["config"]["strategy"], raw["config"]["backend"]
    if backend.get("stream") is False:
        raise UnsupportedError(NOT_STREAMED)
    requests, records = [*raw["requests"]["successful"], *raw["requests"]["errored"]], []
    for request in requests:
        times = request["info"]["timings"]
        sent_s, end_s = times["request_start"] or times["resolve_start"], times["request_end"] or times["resolve_end"]
        if (raw.get("warmup_duration") and end_s < raw["start_time"]) or (
            raw.get("cooldown_duration") and sent_s > raw["end_time"]
        ):
            continue
        record = _started(times["targeted_start"] if strategy.get("rate") else None, sent_s, end_s)
        times_s = times["first_token_iteration"], times["last_token_iteration"]
        _add_outcome(record, request["info"]["error"], *times_s, request["prompt_tokens"], request["output_tokens"])
        records.append(record)
    first = requests[0] if requests else {}
    route = backend.get("request_format") or first.get("request_type")
    arguments = first.get("request_args") or ""
    by_field = (kind for kind in text_kinds() if f'"{kind.prompt_field}":' in arguments)
    kind = kind_named_in(route) if route else next(by_field, DEFAULT_KIND)
    totals = raw["metrics"]["request_totals"]
    return _GuidellmBenchmark(backend["model"], strategy, raw["start_time"], kind, records, totals)


def _started(due_s: float | None, sent_s: float, end_s: float) -> Record:
    """Under a rate a request starts when it was due. An unknown time is None or -1."""
    start_s = min(due_s, sent_s) if due_s and due_s > 0 else sent_s
    return Record(start_s=start_s, end_s=end_s, send_lag_s=sent_s - start_s)


def _add_outcome(
    record: Record, error: str | None, first_s: float | None, last_s: float | None, inputs: int, outputs: int
) -> None:
    if error or not first_s:
        record.cause, record.message = "error", error_text(error)
    else:
        record.first_s, record.last_s, record.tokens_from = first_s, last_s, "usage"
        record.input_tokens, record.output_tokens = inputs, outputs
