"""The input of a batch, and the formats that its output can have."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from labctl.core.errors import InputError
from labctl.files.rows import ABSENT, encode, text_of
from labctl.files.table_reader import Contents, Table, column_index
from labctl.workload.prompts_file import PromptReader

__all__ = ["ABSENT", "FORMATS", "Contents", "Sheet", "encode", "format_of", "text_of"]

FORMATS = (".csv", ".tsv", ".xlsx", ".jsonl")
_ALIASES = {".ndjson": ".jsonl", ".json": ".jsonl", ".txt": ".csv", ".tab": ".tsv", ".xlsm": ".xlsx", "": ".csv"}


def format_of(path: Path) -> str:
    if (kind := _ALIASES.get(path.suffix.lower(), path.suffix.lower())) not in FORMATS:
        raise InputError(f"{path.name} is not one of {', '.join(FORMATS)}")
    return kind


@dataclass(frozen=True)
class Sheet:
    path: Path
    column: str = "input"
    encoding: str = "utf-8"

    @cached_property
    def _table(self) -> Table:
        return Table(self.path, self.encoding)

    def place(self, header: list[str], column: str, option: str = "--column") -> int:
        return column_index(self.path, header, column, option)

    def check_size(self) -> None:
        if self._table.format not in (".xlsx", ".parquet"):
            self._table.text.check()

    @contextlib.contextmanager
    def opened(self) -> Iterator[Contents]:
        with self._table.opened(PromptReader(self.column).wanted) as contents:
            yield contents
