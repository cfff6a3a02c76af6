"""Creates, saves and reads the folders of runs.

The process that writes a run holds a lock on a file in its folder. The operating system releases the lock however the
process ends. So a run that says "running" and is not locked was interrupted, even if its disk was too full to record
that.
"""

import contextlib
import fcntl
import os
import re
import secrets
import shutil
from datetime import datetime
from pathlib import Path
from typing import Self

import msgspec

from labctl.core import redaction
from labctl.core.errors import explaining_os_errors
from labctl.core.results import FORMAT_VERSION, Run
from labctl.core.timestamps import now
from labctl.files.atomic import write

MANIFEST = "manifest.json"
_LOCK = ".writing"
# Version 0.2 had no `output_check_failed` field. It stored a note that begins with exactly this text.
_OUTPUT_CHECK_NOTE_0_2 = "The converted model's greedy output is not sane"
_decode = msgspec.json.Decoder(Run).decode


class _Version(msgspec.Struct):
    format_version: int


def root(given: Path | str | None = None) -> Path:
    return Path(given or os.environ.get("LABCTL_RESULTS") or "results").expanduser().absolute()


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", text.lower()).strip("-.")[:80]


class RunFolder:
    """A run's folder, which only this process writes. A run that has no id yet gets a new folder.

    Entering the context creates and locks the folder. `save` writes the manifest.
    """

    def __init__(self, store: Path, run: Run) -> None:
        self.run, self._is_new = run, not run.id
        run.started = run.started or now()
        run.id = run.id or f"{datetime.fromisoformat(run.started):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
        group = "-".join((run.tool.replace("-", ""), _slug(Path(run.model).name) or "model", _slug(run.gpu)))
        self.path = store / group / run.id
        run.path = str(self.path)

    def __enter__(self) -> Self:
        with explaining_os_errors(f"cannot write results to {self.path.parents[1]}", "choose another --results"):
            self.path.mkdir(parents=True, exist_ok=not self._is_new)
            self._lock = (self.path / _LOCK).open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            self.save()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()
        (self.path / _LOCK).unlink(missing_ok=True)

    def save(self) -> None:
        # The path is not stored, because a store may be copied or mounted somewhere else.
        manifest = msgspec.json.encode(msgspec.structs.replace(self.run, path=""))
        write(self.path / MANIFEST, msgspec.json.format(manifest) + b"\n")

    def discard(self) -> None:
        """Deletes the folder of a run that measured nothing because its input was wrong."""
        shutil.rmtree(self.path, ignore_errors=True)


def read_run(folder: Path) -> Run:
    """Raises OSError or ValueError if the manifest cannot be read."""
    manifest = (folder / MANIFEST).read_bytes()
    if (version := msgspec.json.decode(manifest, type=_Version).format_version) > FORMAT_VERSION:
        raise ValueError(f"it has format version {version}, which needs a newer labctl")
    run = _decode(manifest)
    if run.status == "running" and not _is_locked(folder / _LOCK):
        run = _decode((folder / MANIFEST).read_bytes())  # It may have finished since the first read.
        if run.status == "running":
            run.status = "interrupted"
    try:
        run.spec = redaction.public_fields(run.spec)  # Version 0.2 hid less. It stored --tool-arg as it was given.
    except (TypeError, AttributeError) as error:
        raise ValueError(f"its spec is damaged: {error}") from error
    run.path = str(folder)
    for tag in run.tags if run.study == "confirm" else ():
        if tag.startswith("confirms-"):  # Release 0.2 linked a confirmation to its search with this tag.
            run.confirms = tag.removeprefix("confirms-")
    run.output_check_failed |= any(note.startswith(_OUTPUT_CHECK_NOTE_0_2) for note in run.notes)
    return run


def list_runs(store: Path) -> tuple[list[Run], list[str]]:
    """Returns the runs, oldest first, and a message for each manifest that cannot be read."""
    runs, errors = [], []
    # The path may be a whole store, a group of runs in it, or a single run.
    for manifest in (path for depth in range(3) for path in store.glob("*/" * depth + MANIFEST)):
        try:
            runs.append(read_run(manifest.parent))
        except (OSError, ValueError) as error:
            errors.append(f"cannot read {manifest}: {error}")
    return sorted(runs, key=lambda run: run.started), errors


def _is_locked(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError), path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
