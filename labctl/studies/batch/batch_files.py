"""The files that a batch reads and writes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from labctl.core.errors import InputError
from labctl.files.outputs import OutputFile
from labctl.files.rows import text_of
from labctl.files.table_reader import TableFile
from labctl.studies.batch.sheet import Sheet


def output_format(source: Path, encoding: str) -> str:
    """That of the input, where labctl can write it. JSON Lines keeps the nested values of Parquet."""
    found = TableFile(source, encoding).format
    return {".parquet": ".jsonl", ".txt": ".csv"}.get(found, found)


@dataclass(frozen=True)
class Files:
    """The sheet's column is empty if the prompts are to be found by the usual names."""

    sheet: Sheet
    output: Path
    expected: str | None = None
    force: bool = False


class Outputs:
    """Making one checks that each file may be written."""

    def __init__(self, files: Files) -> None:
        paths = [files.output, *map(files.output.with_suffix, (".errors.csv", ".warnings.csv", ".html"))]
        if files.sheet.path.exists() and any(path.exists() and path.samefile(files.sheet.path) for path in paths):
            raise InputError("--output would replace the input; name another file")
        self.answers, self.errors, self.warnings, self.page = (OutputFile(path, files.force) for path in paths)

    @property
    def notices(self) -> list[str]:
        return [each.notice for each in (self.answers, self.errors, self.warnings, self.page) if each.notice]

    def has_more_answers(self, counts: Mapping[str, int]) -> bool:
        """Whether the output of an earlier run has more filled cells than this in any of these columns."""
        return any(_filled_cells(self.answers.path, column) > count for column, count in counts.items())


def _filled_cells(path: Path, column: str) -> int:
    sheet = Sheet(path, column)
    try:
        with sheet.opened() as contents:
            place = sheet.place(contents.header, column)
            return sum(bool(text_of(cells[place]).strip()) for cells in contents.rows)
    except InputError:  # There is no such file or column.
        return 0
