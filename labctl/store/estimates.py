"""Saves and reads the results of `labctl estimate`. They are not runs, so they have their own folder."""

from pathlib import Path

import msgspec

from labctl.core.results import ModelEstimate
from labctl.files.atomic import digest, write

_FOLDER = "estimates"


def save(store: Path, estimate: ModelEstimate) -> None:
    """The file is named by its content, so a repeated estimate is stored only once."""
    text = msgspec.json.format(msgspec.json.encode(estimate)).decode()
    write(store / _FOLDER / f"{digest(text)}.json", f"{text}\n")


def read_all(store: Path) -> tuple[list[ModelEstimate], list[str]]:
    """Returns the estimates, oldest first, and a message for each file that cannot be read."""
    estimates, errors = [], []
    for path in sorted(store.glob(f"{_FOLDER}/[!.]*.json"), key=lambda path: path.stat().st_mtime):
        try:
            estimates.append(msgspec.json.decode(path.read_bytes(), type=ModelEstimate))
        except (OSError, ValueError) as error:
            errors.append(f"cannot read {path}: {error}")
    return estimates, errors
