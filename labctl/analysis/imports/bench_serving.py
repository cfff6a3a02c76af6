"""The code that is shared by the readers of vLLM's and SGLang's benchmarks, whose results are very similar."""

import hashlib
import json
import math
import re
from array import array
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from labctl.analysis.imports import summaries
from labctl.analysis.imports.imported_point import ImportedPoint, UnreadPoint, source_name
from labctl.core.records import Record
from labctl.core.redaction import clean
from labctl.core.request_kinds import kind_named_in
from labctl.core.results import Load, Summary
from labctl.measure.loadgen.exchange import FinishedRequest
from labctl.metrics import point_summary
from labctl.metrics.columns import RecordColumns

Result = dict[str, Any]

_LEVELS = {"mean": "mean", "p50": "median", "p90": "p90", "p95": "p95", "p99": "p99"}
_PER_REQUEST = ("ttfts", "itls", "input_lens", "output_lens", "errors")


def split_results(file: Path) -> list[str]:
    """Returns the text of each result. Each begins at the start of a line, even if the file was reformatted."""
    return [text.strip() for text in re.split(r"\n(?=\{)", file.read_text(encoding="utf-8")) if text.strip()]


def points(texts: list[str], read: Callable[[Result], ImportedPoint]) -> Iterator[UnreadPoint]:
    """Each point is identified by its own text, which stays the same when more results are appended."""
    for text in texts:
        yield UnreadPoint(source_name(hashlib.sha256(text.encode()).hexdigest()), partial(_parse, text, read))


def _parse(text: str, read: Callable[[Result], ImportedPoint]) -> ImportedPoint:
    return read(json.loads(text))


def read_result(result: Result, model: str | None, count: int, ended_s: float, e2e_name: str) -> ImportedPoint:
    """`count` is the number of requests sent, and `e2e_name` the tool's name for end-to-end latency."""
    rate, limit = float(result["request_rate"] or math.inf), result.get("max_concurrency")
    load = Load(rate=rate) if math.isfinite(rate) else Load(concurrency=int(min(limit or count, count)))
    imported = ImportedPoint(model, load, ended_s - result["duration"])
    imported.spec["endpoint"] = kind_named_in(result.get("backend", "")).name

    is_detailed = all(name in result for name in _PER_REQUEST)
    starts_s = result.get("start_times") or [0.0] * count
    rows = zip(starts_s, *(result[name] for name in _PER_REQUEST), strict=True) if is_detailed else ()
    records = [_record(*row) for row in rows]
    if records and "start_times" in result:
        imported.requests = [FinishedRequest(record) for record in records]
    imported.note_concurrency_limit(limit)
    if imported.requests:
        return imported

    ok = result["completed"]
    point = summaries.empty_point(load, ok, count - ok)
    if records:  # Without the send times they give latencies, but no steady window.
        timed = point_summary.summarise(RecordColumns(records), Load(concurrency=count))
        point.ttft_ms, point.tpot_ms, point.itl_ms = timed.ttft_ms, timed.tpot_ms, timed.itl_ms
        point.e2e_ms, point.failures, point.unsupported = timed.e2e_ms, timed.failures, timed.unsupported
        point.intervals = {name: ends for name, ends in timed.intervals.items() if "_ms." in name}
    else:
        point.ttft_ms, point.tpot_ms, point.itl_ms, point.e2e_ms = (
            Summary(**{level: result.get(f"{word}_{name}_ms") for level, word in _LEVELS.items()})
            for name in ("ttft", "tpot", "itl", e2e_name)
        )
    if ok:
        point.input_tokens = Summary(result["total_input_tokens"] / ok)
        point.output_tokens = Summary(result["total_output_tokens"] / ok)
    imported.summary = summaries.completed(point, result["duration"])
    return imported


def _record(start_s: float, ttft_s: float, gaps_s: list[float], inputs: int, outputs: int, error: str) -> Record:
    if error or not outputs:
        message = clean(error or "").strip()[-500:] or "no text came"  # A traceback ends with its cause.
        return Record(start_s=start_s, end_s=start_s, cause="error", message=message)
    gaps_s = gaps_s[: outputs - 1]  # vLLM also times the last chunk, which holds no text.
    last_s = start_s + ttft_s + sum(gaps_s)
    return Record(
        start_s=start_s,
        first_s=start_s + ttft_s,
        last_s=last_s,
        end_s=last_s,
        gaps_s=array("f", gaps_s).tobytes(),
        input_tokens=inputs,
        output_tokens=outputs,
        tokens_from="usage",
    )
