"""Which of a store's runs are meant."""

from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

from labctl.checkpoints import folders
from labctl.checkpoints.selectors import NAME
from labctl.core import gpus, notation
from labctl.core.errors import InputError
from labctl.core.notation import short_name
from labctl.core.results import Run
from labctl.store import run_folders

Names = str | Sequence[str]
Moment = str | date | None


def select(
    path: Path | str | None = None,
    ids: Names = (),
    model: Names = (),
    gpu: Names = (),
    tag: Names = (),
    since: Moment = None,
    until: Moment = None,
) -> tuple[list[Run], list[str]]:
    """The runs, oldest first, and a message for each that cannot be read."""
    store = run_folders.root(path)
    if path and not store.is_dir():
        raise InputError(f"there is no folder {store}")
    found, damaged = run_folders.list_runs(store)
    ids, models = notation.listed(ids), [name.lower() for name in folders.expand(notation.listed(model))]
    if missing := [id_ for id_ in ids if not any(id_ in run.id for run in found)]:
        raise InputError(f"{store} has no run {missing[0]}; `labctl runs` lists them")
    names, tags = notation.comma_listed(gpu), notation.comma_listed(tag)
    first, last = _moment(since, "since") or "", _moment(until, "until") or "~"
    return [
        run
        for run in found
        if (not ids or any(id_ in run.id for id_ in ids))
        and (not models or any(_names(name, run.model.lower()) for name in models))
        and (not names or gpus.named(run.gpu, names))
        and all(each in run.spec.get("tag", ()) for each in tags)
        and first <= run.started < last
    ], damaged


def _names(part: str, model: str) -> bool:
    """checkpoint-50 is no part of checkpoint-500."""
    return model.endswith(part) if NAME.fullmatch(short_name(part)) else part in model


def _moment(value: Moment, name: str) -> str | None:
    """As manifests spell it. A bare date stands for that whole day, in UTC."""
    if not value:
        return None
    try:
        moment = datetime.fromisoformat(text := str(value).strip())
    except ValueError:
        raise InputError(f"--{name}: write a date as 2027-01-31, or 2027-01-31T14:00") from None
    if name == "until" and len(text) <= len("2027-01-31"):
        moment += timedelta(days=1)
    return (moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)).isoformat(timespec="milliseconds")
