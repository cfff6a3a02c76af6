"""genai-perf. It writes the input of perf_analyzer, which sends the load and exports each network read."""

import json
import platform
import re
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from labctl.measure.tools.tool import (
    ExportedRequest,
    ExternalTool,
    ToolAbortedError,
    ToolRun,
    parse_response,
    write_lines,
)
from labctl.system import processes, programs

_GLIBC = (2, 38)


class GenAiPerf(ExternalTool):
    name = "genai-perf"
    requirements = ("genai-perf==0.0.16", "transformers==5.27.1")

    def command(self, run: ToolRun) -> list[str]:
        # The fields of a `payload:` file override those of genai-perf's own request.
        inputs = write_lines(run.folder / "requests.jsonl", run, lambda payload: payload | {"text": "-"})
        separator = run.arguments.index("--") if "--" in run.arguments else len(run.arguments)
        return [
            *self._shared_options(run),
            f"--input-file=payload:{inputs}",
            f"--endpoint={run.endpoint.path.lstrip('/')}",
            # Without an address, it looks for DCGM on this machine.
            f"--server-metrics-url={run.endpoint.origin}/no-dcgm",
            *run.arguments[:separator],
            "--",
            # Its default arrivals are evenly spaced, and its Poisson arrivals can miss the rate by 20%.
            f"--request-count={len(run.requests)}" if run.concurrency else "--fixed-schedule",
            *run.arguments[separator + 1 :],
        ]

    def watch(self, run: ToolRun) -> None:
        """After a failed request perf_analyzer sometimes never exits."""
        log = run.log.read_text(errors="replace")
        if failure := re.search(r"had error: (.+)\n", log):
            raise ToolAbortedError(failure[1][:300])
        # The cause usually follows this line at once, but it can hang before it prints the cause.
        if "Failed to retrieve results" in log and time.time() - run.log.stat().st_mtime > 2:
            raise ToolAbortedError("a request failed, and perf_analyzer hung without naming the cause")

    def read(self, run: ToolRun) -> Iterator[ExportedRequest]:
        """Ignores the exit status, because genai-perf's final summary fails on the chunk that holds the usage."""
        if not run.tokenizer:  # Without a tokenizer, the token counts in its summary are wrong.
            for summary in run.folder.glob("*/*_genai_perf.*"):
                summary.unlink()
        if not (export := next(run.folder.glob("*/profile_export.json"), None)):
            self.watch(run)
            cause = re.search(r"error: (.+)", log := run.log.read_text(errors="replace"))
            raise ToolAbortedError(cause[1][:300] if cause else processes.last_lines(log, 1))
        return read_export(export)

    def _install(self, prefix: Path) -> None:
        super()._install(prefix)
        # On an older glibc pip would pick perf-analyzer 0.1.0, which is empty.
        wheel = [f"--platform=manylinux_2_38_{platform.machine()}", "--only-binary=:all:", "--no-deps"]
        programs.pip(prefix / "bin" / "python", f"--target={prefix / 'analyzer'}", *wheel, "perf-analyzer==2.60.0")
        command: list[Path | str] = [prefix / "analyzer" / "perf_analyzer" / "bin" / "perf_analyzer"]
        Path(command[0]).chmod(0o755)
        if tuple(map(int, platform.libc_ver()[1].split(".")[:2])) < _GLIBC:
            sysroot = f"sysroot_linux-{platform.machine().removeprefix('x86_')}=2.39"
            packages = [sysroot, "libstdcxx", "openssl=3", "libzlib"]
            root = programs.from_conda("glibc-2.39", packages, "perf_analyzer's glibc", self._say)
            loader = next(root.glob("*/sysroot/lib64/ld-linux-*"))
            command = [loader, "--library-path", f"{loader.parent}:{root / 'lib'}", *command]
        (launcher := prefix / "bin" / "perf_analyzer").write_text(
            f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n'
        )
        launcher.chmod(0o755)


class _ExportedRead(msgspec.Struct, gc=False):
    response: str


class _ExportEntry(msgspec.Struct, gc=False):
    timestamp: int
    request_inputs: dict[str, Any]
    response_timestamps: list[int]
    response_outputs: list[_ExportedRead]


class PerfAnalyzerExperiment(msgspec.Struct):
    requests: list[_ExportEntry]
    experiment: dict[str, Any] = {}


class _ProfileExport(msgspec.Struct):
    experiments: list[PerfAnalyzerExperiment] = []


def experiments(path: Path) -> list[PerfAnalyzerExperiment]:
    content = path.read_bytes()
    try:
        export = msgspec.json.decode(content, type=_ProfileExport)
    except (UnicodeDecodeError, msgspec.DecodeError):  # A read can end inside a character, which is not UTF-8.
        document = json.loads(content.decode(errors="surrogateescape"))
        export = msgspec.convert(document if document.get("service_kind", "openai") == "openai" else {}, _ProfileExport)
    if not export.experiments:
        raise ValueError("it holds no measurement of an OpenAI-compatible service")
    return export.experiments


def read_export(path: Path) -> Iterator[ExportedRequest]:
    yield from requests_of(experiments(path)[0])


def requests_of(experiment: PerfAnalyzerExperiment) -> Iterator[ExportedRequest]:
    origin_ns = time.time_ns() - time.monotonic_ns()  # Its timestamps use the wall clock.
    for request in experiment.requests:
        sent_s, *times_s = [(ns - origin_ns) / 1e9 for ns in (request.timestamp, *request.response_timestamps)]
        bodies = [read.response.encode("utf-8", "surrogateescape") for read in request.response_outputs]
        end_s = max(times_s, default=sent_s)
        response = parse_response(zip(bodies, times_s, strict=False), end_s)
        yield ExportedRequest(json.loads(request.request_inputs["payload"]), sent_s, end_s, response)
