"""AIPerf's profile_export.jsonl, which has a line for each request, and the summary beside it."""

import json
from array import array
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from labctl.analysis.imports import summaries
from labctl.analysis.imports.imported_point import (
    NOT_STREAMED,
    RAMP_WARNING,
    ImportedPoint,
    UnreadPoint,
    UnsupportedError,
    error_text,
    measured_rate,
    most_in_flight,
    unread_points,
)
from labctl.core.records import Record
from labctl.core.request_kinds import DEFAULT_KIND
from labctl.core.results import Load, Summary
from labctl.measure.loadgen.exchange import FinishedRequest

_SUMMARY_SUFFIX = "_aiperf.json"
_LEVELS = {"mean": "avg", "p50": "p50", "p90": "p90", "p95": "p95", "p99": "p99", "max": "max"}
_MS_PER_UNIT = {"ns": 1e-6, "us": 1e-3, "ms": 1, "sec": 1000}


class _AiperfSettings(NamedTuple):
    model: str
    rate: float | None
    concurrency: int | None
    requests: int | None
    is_scheduled: bool
    is_ramped: bool
    prompts: str | None
    # For the input and for the output: a mean, and perhaps a standard deviation.
    lengths: tuple[Any, Any]


def recognises(file: Path, head: bytes) -> bool:
    if file.name.endswith(_SUMMARY_SUFFIX):  # It is read alone only if there are no records.
        return not file.with_name(file.name.removesuffix(_SUMMARY_SUFFIX) + ".jsonl").exists()
    is_export = file.name == "profile_export.jsonl" or (b'"session_num"' in head and b'"metrics"' in head)
    return is_export and file.suffix == ".jsonl" and not file.name.endswith("_raw.jsonl")


def points(file: Path) -> list[UnreadPoint]:
    return unread_points(file, [partial(_read, file)])


def _read(file: Path) -> ImportedPoint:
    has_records = file.suffix == ".jsonl"
    summary_file = file.with_name(file.stem + _SUMMARY_SUFFIX) if has_records else file
    if not summary_file.exists():
        raise UnsupportedError(f"{summary_file.name} is not beside it, so its model and load are unknown")
    summary = json.loads(summary_file.read_bytes())
    config = summary["input_config"]
    settings = _phase_settings(config) if "phases" in config else _loadgen_settings(config)
    if not config["endpoint"].get("streaming"):
        raise UnsupportedError(NOT_STREAMED)
    imported = _from_records(file, settings) if has_records else _from_summary(summary, settings)
    imported.spec |= {"endpoint": config["endpoint"].get("type", DEFAULT_KIND.name), "prompts": settings.prompts}
    for side, length in zip(("input", "output"), settings.lengths, strict=True):
        if isinstance(length, dict) and length.get("mean"):
            imported.spec |= {f"{side}_tokens": round(length["mean"]), f"{side}_stddev": length.get("stddev", 0)}
    imported.note_concurrency_limit(settings.concurrency)
    if settings.is_ramped:
        imported.warnings.append(RAMP_WARNING)
    return imported


def _phase_settings(config: dict[str, Any]) -> _AiperfSettings:
    """The newer layout, with a list of phases."""
    phases = [
        phase
        for phase in config["phases"]
        if phase.get("kind", phase.get("name")) != "warmup" and not phase.get("exclude_from_results")
    ]
    if len(phases) != 1:
        raise UnsupportedError(f"it has {len(phases)} measured phases, so it has no single load")
    phase, dataset = phases[0], config["datasets"][0]
    lengths = dataset.get("prompts", {})
    return _AiperfSettings(
        model=config["models"]["items"][0]["name"],
        rate=phase.get("rate"),
        concurrency=phase.get("concurrency"),
        requests=None if phase.get("duration") else phase.get("requests"),
        is_scheduled=phase["type"] != "concurrency",
        is_ramped=bool(phase.get("rate_ramp") or phase.get("concurrency_ramp")),
        prompts=dataset.get("path") or dataset.get("dataset"),
        lengths=(lengths.get("isl"), lengths.get("osl")),
    )


def _loadgen_settings(config: dict[str, Any]) -> _AiperfSettings:
    """The older layout. Options that were left at their defaults are missing."""
    load, inputs = config.get("loadgen", {}), config.get("input", {})
    lengths = inputs.get("prompt", {})
    return _AiperfSettings(
        model=config["endpoint"]["model_names"][0],
        rate=load.get("request_rate") or load.get("user_centric_rate"),
        concurrency=load.get("concurrency"),
        requests=None if load.get("benchmark_duration") else load.get("request_count"),
        is_scheduled=bool(inputs.get("fixed_schedule")),
        is_ramped=bool(load.get("request_rate_ramp_duration") or load.get("concurrency_ramp_duration")),
        prompts=inputs.get("file") or inputs.get("public_dataset"),
        lengths=(lengths.get("input_tokens"), lengths.get("output_tokens")),
    )


def _load(settings: _AiperfSettings, sent_s: list[float]) -> Load:
    if not (settings.rate or settings.is_scheduled):
        return Load(concurrency=int(settings.concurrency or 1))
    if not (settings.rate or sent_s):
        raise UnsupportedError("it replayed a schedule, and without profile_export.jsonl its rate is unknown")
    return Load(rate=float(settings.rate or measured_rate(sent_s)))


def _from_records(file: Path, settings: _AiperfSettings) -> ImportedPoint:
    with file.open("rb") as opened:
        every_line = map(json.loads, filter(bytes.strip, opened))
        lines = [line for line in every_line if line["metadata"]["benchmark_phase"] == "profiling"]
    if len(lines) < (expected := settings.requests or 1):
        raise UnsupportedError(f"it holds only {len(lines)} of its {expected} requests")
    origin_ns = min(line["metadata"]["request_start_ns"] for line in lines)
    requests = [FinishedRequest(_record(line, origin_ns)) for line in lines]
    records = [each.record for each in requests]
    if settings.prompts and not settings.concurrency and most_in_flight(records) > 1:
        settings = settings._replace(is_scheduled=True)  # It follows a trace's timestamps without being told to.
    return ImportedPoint(
        settings.model, _load(settings, [record.start_s for record in records]), origin_ns / 1e9, requests
    )


def _from_summary(summary: dict[str, Any], settings: _AiperfSettings) -> ImportedPoint:
    metrics = summary.get("records") or summary  # 0.1 nests them, and has another name for TTFT.
    metrics.setdefault("time_to_first_token", metrics.get("ttft"))

    def figures(name: str, is_time: bool = False) -> Summary:
        if not (metric := metrics.get(name)):
            return Summary()
        scale = _MS_PER_UNIT[metric["unit"]] if is_time else 1
        return Summary(**{ours: metric[key] * scale for ours, key in _LEVELS.items() if metric.get(key) is not None})

    failed = sum(error["count"] for error in summary.get("error_summary") or ())
    point = summaries.empty_point(_load(settings, []), round(figures("request_count").mean or 0), failed)
    # AIPerf's inter-token latency is a mean for each request, which is TPOT.
    names = ("time_to_first_token", "inter_token_latency", "inter_chunk_latency", "request_latency")
    point.ttft_ms, point.tpot_ms, point.itl_ms, point.e2e_ms = (figures(name, is_time=True) for name in names)
    point.input_tokens, point.output_tokens = figures("input_sequence_length"), figures("output_sequence_length")
    duration_s = point.ok / metrics["request_throughput"]["avg"] if point.ok else 0
    started_s = datetime.fromisoformat(summary["start_time"]).timestamp()
    imported = ImportedPoint(settings.model, point.load, started_s, summary=summaries.completed(point, duration_s))
    imported.notes.append("AIPerf's summary has no time zone, so the start times assume that of the importing machine.")
    return imported


def _record(line: dict[str, Any], origin_ns: int) -> Record:
    metadata, values = line["metadata"], {name: metric["value"] for name, metric in line["metrics"].items()}
    start_s, end_s = ((metadata[f"request_{edge}_ns"] - origin_ns) / 1e9 for edge in ("start", "end"))
    record = Record(
        conversation=metadata["session_num"], turn=metadata.get("turn_index") or 0, start_s=start_s, end_s=end_s
    )
    if (error := line.get("error")) or "time_to_first_token" not in values:
        code = (error or {}).get("code") or 0
        record.cause = f"http_{code}" if code >= 300 else "stream_error"
        record.message = error_text((error or {}).get("message"))
        return record
    record.first_s = start_s + values["time_to_first_token"] / 1000
    record.last_s = start_s + values["request_latency"] / 1000
    record.gaps_s = array("f", (gap_ms / 1000 for gap_ms in values.get("inter_chunk_latency", ()))).tobytes()
    record.tokens_from = "usage" if "usage_completion_tokens" in values else "tokenizer"
    record.input_tokens = values.get("usage_prompt_tokens", values.get("input_sequence_length"))
    record.output_tokens = values.get("usage_completion_tokens", values.get("output_sequence_length"))
    return record
