"""AIPerf's profile_export.jsonl, which has a line for each request."""

import json
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from labctl.adapters.imports.found import Found
from labctl.adapters.loadgen.exchange import Finished
from labctl.core.records import Record
from labctl.core.results import Load


def read(path: Path) -> Iterator[Found]:
    if not (summary := path.with_name(f"{path.stem}_aiperf.json")).exists():
        raise ValueError(f"{summary.name} is not beside it, so its model and load are unknown")
    config = json.loads(summary.read_bytes())["input_config"]
    if not config["endpoint"].get("streaming"):
        raise ValueError("it was measured without --streaming, and so holds no TTFT")
    with path.open("rb") as file:
        lines = [
            line
            for line in map(json.loads, filter(bytes.strip, file))
            if line["metadata"]["benchmark_phase"] == "profiling"
        ]
    origin_ns = min(line["metadata"]["request_start_ns"] for line in lines)
    requests = [Finished(_record(line, origin_ns)) for line in lines]
    phase = next(phase for phase in config["phases"] if phase.get("kind", "profiling") == "profiling")
    if phase.get("requests", 0) > len(lines):
        raise ValueError(f"it holds only {len(lines)} of its {phase['requests']} requests")
    if phase["type"] == "concurrency":
        load = Load(concurrency=phase.get("concurrency", 1))
    else:
        offered = (len(lines) - 1) / (max(each.record.start_s for each in requests) or 1)
        load = Load(rate=phase.get("rate") or float(f"{offered:.3g}"))
    found = Found("aiperf", config["models"]["items"][0]["name"], load, origin_ns / 1e9, requests)
    lengths = config["datasets"][0].get("prompts", {})
    for side, name in (("input", "isl"), ("output", "osl")):
        if isinstance(length := lengths.get(name), dict):
            found.spec |= {f"{side}_tokens": round(length["mean"]), f"{side}_stddev": length.get("stddev", 0)}
    found.spec |= {"endpoint": config["endpoint"]["type"], "prompts": config["datasets"][0].get("path")}
    yield found


def _record(line: dict[str, Any], origin_ns: int) -> Record:
    metadata, values = line["metadata"], {name: metric["value"] for name, metric in line["metrics"].items()}
    start_s, end_s = ((metadata[f"request_{edge}_ns"] - origin_ns) / 1e9 for edge in ("start", "end"))
    record = Record(
        conversation=metadata["session_num"], turn=metadata.get("turn_index", 0), start_s=start_s, end_s=end_s
    )
    if (error := line.get("error")) or "time_to_first_token" not in values:
        code = (error or {}).get("code") or 0
        record.cause = f"http_{code}" if code >= 300 else "stream_error"
        record.message = (error or {}).get("message", "no text came")[:500]
        return record
    record.first_s = start_s + values["time_to_first_token"] / 1000
    record.last_s = start_s + values["request_latency"] / 1000
    record.gaps_s = array("f", (gap_ms / 1000 for gap_ms in values.get("inter_chunk_latency", ()))).tobytes()
    record.tokens_from = "usage" if "usage_completion_tokens" in values else "tokenizer"
    record.input_tokens = values.get("usage_prompt_tokens", values.get("input_sequence_length"))
    record.output_tokens = values.get("usage_completion_tokens", values.get("output_sequence_length"))
    return record
