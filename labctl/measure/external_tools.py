"""Measures a point with genai-perf or AIPerf: they get labctl's requests and schedule, and return records."""

import dataclasses
import json
import math
import shlex
import shutil
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from labctl.core import redaction
from labctl.core.errors import InputError, LabError
from labctl.core.records import Record
from labctl.core.results import Load
from labctl.measure.load_tester import LoadTester
from labctl.measure.loadgen.exchange import Exchange
from labctl.measure.point_attempt import Measurement, PointAttempt
from labctl.measure.tools.aiperf import AiPerf
from labctl.measure.tools.genaiperf import GenAiPerf
from labctl.measure.tools.tool import ExportedRequest, ExternalTool, PlannedRequest, ToolAbortedError, ToolRun
from labctl.metrics import stopping
from labctl.serving.telemetry_sampler import Sampler
from labctl.spec.load import PointOptions
from labctl.spec.target import EndpointOptions
from labctl.system.processes import BackgroundProcess
from labctl.workload.conversations import Workload
from labctl.workload.inputs import WorkloadFiles

# The tools hold every request and every event in memory.
MAX_REQUESTS = 100_000
# The time allowed for a tool to start and to write its files.
_OVERHEAD_S = 120


def check_options(spec: PointOptions) -> None:
    """Raises InputError if the spec needs something that its external load tool cannot do."""
    if redaction.arguments_hold_a_secret(spec.tool_arg):
        raise InputError(
            f"--tool-arg holds a key or a header, which {spec.load_tool} would show on its command line and in its "
            "files; pass --tool builtin with --api-key-env NAME or --header 'Name: ${NAME}'"
        )
    needed = max(spec.requests or 0, max(spec.rate, default=0) * (0 if spec.requests else spec.duration or 0))
    endpoint = spec if isinstance(spec, EndpointOptions) else None
    has_secret = endpoint and (endpoint.header or endpoint.secret_variables() or "?" in (spec.url or ""))
    unsupported = {
        f"send the requests of --endpoint {spec.endpoint} for labctl": not spec.request_kind.streams_text,
        "send multi-turn conversations (--turns)": spec.turns > 1,
        "send a key or a header without showing it on its command line": has_secret,
        "keep a secret in --body out of its files": spec.public()["body"] != spec.body,
        "use --ca-cert": endpoint and endpoint.ca_cert,
        "hold a new image for each request in memory (--images)": spec.images,
        "use --workers": spec.workers,
        f"send over {MAX_REQUESTS:,} requests per point": needed > MAX_REQUESTS and not spec.trace,
    }
    if feature := next((what for what, applies in unsupported.items() if applies), None):
        raise InputError(f"{spec.load_tool} cannot {feature}; pass --tool builtin")
    _tool_arguments(spec)


def check_files(spec: PointOptions, files: WorkloadFiles) -> None:
    """Raises InputError if the spec's external load tool cannot send this trace or these prompts."""
    if files.trace and len(files.trace.offsets_s) > MAX_REQUESTS:
        raise InputError(f"{spec.load_tool} cannot send over {MAX_REQUESTS:,} requests per point; pass --tool builtin")
    if files.prompts:
        _distinct_prompts(spec, files.prompts)


def without_repeats(spec: PointOptions, workload: Workload) -> Workload:
    if spec.load_tool == "builtin" or not workload.prompts:
        return workload
    return dataclasses.replace(workload, prompts=_distinct_prompts(spec, workload.prompts))


def _distinct_prompts(spec: PointOptions, prompts: Sequence[Any]) -> list[Any]:
    distinct = [prompt for prompt in prompts if not prompt.duplicate]
    requests_per_point = [
        spec.requests or math.ceil((load.rate or 0) * (spec.duration or 0)) or load.concurrency or 1
        for load in spec.loads
    ]
    if (needed := max(requests_per_point) * len(requests_per_point)) > len(distinct):
        raise InputError(
            f"these points need {needed:,} different prompts, but there are only {len(distinct):,}, and labctl "
            f"gives {spec.load_tool} no prompt twice; lower --requests, or pass --tool builtin, which may repeat them"
        )
    return distinct


def _tool_arguments(spec: PointOptions) -> list[str]:
    try:
        return [word for text in spec.tool_arg for word in shlex.split(text)]
    except ValueError as error:
        raise InputError(f"--tool-arg: {error}") from error


def install(name: str, say: Callable[[str], None]) -> ExternalTool | None:
    kind = {"genai-perf": GenAiPerf, "aiperf": AiPerf}.get(name)
    return kind(say) if kind else None


def measure(spec: PointOptions, tester: LoadTester, tool: ExternalTool, load: Load, folder: Path) -> Measurement:
    """The tool's own files are kept in `folder`. If it gives up, the builtin tool measures the point."""
    try:
        return _measure(spec, tester, tool, load, folder)
    except ToolAbortedError as aborted:
        tester.server.confirm_alive()
        tester.progress.say(f"{tool.name} gave up on {load}: {aborted}")
        measurement = tester.measure(load, spec.length)
        measurement.point.tool = "builtin"
        measurement.point.warnings.append(f"measured with the builtin tool, as {tool.name} gave up: {aborted}")
        return measurement


def _measure(spec: PointOptions, tester: LoadTester, tool: ExternalTool, load: Load, folder: Path) -> Measurement:
    workload = tester.workload
    warm_up = tester.warm_up(load)
    requests, expected_s = _point_length(spec, tester, load, warm_up)
    schedule = tester.schedule(workload, load, requests, spec.duration if load.rate or load.trace else None)
    endpoint = tester.server.endpoint
    exchanges = [
        Exchange(arrival, schedule.workload.conversation(schedule.first, arrival.number), b"") for arrival in schedule
    ]
    tester.mark_as_sent(schedule, len(exchanges))
    planned = [
        PlannedRequest(
            endpoint.payload(each.conversation.messages, each.conversation.output_tokens, each.conversation.fields),
            None if each.arrival.offset_s is None else round(each.arrival.offset_s * 1000),
        )
        for each in exchanges
    ]
    expected_s = expected_s or (planned[-1].due_ms or 0) / 1000
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    tokenizer = tester.tokenizer.folder if tester.tokenizer else None
    tool_run = ToolRun(endpoint, planned, load.concurrency, folder, tokenizer, spec.drain, _tool_arguments(spec))

    attempt, began_s = PointAttempt(load, workers=0, until_steady=spec.length.until_steady), time.monotonic()
    limit_s = expected_s * (5 if load.concurrency else 1) + spec.drain + _OVERHEAD_S
    with (
        Sampler(tester.server.telemetry) as sampler,
        BackgroundProcess(tool.command(tool_run), tool.environment(), tool_run.log) as process,
    ):
        while process.poll() is None:
            if (elapsed_s := time.monotonic() - began_s) > limit_s:
                raise ToolAbortedError(f"it had not finished after {limit_s:.0f} s")
            tester.progress.advance(f"{load}: {tool.name}", min(1, elapsed_s / (expected_s + 5)), 0, 0, 0)
            tester.server.check()
            tool.watch(tool_run)
            time.sleep(0.1)
    attempt.records, origin_s = _records_from_export(tester, exchanges, planned, tool.read(tool_run))
    tester.server.under_load_s += max(record.end_s for record in attempt.records)
    if any(record.cause for record in attempt.records):
        try:
            tester.server.confirm_alive()
        except LabError as error:
            attempt.error = error
    return tester.judge(attempt, sampler.samples(origin_s))


def _point_length(
    spec: PointOptions, tester: LoadTester, load: Load, warm_up: Sequence[Record]
) -> tuple[int | None, float | None]:
    """Returns how many requests to send and, at a fixed concurrency, how long that should take."""
    workload = tester.workload
    if load.trace:
        return spec.requests, None
    if load.rate and not spec.length.until_steady:
        per_s, request_s = load.rate, 0.0
    else:
        trial = dataclasses.replace(workload, prompts=(), seed=workload.seed + 1)
        request_s = tester.expected_request_s(warm_up or [tester.send_one(trial)])
        per_s = load.rate or load.value / max(request_s, 0.001)
    seconds = spec.duration or stopping.planned_length_s(per_s, request_s, spec.max_duration)
    requests = max(math.ceil(per_s * seconds), (load.concurrency or 1) * (1 if spec.duration else 4))
    if spec.requests:
        requests = min(requests, spec.requests) if spec.duration else spec.requests
    requests = min(requests, MAX_REQUESTS, len(workload.prompts) // len(spec.loads) or MAX_REQUESTS)
    return requests, requests / per_s if load.concurrency else None


def _records_from_export(
    tester: LoadTester,
    exchanges: Sequence[Exchange],
    planned: Sequence[PlannedRequest],
    export: Iterable[ExportedRequest],
) -> tuple[list[Record], float]:
    """Matches the export to the planned requests. Returns the records, and the point's start on the monotonic clock."""

    def prompt(payload: dict[str, Any]) -> str:
        return json.dumps(payload.get(tester.server.endpoint.kind.prompt_field), sort_keys=True)

    waiting: dict[str, deque[tuple[Exchange, int | None]]] = defaultdict(deque)
    for exchange, (payload, due_ms) in zip(exchanges, planned, strict=True):
        waiting[prompt(payload)].append((exchange, due_ms))
    try:
        matched = [(sent, *waiting[prompt(sent.payload)].popleft()) for sent in sorted(export, key=lambda s: s.sent_s)]
    except IndexError:
        raise ToolAbortedError("it sent a request twice, or one that it was not given") from None
    except (KeyError, ValueError) as error:
        raise ToolAbortedError(f"its export cannot be read ({error!r})") from error
    if len(matched) < len(planned):
        raise ToolAbortedError(f"its export holds {len(matched)} of the {len(planned)} requests")

    # The tools record no due time. No request is sent early, so the least delayed one shows when the schedule began.
    origin_s = min(sent.sent_s - (due_ms or 0) / 1000 for sent, _, due_ms in matched)
    records = []
    for sent, exchange, due_ms in matched:
        exchange.response, exchange.start_s = sent.response, sent.sent_s if due_ms is None else origin_s + due_ms / 1000
        exchange.send_lag_s = max(0, sent.sent_s - exchange.start_s)
        finished = exchange.finished_at(tester.server.endpoint, sent.end_s)
        finished.record.move_origin(origin_s)
        records.append(tester.completed_record(finished))
    return records, origin_s
