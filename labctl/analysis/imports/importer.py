"""Stores other tools' results as runs, with figures that are computed by labctl's own formulas."""

import contextlib
import functools
import gc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import msgspec
import numpy as np

from labctl import __version__
from labctl.analysis.imports import formats
from labctl.analysis.imports.imported_point import ImportedPoint, UnsupportedError, rounded_length
from labctl.core import gpus
from labctl.core.errors import LabError, explaining_os_errors
from labctl.core.records import Record
from labctl.core.redaction import clean
from labctl.core.request_kinds import REQUEST_KINDS
from labctl.core.results import Point, Run
from labctl.core.timestamps import timestamp
from labctl.metrics import point_summary, validity
from labctl.metrics.columns import RecordColumns
from labctl.store import record_files, run_folders
from labctl.studies.bench import Bench
from labctl.studies.study_table import spec_of
from labctl.workload.tokenizer import Tokenizer

_LOCK = ".importing"
# Points that began further apart than this are not one sweep, because the server may have changed between them.
_SWEEP_GAP = timedelta(hours=6)
# The mean lengths of one data set differ by up to about this share from one point's sample to the next.
_LENGTH_SHARE = 0.15
_LENGTHS = ("input_tokens", "output_tokens")
_ARRIVALS = ("arrivals", "burstiness")


@dataclass
class ImportSummary:
    # The runs that are new or have new points.
    runs: list[Run] = field(default_factory=list)
    # How many points the store had already.
    known: int = 0
    failures: list[str] = field(default_factory=list)
    # The assumptions that the import made.
    notes: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class ImportOptions:
    gpu: str | None = None
    gpu_count: int | None = None
    tags: Sequence[str] = ()
    tokenizer: str | None = None
    model: str | None = None


class _NewPoint(NamedTuple):
    point: Point
    records: list[Record]
    # A new run for the point, which is used unless the point belongs to an existing sweep.
    run: Run


def import_all(
    paths: Sequence[Path], store: Path, options: ImportOptions, report: Callable[[str], None]
) -> ImportSummary:
    """The points of one sweep become one run. A point that cannot be read is reported and skipped."""
    files, summary = formats.find(paths), ImportSummary()
    with _garbage_collector_paused():
        new = list(_read_points(files, _sources(run_folders.list_runs(store)[0]), options, summary))
    for failure in summary.failures:
        report(failure)
    if not new:
        return summary
    with _locked(store, report):
        stored = [run for run in run_folders.list_runs(store)[0] if run.imported_from]
        seen = _sources(stored)  # Another import may have added some since.
        for each in sorted(new, key=lambda each: each.run.started):
            if each.point.source in seen:
                summary.known += 1
                continue
            seen.add(each.point.source)
            if not (run := next((run for run in reversed(stored) if _belongs_to(run, each, store)), None)):
                stored.append(run := each.run)
            _add(store, run, each)
            if all(run is not other for other in summary.runs):
                summary.runs.append(run)
    return summary


def _sources(stored: Sequence[Run]) -> set[str | None]:
    return {point.source for run in stored for point in run.points}


@contextlib.contextmanager
def _garbage_collector_paused() -> Iterator[None]:
    """A large export becomes millions of objects with no cycles, which the collector would scan again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _locked(store: Path, report: Callable[[str], None]) -> contextlib.AbstractContextManager[object]:
    """One import at a time writes to a store. The lock file stays empty, and is released however the process ends."""
    lock = filelock.FileLock(store / _LOCK, mode=0o666)  # Other users import into a shared store too.
    with explaining_os_errors(f"cannot write results to {store}", "choose another --results"):
        try:
            return lock.acquire(timeout=2)
        except filelock.Timeout:
            report("Waiting for another import into this store to finish.")
            return lock.acquire()


def _read_points(
    files: Mapping[Path, formats.ImportFormat], seen: set[str | None], options: ImportOptions, summary: ImportSummary
) -> Iterator[_NewPoint]:
    load_tokenizer = functools.cache(Tokenizer.named)
    if options.tokenizer:
        load_tokenizer(options.tokenizer)  # A wrong name is wrong input, not a damaged file.
    for file, file_format in files.items():
        try:
            points = formats.points(file, file_format)
        except formats.READ_ERRORS as error:
            summary.failures.append(f"cannot import {file}: {file_format.explain(error)}")
            continue
        for number, unread in enumerate(points, 1):
            if unread.source in seen:
                summary.known += 1
                continue
            try:
                imported = unread.read()
                _count_tokens(imported, options.tokenizer or imported.tokenizer or imported.model or "", load_tokenizer)
                point, records = _point(imported)
                point.source = unread.source
                summary.notes.update(imported.notes)
                if not (options.model or imported.model):
                    summary.notes.add(f"{file} names no model. To name it, delete the run and import it with --model.")
                yield _NewPoint(point, records, _run(imported, point, file, file_format, options))
            except formats.READ_ERRORS as error:
                where = f"result {number} of {file}" if len(points) > 1 else file
                summary.failures.append(f"cannot import {where}: {file_format.explain(error)}")


def _count_tokens(imported: ImportedPoint, name: str, load_tokenizer: Callable[[str], Tokenizer]) -> None:
    if not (uncounted := [each for each in imported.requests if each.uncounted]):
        return
    try:
        tokenizer = load_tokenizer(name)
        for each in uncounted:
            each.count(tokenizer, REQUEST_KINDS[imported.spec["endpoint"]])
    except LabError as error:
        raise UnsupportedError(
            f"it holds no token counts, and the tokenizer {name} cannot be used ({error}); pass --tokenizer"
        ) from error


def _point(imported: ImportedPoint) -> tuple[Point, list[Record]]:
    started = timestamp(datetime.fromtimestamp(imported.started_s, UTC))
    if point := imported.summary:
        point.problems, point.warnings = [*imported.problems, *point.problems], [*imported.warnings, *point.warnings]
        point.started, point.valid = started, not point.problems
        return point, []
    if not imported.requests:
        raise UnsupportedError("it holds no finished requests")
    origin_s = min(each.record.start_s for each in imported.requests)
    for each in imported.requests:
        each.record.move_origin(origin_s)
        each.record.message = each.record.message and clean(each.record.message)
    columns = RecordColumns(each.record for each in imported.requests)
    point = point_summary.summarise(columns, imported.load)
    point.started = started
    validity.judge(point, columns, imported.problems, imported.warnings)
    gaps_s = np.diff(columns.start_s[columns.ok] if point.ok > 3 * point.failed else columns.start_s)
    evenly_spaced = len(gaps_s) > 2 and np.subtract(*np.percentile(gaps_s, [75, 25])) < 0.2 * np.median(gaps_s)
    if imported.load.rate and evenly_spaced:
        imported.spec.setdefault("arrivals", "constant")
    return point, columns.records


def _run(
    imported: ImportedPoint, point: Point, file: Path, file_format: formats.ImportFormat, options: ImportOptions
) -> Run:
    model = clean(options.model or imported.model or "unknown")
    spec: dict[str, Any] = Bench.restore({"model": [model], "tag": list(options.tags)}).public() | imported.spec
    for side in () if spec["prompts"] else _LENGTHS:
        mean = getattr(point, side).mean
        spec[side] = spec[side] or (mean and rounded_length(mean))
    # Without --gpu, use a folder in the path that is named after a GPU, as in l4/artifacts/.
    gpu_in_path = next(filter(None, (gpus.named(parent.name) for parent in file.parents)), "unknown")
    gpu = gpus.named(options.gpu) or gpus.slug(options.gpu) if options.gpu else gpu_in_path
    run = Run(
        model=model,
        gpu=gpu,
        engine=None,
        tool=file_format.tool,
        status="complete",
        started=point.started or "",
        seed=0,
        spec=spec,
        engine_settings=imported.engine_settings,
        versions={"labctl": __version__},
        hardware={"gpus": [{}] * (options.gpu_count or imported.gpu_count or 1)},
        imported_from=str(file_format.sweep_path(file)),
    )
    # The round trip through JSON makes it comparable with the stored runs.
    return msgspec.json.decode(msgspec.json.encode(run), type=Run)


def _belongs_to(run: Run, new: _NewPoint, store: Path) -> bool:
    """Whether the point is another load of the sweep that `run` holds."""
    origin = attrgetter("tool", "imported_from", "model", "gpu", "gpu_count", "engine_settings")
    if origin(run) != origin(new.run):
        return False
    stored, added = spec_of(run), spec_of(new.run)
    # Arrivals apply only to a rate, and a sweep may hold concurrencies too.
    both_rates = new.point.load.rate and any(point.load.rate for point in run.points)
    compared = (stored.given | added.given) - {*_LENGTHS, *(() if both_rates else _ARRIVALS)}
    lengths = ((getattr(stored, side) or 0, getattr(added, side) or 0) for side in _LENGTHS)
    started = datetime.fromisoformat(new.run.started)
    return (
        stored.as_file(compared) == added.as_file(compared)
        and Path(run.path) == run_folders.RunFolder(store, msgspec.structs.replace(run)).path  # Nobody has moved it.
        and all(point.load != new.point.load for point in run.points)
        and any(
            abs(started - datetime.fromisoformat(point.started or run.started)) <= _SWEEP_GAP for point in run.points
        )
        and (not new.point.ok or all(math.isclose(*pair, rel_tol=_LENGTH_SHARE) for pair in lengths))
    )


def _add(store: Path, run: Run, new: _NewPoint) -> None:
    with run_folders.RunFolder(store, run) as folder:
        if new.records:
            record_files.write_records(record_files.records_path(folder.path, len(run.points)), new.records)
        if new.point.load.rate:
            run.spec |= spec_of(new.run).as_file(_ARRIVALS)
        run.points.append(new.point)
        folder.save()
