"""Reads the rows of any table: CSV, TSV, JSON, JSON Lines (each also with gzip), xlsx and Parquet."""

import contextlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from labctl.core.errors import InputError
from labctl.files.delimited import read_delimited
from labctl.files.headers import ExpectedHeader
from labctl.files.json_items import read_json_items
from labctl.files.parquet import read_parquet
from labctl.files.rows import ABSENT, NumberedRows, normalize_name
from labctl.files.text import FileLimits, TextFile
from labctl.files.workbook import read_workbook

BATCH_LIMITS = FileLimits(max_bytes=16 << 30, max_lines=50_000_000, max_line_length=16 << 20)
_MAX_COLUMNS = 16_384
_FORMATS = {
    ".csv": ".csv", ".tsv": ".tsv", ".tab": ".tsv", ".jsonl": ".jsonl", ".ndjson": ".jsonl", ".json": ".jsonl",
    ".xlsx": ".xlsx", ".xlsm": ".xlsx", ".parquet": ".parquet", ".pq": ".parquet",
}  # fmt: skip
_UNSUPPORTED = {
    **dict.fromkeys((".zip", ".zst", ".bz2", ".xz", ".tar", ".tgz", ".7z"), "unpack it first"),
    **dict.fromkeys((".xls", ".ods", ".numbers"), "save it as .xlsx or .csv"),
    **dict.fromkeys((".arrow", ".feather", ".pkl"), "save it as .parquet or .jsonl"),
}


class TableContents(NamedTuple):
    header: list[str]
    # Every row has the same length as the header.
    rows: Iterator[list[Any]]


@dataclass(frozen=True)
class TableFile:
    path: Path
    encoding: str = "utf-8"
    limits: FileLimits = BATCH_LIMITS

    @cached_property
    def text(self) -> TextFile:
        return TextFile(self.path, self.limits, self.encoding)

    @cached_property
    def format(self) -> str:
        """.csv, .tsv, .jsonl (for any JSON), .xlsx, .parquet, or .txt for any other text."""
        compressed = self.path.suffix.lower() == ".gz"
        suffix = (Path(self.path.stem) if compressed else self.path).suffix.lower()
        by_suffix = _FORMATS.get(suffix, ".txt")
        if suffix in _UNSUPPORTED:
            raise InputError(f"{self.path} is a {suffix} file, which labctl does not read; {_UNSUPPORTED[suffix]}")
        if by_suffix in (".xlsx", ".parquet"):
            if compressed:
                raise InputError(f"{self.path} is a {suffix} file inside gzip; unpack it first")
            return by_suffix
        return ".jsonl" if self.text.begins_with(r'(\[\s*)?\{\s*"') else by_suffix

    @contextlib.contextmanager
    def opened(self, expected_header: ExpectedHeader) -> Iterator[TableContents]:
        """The header and the rows, with every cell as it was written. Titles and rows with no cell are left out."""
        if self.format == ".jsonl":
            with contextlib.closing(self._json_cells()) as rows:
                yield TableContents(next(rows), rows)
        else:
            with contextlib.closing(self._numbered_rows(expected_header, verbatim=True)) as numbered:
                yield TableContents(next(numbered)[1], map(itemgetter(1), numbered))

    def records(self, expected_header: ExpectedHeader) -> Iterator[tuple[str, Any]]:
        """Yields each row as a dict, or each JSON item unchanged, with its location for error messages."""
        return read_json_items(self.text, verbatim=False) if self.format == ".jsonl" else self._records(expected_header)

    def _records(self, expected_header: ExpectedHeader) -> Iterator[tuple[str, Any]]:
        rows = self._numbered_rows(expected_header, verbatim=False)
        _, header = next(rows)
        names = [normalize_name(column) for column in header]
        if repeated := [column for column in names if column and names.count(column) > 1]:
            raise InputError(f"{self.path} has the column {repeated[0]} twice; rename or remove one")
        place = f"{self.path}, {'row' if self.format in ('.xlsx', '.parquet') else 'line'}"
        for number, cells in rows:
            # Concatenated files repeat their header.
            if cells != header and (str(cells[0]).strip() or any(str(cell).strip() for cell in cells)):
                yield f"{place} {number}", dict(zip(header, cells, strict=False))

    def _numbered_rows(self, expected_header: ExpectedHeader, verbatim: bool) -> NumberedRows:
        if self.format == ".xlsx":
            return read_workbook(self.path, self.limits, expected_header)
        if self.format == ".parquet":
            return read_parquet(self.path, self.limits)
        return read_delimited(self.text, expected_header, verbatim)

    def _json_cells(self) -> Generator[list[Any], None, None]:
        header: dict[str, None] = {}
        for item in self._objects():
            if not item.keys() <= header.keys():
                header |= dict.fromkeys(item)
                if len(header) > _MAX_COLUMNS:
                    raise InputError(f"{self.path} has over {_MAX_COLUMNS:,} different keys; remove the unused ones")
        yield list(header)
        for item in self._objects():
            yield [item.get(key, ABSENT) for key in header]

    def _objects(self) -> Iterator[dict[str, Any]]:
        for where, item in read_json_items(self.text, verbatim=True):
            if isinstance(item, dict):
                yield item
            elif isinstance(item, str | list):
                yield {"input" if isinstance(item, str) else "messages": item}
            else:
                raise InputError(f"{where} is not a JSON object, a string or a list of messages")


def column_index(path: Path, header: list[str], column: str, option: str = "--column") -> int:
    """Looks for an exact match first, and then ignores case and spaces."""
    matches = [index for index, each in enumerate(header) if each == column]
    matches = matches or [index for index, each in enumerate(header) if normalize_name(each) == normalize_name(column)]
    if len(matches) != 1:
        names = ", ".join(header)[:300]
        raise InputError(
            f"{path} has {len(matches) or 'no'} columns named {column} ({option}); its columns are {names}"
        )
    return matches[0]
