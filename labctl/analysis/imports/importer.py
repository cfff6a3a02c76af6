"""`labctl import`: other tools' results, as runs whose figures come from labctl's own formulas."""

import contextlib
import functools
import gc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import msgspec
import numpy as np

from labctl import __version__
from labctl.analysis.imports import formats
from labctl.analysis.imports.imported_point import Found, UnsupportedError
from labctl.core import gpus
from labctl.core.errors import InputError, LabError
from labctl.core.records import Record
from labctl.core.redaction import clean
from labctl.core.results import Point, Run
from labctl.metrics import point_summary, validity
from labctl.metrics.columns import Columns
from labctl.spec.spec import Spec
from labctl.store import record_files, run_folders
from labctl.workload.tokenizer import Tokenizer

_LOCK = ".importing"
# Points that began further apart than this are not of one sweep: the server may have changed between them.
_SWEEP_GAP = timedelta(hours=6)
# The mean lengths of one data set differ by up to about this share from one point's sample to the next.
_LENGTH_SHARE = 0.15
_LENGTHS = ("input_tokens", "output_tokens")
_ARRIVALS = ("arrivals", "burstiness")


@dataclass
class Imported:
    # Those that are new or gained points.
    runs: list[Run] = field(default_factory=list)
    # How many points the store had already.
    known: int = 0
    failures: list[str] = field(default_factory=list)
    # What had to be assumed.
    notes: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Labels:
    gpu: str | None = None
    gpu_count: int | None = None
    tags: Sequence[str] = ()
    tokenizer: str | None = None
    model: str | None = None


class _NewPoint(NamedTuple):
    point: Point
    records: list[Record]
    # The run that it begins, unless it continues a sweep.
    run: Run


def import_all(paths: Sequence[Path], store: Path, labels: Labels, say: Callable[[str], None]) -> Imported:
    """A point that cannot be read is named, and stops nothing. The points of one sweep make one run."""
    files, outcome = formats.find(paths), Imported()
    with _collector_paused():
        new = list(_read_points(files, _sources(run_folders.list_runs(store)[0]), labels, outcome))
    for failure in outcome.failures:
        say(failure)
    if not new:
        return outcome
    with _locked(store, say):
        stored = [run for run in run_folders.list_runs(store)[0] if run.imported_from]
        seen = _sources(stored)  # Another import may have added some since.
        for each in sorted(new, key=lambda each: each.run.started):
            if each.point.source in seen:
                outcome.known += 1
                continue
            seen.add(each.point.source)
            if not (run := next((run for run in reversed(stored) if _continues(run, each, store)), None)):
                stored.append(run := each.run)
            _add(store, run, each)
            if all(run is not other for other in outcome.runs):
                outcome.runs.append(run)
    return outcome


def _sources(stored: Sequence[Run]) -> set[str | None]:
    return {point.source for run in stored for point in run.points}


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A large export becomes millions of objects with no cycles, which the collector would scan again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextlib.contextmanager
def _locked(store: Path, say: Callable[[str], None]) -> Iterator[None]:
    """One import at a time writes to a store. The lock file stays empty, and is released however the process ends."""
    lock = filelock.FileLock(store / _LOCK, mode=0o666)  # Other users import into a shared store too.
    try:
        try:
            lock.acquire(timeout=2)
        except filelock.Timeout:
            say("Waiting for another import into this store to finish.")
            lock.acquire()
    except OSError as error:
        raise InputError(f"cannot write results to {store}: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


def _read_points(
    files: Mapping[Path, formats.Format], seen: set[str | None], labels: Labels, outcome: Imported
) -> Iterator[_NewPoint]:
    load_tokenizer = functools.cache(Tokenizer.named)
    if labels.tokenizer:
        load_tokenizer(labels.tokenizer)  # A wrong name is wrong input, not a damaged file.
    for file, file_format in files.items():
        try:
            entries = formats.entries(file, file_format)
        except formats.READ_ERRORS as error:
            outcome.failures.append(f"cannot import {file}: {file_format.explain(error)}")
            continue
        for number, entry in enumerate(entries, 1):
            if entry.source in seen:
                outcome.known += 1
                continue
            try:
                found = entry.read()
                _count_tokens(found, labels.tokenizer or found.tokenizer or found.model or "", load_tokenizer)
                point, records = _point(found)
                point.source = entry.source
                outcome.notes.update(found.notes)
                if not (labels.model or found.model):
                    outcome.notes.add(f"{file} names no model. To name it, delete the run and import it with --model.")
                yield _NewPoint(point, records, _run(found, point, file, file_format, labels))
            except formats.READ_ERRORS as error:
                where = f"result {number} of {file}" if len(entries) > 1 else file
                outcome.failures.append(f"cannot import {where}: {file_format.explain(error)}")


def _count_tokens(found: Found, name: str, load_tokenizer: Callable[[str], Tokenizer]) -> None:
    if not (uncounted := [each for each in found.requests if each.uncounted]):
        return
    try:
        tokenizer = load_tokenizer(name)
        for each in uncounted:
            each.count(tokenizer, found.spec["endpoint"] == "chat")
    except LabError as error:
        raise UnsupportedError(
            f"it holds no token counts, and the tokenizer {name} cannot be used ({error}); pass --tokenizer"
        ) from error


def _point(found: Found) -> tuple[Point, list[Record]]:
    started = datetime.fromtimestamp(found.started_s, UTC).isoformat(timespec="milliseconds")
    if point := found.summary:
        point.problems, point.warnings = [*found.problems, *point.problems], [*found.warnings, *point.warnings]
        point.started, point.valid = started, not point.problems
        return point, []
    if not found.requests:
        raise UnsupportedError("it holds no finished requests")
    origin_s = min(each.record.start_s for each in found.requests)
    for each in found.requests:
        each.record.move_origin(origin_s)
        each.record.message = each.record.message and clean(each.record.message)
    columns = Columns(each.record for each in found.requests)
    point = point_summary.summarise(columns, found.load)
    point.started = started
    validity.judge(point, columns, found.problems, found.warnings)
    gaps_s = np.diff(columns.start_s[columns.ok] if point.ok > 3 * point.failed else columns.start_s)
    if found.load.rate and len(gaps_s) > 2 and np.subtract(*np.percentile(gaps_s, [75, 25])) < 0.2 * np.median(gaps_s):
        found.spec.setdefault("arrivals", "constant")
    return point, columns.records


def _run(found: Found, point: Point, file: Path, file_format: formats.Format, labels: Labels) -> Run:
    model = clean(labels.model or found.model or "unknown")
    spec: dict[str, Any] = Spec.model_construct(model=[model], tag=list(labels.tags)).as_file() | found.spec
    for side in () if spec["prompts"] else _LENGTHS:
        # Measured lengths vary a little, and must not split one workload into many.
        mean = getattr(point, side).mean
        spec[side] = spec[side] or (mean and round(float(f"{mean:.2g}")))
    # Unless told, the GPU is a folder on the way whose name is one, as in l4/artifacts/.
    on_the_way = next(filter(None, (gpus.named(parent.name) for parent in file.parents)), "unknown")
    gpu = gpus.named(labels.gpu) or gpus.slug(labels.gpu) if labels.gpu else on_the_way
    run = Run(
        model=model,
        gpu=gpu,
        engine=None,
        tool=file_format.tool,
        status="complete",
        started=point.started or "",
        seed=0,
        spec=spec,
        engine_settings=found.engine_settings,
        versions={"labctl": __version__},
        hardware={"gpus": [{}] * (labels.gpu_count or found.gpu_count or 1)},
        imported_from=str(file_format.sweep_path(file)),
    )
    return msgspec.json.decode(msgspec.json.encode(run), type=Run)  # As it will read back, to compare with stored runs.


def _continues(run: Run, new: _NewPoint, store: Path) -> bool:
    """Whether the point is another load of the sweep that `run` holds."""

    def identity(each: Run) -> list[Any]:
        # Arrivals apply only to a rate, and a sweep may hold concurrencies too.
        both_rates = new.point.load.rate and any(point.load.rate for point in run.points)
        ignored = _LENGTHS if both_rates else _LENGTHS + _ARRIVALS
        spec = {name: value for name, value in each.spec.items() if name not in ignored}
        return [each.tool, each.imported_from, each.model, each.gpu, each.gpu_count, each.engine_settings, spec]

    started = datetime.fromisoformat(new.run.started)
    return (
        identity(run) == identity(new.run)
        and Path(run.path) == run_folders.RunFolder(store, msgspec.structs.replace(run)).path  # Nobody has moved it.
        and all(point.load != new.point.load for point in run.points)
        and any(
            abs(started - datetime.fromisoformat(point.started or run.started)) <= _SWEEP_GAP for point in run.points
        )
        and all(
            math.isclose(run.spec.get(side) or 0, new.run.spec[side] or 0, rel_tol=_LENGTH_SHARE) or not new.point.ok
            for side in _LENGTHS
        )
    )


def _add(store: Path, run: Run, new: _NewPoint) -> None:
    with run_folders.RunFolder(store, run) as folder:
        if new.records:
            record_files.write_records(record_files.records_path(folder.path, len(run.points)), new.records)
        if new.point.load.rate:
            run.spec |= {name: new.run.spec[name] for name in _ARRIVALS}
        run.points.append(new.point)
        folder.save()
