"""Estimates in the store. They are no runs, and lie apart from them."""

from pathlib import Path

import msgspec

from labctl.core.results import Estimate
from labctl.files.atomic import digest, write

_FOLDER = "estimates"


def save(store: Path, estimate: Estimate) -> None:
    """The same estimate, made again, is stored once."""
    text = msgspec.json.format(msgspec.json.encode(estimate)).decode()
    write(store / _FOLDER / f"{digest(text)}.json", f"{text}\n")


def read_all(store: Path) -> tuple[list[Estimate], list[str]]:
    """Oldest first, and a message for each that cannot be read."""
    found, damaged = [], []
    for path in sorted(store.glob(f"{_FOLDER}/[!.]*.json"), key=lambda path: path.stat().st_mtime):
        try:
            found.append(msgspec.json.decode(path.read_bytes(), type=Estimate))
        except (OSError, ValueError) as error:
            damaged.append(f"cannot read {path}: {error}")
    return found, damaged
