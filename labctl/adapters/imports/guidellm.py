"""GuideLLM's benchmarks.json. It keeps each request's first and last token, and no gaps between."""

from collections.abc import Iterator
from typing import Any

from labctl.adapters.imports.found import Found
from labctl.adapters.loadgen.exchange import Finished
from labctl.core.records import Record
from labctl.core.results import Load


def read(report: dict[str, Any]) -> Iterator[Found]:
    for benchmark in report["benchmarks"]:
        config, kept = benchmark["config"], benchmark["requests"]
        strategy, backend = config["strategy"], config["backend"]
        if rate := strategy.get("rate"):
            load = Load(rate=float(f"{rate:.4g}"))
        else:
            load = Load(concurrency=strategy.get("streams") or strategy.get("max_concurrency") or 1)
        # Those that it cut off when the time was up are neither successes nor failures.
        requests = [*kept["successful"], *kept["errored"]]
        totals = benchmark["metrics"]["request_totals"]
        if len(requests) < totals["successful"] + totals["errored"]:
            raise ValueError("it keeps only a sample of its requests")
        records = [Finished(_record(each, bool(rate))) for each in requests]
        found = Found("guidellm", backend["model"], load, benchmark["start_time"], records)
        found.spec["endpoint"] = "chat" if "chat" in (backend.get("request_format") or "chat") else "completions"
        yield found


def _record(request: dict[str, Any], has_due_time: bool) -> Record:
    times = request["info"]["timings"]
    sent_s = times["request_start"] or times["resolve_start"]
    start_s = min(times["targeted_start"], sent_s) if has_due_time else sent_s
    record = Record(start_s=start_s, end_s=times["request_end"] or times["resolve_end"], send_lag_s=sent_s - start_s)
    if (error := request["info"]["error"]) or not times["first_token_iteration"]:
        record.cause, record.message = "error", (error or "no text came")[:500]
        return record
    record.first_s, record.last_s = times["first_token_iteration"], times["last_token_iteration"]
    record.input_tokens, record.output_tokens = request["prompt_tokens"], request["output_tokens"]
    record.tokens_from = "usage"
    return record
