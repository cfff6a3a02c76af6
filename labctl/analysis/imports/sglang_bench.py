"""The JSON Lines that SGLang's bench_serving appends to. They hold no dates and no send times."""

import math
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from labctl.analysis.imports import bench_serving
from labctl.analysis.imports.imported_point import ImportedPoint, UnreadPoint, UnsupportedError

# The server's information also holds its API key, so only these are kept, and only when they are not the defaults.
_SETTINGS = {"tp_size": 1, "pp_size": 1, "dp_size": 1, "quantization": None, "kv_cache_dtype": "auto"}


def recognises(file: Path, head: bytes) -> bool:
    return head.startswith(b"{") and all(key in head for key in (b'"backend"', b'"dataset_name"', b'"request_rate"'))


def points(file: Path) -> Iterator[UnreadPoint]:
    return bench_serving.points(bench_serving.split_results(file), partial(_read, file=file))


def _read(result: bench_serving.Result, file: Path) -> ImportedPoint:
    if result["request_rate"] == "trace":
        raise UnsupportedError("it replayed a trace, and does not record the rate")
    server = result.get("server_info") or {}
    count = _requests_sent(result, file)
    model, written_s = server.get("model_path"), file.stat().st_mtime
    imported = bench_serving.read_result(result, model, count or int(result["completed"]), written_s, "e2e_latency")
    imported.started_s = written_s  # The same for every line, which keeps the lines in order.
    imported.notes.append("SGLang records no date, so the start times are the file's modification time.")
    if not count:
        imported.warnings.append(
            "the file counts only the requests that succeeded, so some may have failed; "
            "run the tool with --output-details to record failures"
        )
    if not result["dataset_name"].startswith("random"):
        imported.spec |= {"prompts": result["dataset_name"], "output_tokens": result.get("sharegpt_output_len")}
    imported.engine_settings = {
        name: server[name] for name, default in _SETTINGS.items() if server.get(name, default) != default
    }
    if "tp_size" in server:
        # With data-parallel attention the replicas share the tensor-parallel GPUs.
        sizes = ("tp_size", "pp_size") if server.get("enable_dp_attention") else ("tp_size", "pp_size", "dp_size")
        imported.gpu_count = math.prod(int(server.get(name) or 1) for name in sizes)
    return imported


def _requests_sent(result: bench_serving.Result, file: Path) -> int | None:
    if "errors" in result:
        return len(result["errors"])
    # The default name of the file is BACKEND_MMDD_REQUESTS_....
    named = re.match(rf"{re.escape(result['backend'])}_\d{{4}}_(\d+)_", file.name)
    return int(named[1]) if named and int(named[1]) >= result["completed"] else None
