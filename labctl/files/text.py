"""A text file, plain or compressed with gzip, that is checked once and then read as a stream."""

import codecs
import contextlib
import gzip
import io
import re
import stat
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TextIO

from labctl.core.errors import InputError, explaining_os_errors

_CHUNK = 1 << 16


@dataclass(frozen=True)
class FileLimits:
    max_bytes: int
    # The most rows or items that are not blank, and the word for them in an error message.
    max_entries: int | None = None
    entries: str = "rows"
    max_lines: int | None = None
    max_line_length: int | None = None


SETTINGS_LIMITS = FileLimits(max_bytes=1 << 20)


@dataclass(frozen=True)
class TextFile:
    path: Path
    limits: FileLimits
    # None for a kind of file to which --encoding does not apply. It is UTF-8.
    encoding: str | None = None

    @contextlib.contextmanager
    def opened(self, keep_line_ends: bool = False) -> Iterator[TextIO]:
        self.check()
        with self._decoded(keep_line_ends) as file:
            yield file

    def read(self) -> str:
        with self.opened() as file:
            return file.read()

    def read_utf8(self) -> bytes:
        """The whole text. As bytes it can take a quarter of the memory that a string would."""
        with self.opened(keep_line_ends=True) as file, io.BytesIO() as whole:
            while chunk := file.read(_CHUNK):
                whole.write(chunk.encode())
            return whole.getvalue()

    def lines(self) -> Iterator[tuple[str, str]]:
        """The lines that are not blank, stripped, each with its location for error messages."""
        if self.may_have_too_many_entries:
            with self.opened() as file:
                self.check_entries(filter(None, map(str.strip, file)))
        path = str(self.path)
        with self.opened() as file:
            for number, line in enumerate(map(str.strip, file), 1):
                if line:
                    yield f"{path}, line {number}", line

    def begins_with(self, pattern: str) -> bool:
        return bool(re.match(rf"\s*{pattern}", self._scanned[0]))

    def check(self) -> None:
        """Rejects a file that is too large or is not text. This is much faster than parsing it."""
        _ = self._scanned

    @property
    def may_have_too_many_entries(self) -> bool:
        return self.limits.max_entries is not None and self._scanned[1] >= self.limits.max_entries

    def check_entries(self, entries: Iterable[object]) -> None:
        """Raises InputError if there are too many entries, without keeping them in memory."""
        if next(islice(entries, self.limits.max_entries, None), None):
            raise too_many_entries(self.path, self.limits)

    @cached_property
    def _scanned(self) -> tuple[str, int]:
        """The beginning of the text, and the number of its lines."""
        limits, beginning = self.limits, ""
        lines = line_length = 0
        with self._decoded(keep_line_ends=False) as file:
            while chunk := file.read(_CHUNK):
                beginning = beginning or chunk
                if "\0" in chunk:
                    line = lines + chunk.count("\n", 0, chunk.index("\0")) + 1
                    option = ", or pass --encoding utf-16" if self.encoding else ""
                    raise InputError(
                        f"{self.path}, line {line} has a NUL character, as binary and UTF-16 files do; "
                        f"remove it or save it as UTF-8{option}"
                    )
                if file.buffer.tell() > limits.max_bytes:
                    raise too_large(self.path, limits.max_bytes)
                line_ends = chunk.count("\n")
                lines += line_ends
                line_length += chunk.find("\n") if line_ends else len(chunk)
                if limits.max_lines and lines > limits.max_lines:
                    raise InputError(f"{self.path} is over the limit of {limits.max_lines:,} lines; split it")
                if limits.max_line_length and line_length >= limits.max_line_length:
                    raise InputError(f"{self.path} has a line of over {limits.max_line_length >> 20} MiB; shorten it")
                if line_ends:
                    line_length = len(chunk) - chunk.rfind("\n")
        return beginning, lines

    @cached_property
    def _in_memory(self) -> bytes | None:
        """The content of a pipe, which can be read only once, or of a small file. None for any other."""
        if stat.S_ISREG((status := self.path.stat()).st_mode):
            check_size(self.path, self.limits.max_bytes)
            return self.path.read_bytes() if status.st_size <= _CHUNK else None
        max_bytes = min(self.limits.max_bytes, 1 << 30)
        with self.path.open("rb") as pipe:
            if len(data := pipe.read(max_bytes + 1)) > max_bytes:
                raise too_large(self.path, max_bytes)
        return data

    @contextlib.contextmanager
    def _decoded(self, keep_line_ends: bool) -> Iterator[TextIO]:
        encoding = self.encoding or "utf-8"
        try:
            codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
            "".encode(codec)  # Rejects a codec that is not for text, such as base64.
        except (LookupError, ValueError):
            raise InputError(f"--encoding {encoding} is not known; try euc-kr, cp1252 or utf-16") from None
        try:
            with self.path.open("rb") if self._in_memory is None else io.BytesIO(self._in_memory) as raw:
                unpacked = gzip.GzipFile(fileobj=raw) if self.path.suffix.lower() == ".gz" else raw
                with io.TextIOWrapper(unpacked, codec, newline="" if keep_line_ends else None) as file:
                    yield file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{self.path} is not a complete gzip file: {error}") from error
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from error
        except UnicodeError:
            option = ", or name its encoding with --encoding, such as euc-kr, cp1252 or utf-16" if self.encoding else ""
            raise InputError(f"{self.path} is not {encoding.upper()} text; save it as UTF-8{option}") from None


def check_size(path: Path, max_bytes: int) -> None:
    with explaining_os_errors(f"cannot read {path}"):
        if path.stat().st_size > max_bytes:
            raise too_large(path, max_bytes)


def too_large(path: Path, max_bytes: int) -> InputError:
    limit = f"{max_bytes >> 30} GiB" if max_bytes > 1 << 30 else f"{max_bytes >> 20:,} MiB"
    return InputError(f"{path} is over the limit of {limit}; use a smaller file")


def too_many_entries(path: Path, limits: FileLimits) -> InputError:
    return InputError(f"{path} is over the limit of {limits.max_entries:,} {limits.entries}; use a smaller file")
