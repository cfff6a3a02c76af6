"""The JSON that `vllm bench serve` and benchmark_serving.py write with --save-result or --append-result."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, timezone
from functools import partial
from pathlib import Path

from labctl.analysis.imports import bench_serving
from labctl.analysis.imports.imported_point import ImportedPoint, UnreadPoint, UnsupportedError

_DATE = "%Y%m%d-%H%M%S"
# Time zones are whole quarter hours from UTC, and the file is written within seconds of its date.
_ZONE_STEP_S, _FARTHEST_ZONE_S, _WRITING_S = 900, 14 * 3600, 10


def recognises(file: Path, head: bytes) -> bool:
    """A file with a JSON list is not read. It only repeats other files' results, as a sweep's summary.json does."""
    return head.startswith(b"{") and b'"model_id"' in head and b'"num_prompts"' in head


def points(file: Path) -> Iterator[UnreadPoint]:
    texts = bench_serving.split_results(file)
    return bench_serving.points(texts, partial(_read, zone=_time_zone(file, texts[-1])))


def _time_zone(file: Path, last_result: str) -> timezone | None:
    """The dates are local time. Unless the file was copied since, its modification time shows the zone."""
    if not (date := re.search(r'"date":\s*"(\d{8}-\d{6})"', last_result)):
        return None
    ahead_s = datetime.strptime(date[1], _DATE).replace(tzinfo=UTC).timestamp() - file.stat().st_mtime
    offset_s = round(ahead_s / _ZONE_STEP_S) * _ZONE_STEP_S
    is_zone = abs(offset_s) <= _FARTHEST_ZONE_S and abs(ahead_s - offset_s) <= _WRITING_S
    return timezone(timedelta(seconds=offset_s)) if is_zone else None


def _read(result: bench_serving.Result, zone: timezone | None) -> ImportedPoint:
    if result.get("ramp_up_strategy"):
        raise UnsupportedError("its rate was ramped up, so it has no single load; run the tool once for each rate")
    if "total_output_tokens" not in result and "total_input_tokens" in result:
        raise UnsupportedError("it measured an endpoint that generates no text")
    ended = datetime.strptime(result["date"], _DATE).replace(tzinfo=zone)
    imported = bench_serving.read_result(
        result, result["model_id"], int(result["num_prompts"]), ended.timestamp(), "e2el"
    )
    if not zone:
        imported.notes.append("vLLM records no time zone, so the start times assume that of the importing machine.")
    # vLLM's burstiness is the shape of a gamma distribution; labctl's is the coefficient of variation.
    if imported.load.rate and (variation := float(result.get("burstiness") or 1) ** -0.5) > 1:
        imported.spec |= {"arrivals": "bursty", "burstiness": round(variation, 2)}
    elif imported.load.rate and not variation:
        imported.spec["arrivals"] = "constant"
    return imported
