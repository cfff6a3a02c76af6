"""The input of a batch."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from labctl.files.table_reader import TableContents, TableFile, column_index
from labctl.workload.prompts_file import PromptReader


@dataclass(frozen=True)
class Sheet:
    path: Path
    column: str = "input"
    encoding: str = "utf-8"

    @cached_property
    def _table(self) -> TableFile:
        return TableFile(self.path, self.encoding)

    def place(self, header: list[str], column: str, option: str = "--column") -> int:
        return column_index(self.path, header, column, option)

    def check_size(self) -> None:
        if self._table.format not in (".xlsx", ".parquet"):
            self._table.text.check()

    @contextlib.contextmanager
    def opened(self) -> Iterator[TableContents]:
        with self._table.opened(PromptReader(self.column).expected_header) as contents:
            yield contents
