"""Finds, reads and annotates the checkpoints of a training run on disk."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from labctl.checkpoints import checkpoint_layout, selectors, trainer_state
from labctl.checkpoints.checkpoint_layout import TRAINER_STATE, read_json
from labctl.checkpoints.selectors import INFO, NAME, ROUND, SELECTOR
from labctl.core.errors import InputError, explaining_os_errors
from labctl.core.results import Checkpoint
from labctl.core.timestamps import now
from labctl.files.atomic import write

_log = logging.getLogger(__name__)


def expand(names: Sequence[str]) -> list[str]:
    """Replaces each selector, such as DIR@latest, with the paths that it selects."""
    paths = []
    for name in names:
        if (match := SELECTOR.fullmatch(name)) and not Path(name).exists():
            chosen, notes = selectors.select(find(Path(match[1]).expanduser()), match[2], match[1])
            paths += [each.path for each in chosen]
            for note in notes:
                # The level that Python shows on standard error by default, in a command and in a notebook.
                _log.warning("".join(char if char.isprintable() else "\ufffd" for char in note))
        else:
            paths.append(name)
    return paths


def find(folder: Path) -> list[Checkpoint]:
    """Returns the checkpoints in the folder and its direct subfolders, oldest first.

    If the folder does not exist, it is taken as the NAME of the folders NAME_round_N.
    """
    try:
        if folder.is_dir():
            parents = [folder, *(each for each in folder.iterdir() if each.is_dir() and not NAME.fullmatch(each.name))]
        elif not (parents := [each for each in folder.parent.glob("*_round_*") if _experiment(each) == folder.name]):
            raise InputError(f"there is no folder {folder}")
        checkpoints = [
            read(each) for parent in parents for each in parent.iterdir() if NAME.fullmatch(each.name) and each.is_dir()
        ]
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error
    ordered = selectors.in_order(checkpoints)
    for series in selectors.by_series(ordered):
        # The trainer writes its state last, so the checkpoints after the last state may still be being saved.
        with_state = [index for index, each in enumerate(series) if Path(each.path, TRAINER_STATE).exists()]
        for each in series[with_state[-1] + 1 :] if with_state else []:
            if not selectors.problem(each):
                each.incomplete = f"it has no {TRAINER_STATE}, although earlier ones do"
    return ordered


def read(path: Path, files: Path | None = None, annotations: Path | None = None) -> Checkpoint:
    """If the checkpoint was copied, `files` and `annotations` are where its files and its annotations are now."""
    files, name = files or path, NAME.fullmatch(path.name)
    assert name
    info, folder = read_json(annotations or files / INFO) or {}, ROUND.fullmatch(path.absolute().parent.name)
    state, layout = trainer_state.read(files), checkpoint_layout.inspect(files)
    annotated = trainer_state.finite_numbers(info["metrics"]) if isinstance(info.get("metrics"), dict) else {}
    return Checkpoint(
        path=str(path),
        experiment=_experiment(path.absolute().parent),
        step=int(name[2]),
        round=info["round"] if type(info.get("round")) is int else folder and int(folder[2]),
        metrics=state.evaluations.get(int(name[2]), {}) | annotated,
        incomplete=layout.incomplete,
        unknown_layout=layout.unknown,
        trainer_directions=state.directions(),
    )


def annotate(path: Path, round_number: int | None, metrics: Mapping[str, float]) -> None:
    """Adds to the checkpoint's annotations, and keeps those that it already has."""
    info = read_json(path / INFO) if (path / INFO).exists() else {}
    if info is None or not isinstance(info.get("metrics", {}), dict):
        raise InputError(f"{path / INFO} is damaged; repair or delete it")
    info |= {"round": read(path).round if round_number is None else round_number, "timestamp": now()}
    with explaining_os_errors(f"cannot write {path / INFO}"):
        write(path / INFO, json.dumps(info | {"metrics": info.get("metrics", {}) | dict(metrics)}, indent=2) + "\n")


def _experiment(folder: Path) -> str:
    return match[1] if (match := ROUND.fullmatch(folder.name)) else folder.name
