"""One model's answers to one file of prompts. Each attempt appends to a file of its own, a line for each row."""

import os
import secrets
import time
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, Self

import msgspec

from labctl.files.atomic import write
from labctl.core.timestamps import now
from labctl.studies.batch.replies import Reply, Sitting

_SYNC_EVERY_S = 2
_FILE_BITS = 16
_decode, _encode = msgspec.json.Decoder(Reply).decode, msgspec.json.Encoder().encode


def folder_of(store: Path, identity: str) -> Path:
    return store / "answers" / identity


class Appender:
    """A line reaches the system at the next `flush`, and the disk within two seconds."""

    def __init__(self, folder: Path, price_per_hour: float | None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / f"{now().replace(':', '')[:21]}-{secrets.token_hex(3)}.jsonl"
        self._price_per_hour, self._began_s = price_per_hour, time.monotonic()
        self._ready_s = self._synced_s = self._began_s

    def __enter__(self) -> Self:
        self._file = self._path.open("xb")
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            self.flush(sync=True)

    def ready(self) -> None:
        """The engine has started: until now it cost money, but was not being timed."""
        self._ready_s = time.monotonic()

    def add(self, reply: Reply) -> None:
        self._file.write(_encode(reply) + b"\n")

    def flush(self, sync: bool = False) -> None:
        self._file.flush()
        if sync or time.monotonic() - self._synced_s > _SYNC_EVERY_S:
            os.fsync(self._file.fileno())
            self._synced_s = now_s = time.monotonic()
            cost = self._price_per_hour and self._price_per_hour * (now_s - self._began_s) / 3600
            sitting = Sitting(time.time() - (now_s - self._ready_s), now_s - self._ready_s, cost)
            write(self._path.with_suffix(".json"), _encode(sitting).decode())


class Answers(ExitStack):
    """By row, without holding their text. An answer outranks a failure, and else the later one counts."""

    def __init__(self, folder: Path | None, rows: int) -> None:
        super().__init__()
        self._paths = sorted(folder.glob("[!.]*.json*")) if folder else []
        self._places = array("q", [-1]) * rows
        self.answered = bytearray(rows)
        # How many of the answers are not blank.
        self.with_text = 0
        self._files: list[BinaryIO] = [
            self.enter_context(path.open("rb")) for path in self._paths if path.suffix == ".jsonl"
        ]
        for number, file in enumerate(self._files):
            for offset, reply in _replies(file):
                if reply.row < rows and not self.answered[reply.row]:
                    self._places[reply.row], self.answered[reply.row] = offset << _FILE_BITS | number, not reply.error
                    self.with_text += bool(reply.text.strip())

    def __getitem__(self, row: int) -> Reply | None:
        if (place := self._places[row]) < 0:
            return None
        file = self._files[place & (1 << _FILE_BITS) - 1]
        file.seek(place >> _FILE_BITS)
        return _decode(file.readline())

    def sittings(self) -> list[Sitting]:
        """A file that was copied home twice while it grew is there twice, and counts once."""
        found = [
            (path.name[:28], msgspec.json.decode(path.read_bytes(), type=Sitting))
            for path in self._paths
            if path.suffix == ".json"
        ]
        return list(dict(sorted(found, key=lambda each: each[1].seconds)).values())


def _replies(file: BinaryIO) -> Iterator[tuple[int, Reply]]:
    offset = 0
    for line in file:
        with suppress(ValueError):  # A kill or a full disk cut it short; that row is asked again.
            yield offset, _decode(line)
        offset += len(line)
