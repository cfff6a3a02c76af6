"""Stores one model's answers to one file of prompts.

Each attempt appends to its own JSON Lines file, with one line per row. A JSON file beside it holds its time and cost.
"""

import os
import secrets
import time
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, Self

import msgspec

from labctl.core.timestamps import now
from labctl.files.atomic import write

_SYNC_EVERY_S = 2
# A row's position is one integer: the byte offset of its line, and in these low bits the number of its file.
_FILE_BITS = 16
# An attempt's files are named by its start time and a random suffix, which together have this length.
_ATTEMPT_ID_LENGTH = 28


class Reply(msgspec.Struct, omit_defaults=True, gc=False):
    """The stored result of one row."""

    # Counted from 0, without the header.
    row: int
    text: str = ""
    error: str | None = None
    # Whether it ended at the token limit.
    cut: bool = False
    input_tokens: int | None = None
    output_tokens: int | None = None
    # Why an answer that is in the output did not end normally.
    warning: str | None = None
    # Whether `text` is the JSON of tool calls.
    tool_call: bool = False
    # With `error`: the request succeeded but gave no answer, so a retry is unlikely to help.
    withheld: bool = False

    @property
    def problem(self) -> str | None:
        """The warning to show. It is derived here for answers from version 0.2, which stored none."""
        if self.error or self.warning:
            return self.warning
        if self.cut:
            return "length: the answer was cut at the token limit"
        return None if self.text.strip() else "empty: the model ended its answer without any text"


class BatchAttempt(msgspec.Struct):
    """One engine start and the rows that it answered. The cost includes the start, and the time does not."""

    began_s: float
    seconds: float
    cost: float | None


_decode, _encode = msgspec.json.Decoder(Reply).decode, msgspec.json.Encoder().encode


class AnswerWriter:
    """Writes one attempt. A line reaches the operating system at the next `flush`, and the disk within two seconds."""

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

    def mark_engine_ready(self) -> None:
        self._ready_s = time.monotonic()

    def add(self, reply: Reply) -> None:
        self._file.write(_encode(reply) + b"\n")

    def flush(self, sync: bool = False) -> None:
        self._file.flush()
        if sync or time.monotonic() - self._synced_s > _SYNC_EVERY_S:
            os.fsync(self._file.fileno())
            self._synced_s = now_s = time.monotonic()
            cost = self._price_per_hour and self._price_per_hour * (now_s - self._began_s) / 3600
            attempt = BatchAttempt(time.time() - (now_s - self._ready_s), now_s - self._ready_s, cost)
            write(self._path.with_suffix(".json"), _encode(attempt))


class StoredAnswers(ExitStack):
    """Looks up answers by row, without holding their text in memory.

    If a row is stored several times, its first answer is used. If it has none, its last failure is used.
    """

    def __init__(self, folder: Path | None, rows: int) -> None:
        super().__init__()
        self._paths = sorted(folder.glob("[!.]*.json*")) if folder else []
        self._positions = array("q", [-1]) * rows
        self.answered = bytearray(rows)
        self.non_blank_count = 0
        self._files: list[BinaryIO] = [
            self.enter_context(path.open("rb")) for path in self._paths if path.suffix == ".jsonl"
        ]
        for number, file in enumerate(self._files):
            for offset, reply in _replies_with_offsets(file):
                if reply.row < rows and not self.answered[reply.row]:
                    self._positions[reply.row] = offset << _FILE_BITS | number
                    self.answered[reply.row] = not reply.error
                    self.non_blank_count += bool(reply.text.strip())

    def __getitem__(self, row: int) -> Reply | None:
        if (position := self._positions[row]) < 0:
            return None
        file = self._files[position & (1 << _FILE_BITS) - 1]
        file.seek(position >> _FILE_BITS)
        return _decode(file.readline())

    def attempts(self) -> list[BatchAttempt]:
        """An attempt that was downloaded twice while it ran has two files. Only the longer one counts."""
        copies = [
            (path.name[:_ATTEMPT_ID_LENGTH], msgspec.json.decode(path.read_bytes(), type=BatchAttempt))
            for path in self._paths
            if path.suffix == ".json"
        ]
        return list(dict(sorted(copies, key=lambda copy: copy[1].seconds)).values())


def _replies_with_offsets(file: BinaryIO) -> Iterator[tuple[int, Reply]]:
    offset = 0
    for line in file:
        with suppress(ValueError):  # A kill or a full disk truncated the line. That row is sent again.
            yield offset, _decode(line)
        offset += len(line)
