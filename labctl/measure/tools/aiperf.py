"""AIPerf. Its raw export holds every event of every response."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from labctl.measure.tools.tool import (
    ExportedRequest,
    ExternalTool,
    ToolAbortedError,
    ToolRun,
    parse_response,
    write_lines,
)


class AiPerf(ExternalTool):
    name = "aiperf"
    requirements = ("aiperf==0.13.0",)

    def command(self, run: ToolRun) -> list[str]:
        inputs = write_lines(run.folder / "requests.jsonl", run, lambda payload: {"payload": payload})
        return [
            *self._shared_options(run),
            *(f"--input-file={inputs}", "--custom-dataset-type=mooncake_trace", f"--endpoint={run.endpoint.path}"),
            f"--request-count={len(run.requests)}" if run.concurrency else "--fixed-schedule",
            *(f"--request-timeout-seconds={run.timeout_s}", "--export-level=raw", "--use-server-token-count"),
            # By default it looks for DCGM on this machine.
            *("--no-gpu-telemetry", "--no-server-metrics", "--ui-type=none"),
            *run.arguments,
        ]

    def read(self, run: ToolRun) -> Iterator[ExportedRequest]:
        if not (export := run.folder / "profile_export_raw.jsonl").exists():
            log = run.log.read_text(errors="replace")
            words = " ".join(re.sub(r"[\u2500-\u257f]", " ", log).split())  # Removes the box around the error.
            raise ToolAbortedError(words.partition("Reason: ")[2].partition(" •")[0][:300] or words[-300:])
        return read_export(export)


def read_export(path: Path) -> Iterator[ExportedRequest]:
    with path.open("rb") as lines:
        for request in map(json.loads, lines):
            metadata, error = request["metadata"], request.get("error")
            if metadata["benchmark_phase"] != "profiling":
                continue
            sent_s = request["start_perf_ns"] / 1e9
            end_s = sent_s + (metadata["request_end_ns"] - metadata["request_start_ns"]) / 1e9
            reads = [
                (
                    "".join(f"{p['name']}: {p.get('value') or ''}\n" for p in event.get("packets", [])) + "\n",
                    event["perf_ns"],
                )
                for event in request["responses"]
            ]
            status = request.get("status") or 200
            if status != 200:
                reads = [(error["message"] if error else "", end_s * 1e9)]
            response = parse_response([(text.encode(), ns / 1e9) for text, ns in reads], end_s, status)
            if error and status == 200:
                response.cause = "stream_error" if request.get("status") else "connection"
                response.message = error["message"][:500]
            yield ExportedRequest(request["payload"], sent_s, end_s, response)
