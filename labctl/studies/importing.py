"""`labctl import`: other tools' results, as runs whose figures come from labctl's own formulas."""

import contextlib
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from labctl import __version__
from labctl.adapters.imports import reading
from labctl.adapters.imports.found import Found
from labctl.adapters.store import runs, tables
from labctl.adapters.tokenizer import Tokenizer
from labctl.core import gpus, metrics, verdict
from labctl.core.columns import Columns
from labctl.core.errors import LabError
from labctl.core.records import Record
from labctl.core.results import Point, Run
from labctl.core.spec import Spec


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


def import_all(points: Iterable[reading.Read], store: Path, labels: Labels, say: Callable[[str], None]) -> Imported:
    """A file that cannot be read is named, and stops nothing. Points that differ only in load make one run."""
    import scipy.special  # noqa: F401  While the first file is being read.

    tokenizers = _Tokenizers(labels.tokenizer)
    seen = {point.source for run in runs.list_runs(store)[0] for point in run.points}
    outcome = Imported()
    folders: dict[str, runs.RunFolder] = {}

    def fail(file: Path, cause: str) -> None:
        outcome.failures.append(f"cannot import {file}: {cause}")
        say(outcome.failures[-1])

    def add(file: Path, source: str, found: Found) -> None:
        point, records = _point(found, tokenizers)
        run = _run(found, point, file, labels)
        key = json.dumps([run.tool, run.model, run.gpu, run.spec, point.load.kind, run.imported_from])
        if key not in folders or point.load in [each.load for each in folders[key].run.points]:
            folders[key] = stack.enter_context(runs.RunFolder(store, run))
            outcome.runs.append(run)
        point.source = source
        _store(folders[key], point, records)
        seen.add(source)

    with contextlib.ExitStack() as stack:
        for file, source, found in points:
            if isinstance(found, str):
                fail(file, found)
            elif not source:
                with contextlib.suppress(ValueError):
                    found.requests[0].uncounted and tokenizers.of(found)
            elif source in seen:
                outcome.known += 1
            else:
                try:
                    add(file, source, found)
                except reading.DAMAGE as error:
                    fail(file, reading.explained(error, found.tool))
    return outcome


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
        each.record.move_origin(origin_s)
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
