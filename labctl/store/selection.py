"""Selects runs from a store by id, model, GPU, tag and date."""

from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

from labctl.checkpoints import folders
from labctl.checkpoints.selectors import NAME
from labctl.core import gpus, notation
from labctl.core.errors import InputError
from labctl.core.notation import short_name
from labctl.core.results import Run
from labctl.core.timestamps import timestamp
from labctl.store import run_folders

Names = str | Sequence[str]
DateFilter = str | date | None


def select(
    path: Path | str | None = None,
    ids: Names = (),
    model: Names = (),
    gpu: Names = (),
    tag: Names = (),
    since: DateFilter = None,
    until: DateFilter = None,
) -> tuple[list[Run], list[str]]:
    """Returns the matching runs, oldest first, and a message for each run that cannot be read."""
    store = run_folders.root(path)
    if path and not store.is_dir():
        raise InputError(f"there is no folder {store}")
    runs, errors = run_folders.list_runs(store)
    ids, models = notation.listed(ids), [name.lower() for name in folders.expand(notation.listed(model))]
    if missing := [id_ for id_ in ids if not any(id_ in run.id for run in runs)]:
        raise InputError(f"{store} has no run {missing[0]}; `labctl runs` lists them")
    gpu_names, tags = notation.comma_listed(gpu), notation.comma_listed(tag)
    first, last = _parse_date(since, "since") or "", _parse_date(until, "until") or "~"
    return [
        run
        for run in runs
        if (not ids or any(id_ in run.id for id_ in ids))
        and (not models or any(_matches_model(name, run.model.lower()) for name in models))
        and (not gpu_names or gpus.name_for(run.gpu, gpu_names))
        and all(each in run.tags for each in tags)
        and first <= run.started < last
    ], errors


def _matches_model(part: str, model: str) -> bool:
    """Any part of a model's name matches, except that checkpoint-50 must not match checkpoint-500."""
    return model.endswith(part) if NAME.fullmatch(short_name(part)) else part in model


def _parse_date(value: DateFilter, name: str) -> str | None:
    """Returns a timestamp that can be compared with those in manifests. A date alone covers that whole day in UTC."""
    if not value:
        return None
    try:
        moment = datetime.fromisoformat(text := str(value).strip())
    except ValueError:
        raise InputError(f"--{name}: write a date as 2027-01-31, or 2027-01-31T14:00") from None
    if name == "until" and len(text) <= len("2027-01-31"):
        moment += timedelta(days=1)
    return timestamp(moment if moment.tzinfo else moment.replace(tzinfo=UTC))
