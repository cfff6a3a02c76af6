"""`labctl import`: other tools' results, as runs whose figures come from labctl's own formulas."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from labctl import __version__
from labctl.adapters.files import checksum
from labctl.adapters.imports import aiperf, genaiperf, guidellm, vllm
from labctl.adapters.imports.found import Found
from labctl.adapters.store import runs, tables
from labctl.adapters.tokenizer import Tokenizer
from labctl.core import gpus, metrics, verdict
from labctl.core.columns import Columns
from labctl.core.errors import InputError, LabError
from labctl.core.records import Record
from labctl.core.results import Point, Run
from labctl.core.spec import Spec

MAX_BYTES = 4 << 30
_HEAD_BYTES = 4096
# What the beginning of each tool's file holds.
_SIGNS = {
    b'"experiments"': "genai-perf",
    b'"guidellm_version"': "guidellm",
    b'"model_id"': "vllm",
    b'"session_num"': "aiperf",
}
_KNOWN_NAMES = ("profile_export.json", "profile_export.jsonl", "benchmarks.json")


@dataclass
class Imported:
    runs: list[Run] = field(default_factory=list)
    # How many points the store had already.
    known: int = 0
    failures: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Labels:
    gpu: str | None = None
    gpu_count: int = 1
    tags: Sequence[str] = ()
    tokenizer: str | None = None


def import_all(paths: Sequence[Path], store: Path, labels: Labels, say: Callable[[str], None]) -> Imported:
    """A file that cannot be read is named, and stops nothing. Points that differ only in load make one run."""
    if missing := [path for path in paths if not path.exists()]:
        raise InputError(f"there is no {missing[0]}")
    files = {file: tool for path in paths for file in _files(path) if (tool := _tool_of(file))}
    if not files:
        raise InputError("found no results of genai-perf, AIPerf, vllm bench serve or GuideLLM there")
    tokenizers = _Tokenizers(labels.tokenizer)
    seen = {point.source for run in runs.list_runs(store)[0] for point in run.points}
    outcome = Imported()
    folders: dict[str, runs.RunFolder] = {}
    with contextlib.ExitStack() as stack:
        for file, tool in files.items():
            try:
                for source, found in _read(file, tool):
                    if source in seen:
                        outcome.known += 1
                        continue
                    point, records = _point(found, tokenizers)
                    run = _run(found, point, file, labels)
                    key = json.dumps([run.tool, run.model, run.gpu, run.spec, point.load.kind, run.imported_from])
                    if key not in folders or point.load in [each.load for each in folders[key].run.points]:
                        folders[key] = stack.enter_context(runs.RunFolder(store, run))
                        outcome.runs.append(run)
                    point.source = source
                    _store(folders[key], point, records)
                    seen.add(source)
            except (
                OSError,
                ValueError,
                LookupError,
                TypeError,
                ArithmeticError,
                RecursionError,
                StopIteration,
            ) as error:
                cause = f"it is cut short or damaged ({error})" if isinstance(error, json.JSONDecodeError) else error
                cause = (
                    cause
                    if isinstance(error, OSError | ValueError)
                    else f"it is not laid out as {tool} does ({error!r})"
                )
                outcome.failures.append(f"cannot import {file}: {cause}")
                say(outcome.failures[-1])
    return outcome


def _files(path: Path) -> list[Path]:
    """labctl's own runs hold the files of their tools, and are left out."""
    if not path.is_dir():
        return [path.resolve()]
    own = {manifest.parent for manifest in path.rglob(runs.MANIFEST) if (manifest.parent / "records").is_dir()}
    return sorted(file.resolve() for file in path.rglob("*.json*") if file.is_file() and own.isdisjoint(file.parents))


def _tool_of(file: Path) -> str | None:
    if file.name.endswith(("_raw.jsonl", "_genai_perf.json", "_aiperf.json")) or file.name == "inputs.json":
        return None
    head = b""
    with contextlib.suppress(OSError), file.open("rb") as opened:
        head = opened.read(_HEAD_BYTES)
    tool = next((tool for sign, tool in _SIGNS.items() if sign in head), None)
    if tool == "vllm" and b'"num_prompts"' not in head:
        tool = None
    return tool or dict(zip(_KNOWN_NAMES, ("genai-perf", "aiperf", "guidellm"), strict=True)).get(file.name)


def _read(file: Path, tool: str) -> Iterator[tuple[str, Found]]:
    """Each point, with what tells it from any other wherever the file lies."""
    if file.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES >> 30} GiB")
    if tool in ("genai-perf", "aiperf"):
        points = (genaiperf if tool == "genai-perf" else aiperf).read(file)
    else:
        points = (vllm if tool == "vllm" else guidellm).read(json.loads(file.read_bytes()))
    with ThreadPoolExecutor(1) as beside:
        digest = beside.submit(checksum, file)
        for number, found in enumerate(points):
            yield f"{str(digest.result())[:20]}.{number}", found


class _Tokenizers:
    """For exports that hold no counts."""

    def __init__(self, given: str | None) -> None:
        self._given = Tokenizer.named(given) if given else None
        self._loaded: dict[str, Tokenizer] = {}

    def of(self, found: Found) -> Tokenizer:
        name = found.tokenizer or found.model
        if not self._given and name not in self._loaded:
            try:
                self._loaded[name] = Tokenizer.named(name)
            except LabError as error:
                raise ValueError(
                    f"it holds no token counts, and there is no tokenizer {name}; pass --tokenizer"
                ) from error
        return self._given or self._loaded[name]


def _point(found: Found, tokenizers: _Tokenizers) -> tuple[Point, list[Record]]:
    started = datetime.fromtimestamp(found.started_s, UTC).isoformat(timespec="milliseconds")
    if found.summary:
        found.summary.started, found.summary.problems, found.summary.valid = started, found.problems, not found.problems
        return found.summary, []
    origin_s = min(each.record.start_s for each in found.requests)
    for each in found.requests:
        if each.uncounted:
            each.count(tokenizers.of(found), found.spec["endpoint"] == "chat")
        for name in ("start_s", "first_s", "last_s", "end_s"):
            if (time_s := getattr(each.record, name)) is not None:
                setattr(each.record, name, time_s - origin_s)
    columns = Columns(each.record for each in found.requests)
    point = metrics.summarise(columns, found.load)
    point.started = started
    verdict.judge(point, columns, found.problems)
    gaps_s = np.diff(columns.start_s)
    if found.load.rate and len(gaps_s) > 2 and gaps_s.std() < 0.3 * gaps_s.mean():
        found.spec["arrivals"] = "constant"
    return point, columns.records


def _run(found: Found, point: Point, file: Path, labels: Labels) -> Run:
    spec: dict[str, Any] = Spec.model_construct(model=[found.model], tag=list(labels.tags)).as_file() | found.spec
    for side in () if spec["prompts"] else ("input_tokens", "output_tokens"):
        # Measured lengths vary a little, and must not split one sweep into many workloads.
        mean = getattr(point, side).mean
        spec[side] = spec[side] or (mean and round(float(f"{mean:.2g}")))
    # Unless told, the GPU is a folder on the way whose name is one, as in l4/artifacts/.
    on_the_way = next(filter(None, (gpus.named(parent.name) for parent in file.parents)), "unknown")
    gpu = gpus.named(labels.gpu) or gpus.slug(labels.gpu) if labels.gpu else on_the_way
    return Run(
        model=found.model,
        gpu=gpu,
        engine=None,
        tool=found.tool,
        status="complete",
        started=point.started or "",
        seed=0,
        spec=spec,
        versions={"labctl": __version__},
        hardware={"gpus": [{}] * labels.gpu_count},
        imported_from=str(
            file.parents[found.tool == "genai-perf"] if found.tool in ("genai-perf", "aiperf") else file.parent
        ),
    )


def _store(folder: runs.RunFolder, point: Point, records: list[Record]) -> None:
    if records:
        tables.write_records(tables.records_path(folder.path, len(folder.run.points)), records)
    folder.run.points.append(point)
    folder.save()
