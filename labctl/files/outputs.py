"""Protects the user's files from being overwritten by a command's output.

A file is replaced or removed only if labctl wrote it and it is unchanged since, or `--force` is given.

    output = OutputFile(path, force)     # before any work: raises InputError if the file may not be replaced
    output.write(content)                # or: with output.writing() as temporary: ...
    output.written                       # where it went
    output.notice                        # a message for the user if that is not `path`, else None

The check is made again just before the file is replaced. If it has appeared or changed meanwhile, it is left alone,
even with `--force`, and the output is written next to it under an unused name.

The checksum of each output is kept in the user's state folder. It is therefore found with any `--results`, and
nothing is added to the folder of the output.
"""

import contextlib
import itertools
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from labctl.core.errors import InputError, explaining_os_errors
from labctl.files import atomic
from labctl.files.atomic import real_path


class OutputFile:
    def __init__(self, path: Path, force: bool = False) -> None:
        self.path = self.written = path
        with explaining_os_errors(f"cannot write {path}", "choose another --output"):
            _check_writable(path)
            checksum = atomic.checksum(path)
        # --force allows replacing the file's current content, but not an edit that is made later.
        self._replaceable = checksum if force else None
        self._diverted_because = "was changed while labctl was working"
        if not self._may_replace(path):
            raise InputError(f"{path} {_why_protected(path)}. Choose another --output, or pass --force to replace it")

    @property
    def notice(self) -> str | None:
        if self.written == self.path:
            return None
        return f"{self.path} {self._diverted_because}, so it was kept. The new output is in {self.written}."

    def divert(self, because: str) -> None:
        """Keeps the file that is there, and writes next to it. `because` follows the file's name in `notice`."""
        if self.written == self.path and self.path.exists():
            self.written, self._diverted_because = _unused_name(self.path), because

    def write(self, content: str | bytes) -> None:
        with self.writing() as temporary:
            temporary.write_bytes(content.encode() if isinstance(content, str) else content)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """Yields a temporary file to write to. A replaced file keeps its mode, and a link to it stays a link."""
        target = real_path(self.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = target.with_name(f".labctl-{secrets.token_hex(4)}{self.path.suffix}")
        try:
            temporary.touch(0o600 if target.exists() else 0o666, exist_ok=False)
            yield temporary
            atomic.sync(temporary)
            checksum = atomic.checksum(temporary)
            if target.is_file():
                with contextlib.suppress(PermissionError):  # Only a member of the group may set it.
                    os.chown(temporary, -1, target.stat().st_gid)
                shutil.copymode(target, temporary)
            if not self._may_replace(self.written):
                self.written = _unused_name(self.path)
            if self.written != self.path and target.parent != real_path(self.written).parent:
                # The link points elsewhere, perhaps to another file system.
                shutil.move(temporary, self.written)
            else:
                temporary.replace(real_path(self.written))
            self._replaceable = checksum
            store_checksum(self.written, checksum)
        finally:
            temporary.unlink(missing_ok=True)

    def remove(self) -> None:
        """Removes the file of an earlier run. One that has changed meanwhile is left alone."""
        if self.written.is_file() and self._may_replace(self.written):
            real_path(self.written).unlink()
            with contextlib.suppress(OSError, RuntimeError):
                _checksum_file(self.written).unlink()

    def _may_replace(self, path: Path) -> bool:
        if not path.exists():
            return True
        checksum = atomic.checksum(path)
        is_ours = checksum == stored_checksum(path) and bool(path.stat().st_mode & 0o222)
        return checksum is not None and (is_ours or checksum == self._replaceable)


def _check_writable(path: Path) -> None:
    target = real_path(path)
    if os.path.lexists(target) and not target.is_file():
        raise InputError(f"cannot write {path}: it is {'a folder' if target.is_dir() else 'not a regular file'}")
    folder = next(each for each in target.parents if each.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"cannot write {path}: {folder} is not a writable folder")


def _why_protected(path: Path) -> str:
    if (known := stored_checksum(path)) is None:
        return "exists, and labctl has no record of writing it"
    return "is read-only" if known == atomic.checksum(path) else "was edited after labctl wrote it"


def _unused_name(path: Path) -> Path:
    names = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(name for name in names if not os.path.lexists(name))


def _checksum_file(path: Path) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state, "labctl", "outputs", atomic.digest(ascii(str(real_path(path)))))


def stored_checksum(path: Path) -> str | None:
    """The checksum of what labctl last wrote there."""
    try:
        return _checksum_file(path).read_text(encoding="utf-8")
    except (OSError, RuntimeError):  # RuntimeError means that the user has no home folder.
        return None


def store_checksum(path: Path, checksum: str | None) -> None:
    """If this fails, the output is still written, and the next run asks for --force."""
    with contextlib.suppress(OSError, RuntimeError):
        atomic.write(_checksum_file(path), checksum or "")
