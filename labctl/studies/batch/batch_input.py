"""Reads the input of a batch: the table of prompts and the list of models."""

import pickle
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labctl.core.errors import InputError
from labctl.core.matching import DEFAULT_MATCH, check_expected
from labctl.core.messages import text_of_message
from labctl.files.rows import normalize_name, text_of
from labctl.files.table_reader import TableFile, column_index
from labctl.files.text import SETTINGS_LIMITS, TextFile
from labctl.studies.batch.request_file import RequestEncoder
from labctl.workload.prompts_file import PromptReader


@dataclass(frozen=True)
class BatchInput:
    table: TableFile
    # The column of prompts. If it is empty, the column is found by its name.
    column: str = ""
    # The column of expected answers, and the rule of --match.
    expected: str | None = None
    match: str = DEFAULT_MATCH

    @property
    def default_output_format(self) -> str:
        """The input's own format, if labctl can write it. JSON Lines keeps the nested values of Parquet."""
        return {".parquet": ".jsonl", ".txt": ".csv"}.get(self.table.format, self.table.format)


@dataclass(frozen=True)
class InputSnapshot:
    """A copy of the input. The output is made from it, so an edit during a long batch cannot shift the rows."""

    source: BatchInput
    folder: Path
    header: list[str]
    row_count: int
    # How many rows have a prompt.
    prompt_count: int
    # The index of the column of expected answers.
    expected_index: int | None
    # What the user should know about how the rows are sent.
    notes: list[str]

    @property
    def request_file(self) -> Path:
        return self.folder / "prompts"

    def rows(self) -> Iterator[tuple[str | None, list[Any]]]:
        """Yields each row's last user message, which is None if the row has no prompt, and its cells."""
        with (self.folder / "rows").open("rb") as file:
            yield from (pickle.load(file) for _ in range(self.row_count))


def take_snapshot(source: BatchInput, folder: Path, encoder: RequestEncoder) -> InputSnapshot:
    """Copies the input into a private `folder`. Any fault in it is found here, before an engine starts."""
    table, path = source.table, source.table.path
    if table.format not in (".xlsx", ".parquet"):
        table.text.check()
    reader = PromptReader(source.column or None, prefer="input")
    row_count = prompt_count = 0
    with (
        table.opened(reader.expected_header) as (header, table_rows),
        (folder / "prompts").open("wb") as requests,
        (folder / "rows").open("wb") as rows,
    ):
        expected = column_index(path, header, source.expected, "--expected") if source.expected else None
        # The expected answer must not reach the model, whatever its column is called.
        hidden = None
        if expected is not None and normalize_name(header[expected]) != normalize_name(source.column or "input"):
            hidden = header[expected]
        reader.check_header(path, [name for name in header if name != hidden])
        try:
            for row_count, cells in enumerate(table_rows, 1):
                row = dict(zip(header, cells, strict=True))
                if hidden is not None:
                    del row[hidden]
                question = None
                if prompt := reader.prompt(row, f"{path}, row {row_count}"):
                    prompt_count += 1
                    if expected is not None:
                        check_expected(source.match, text_of(cells[expected]), prompt.where)
                    question = text_of_message(next(m for m in reversed(prompt.messages) if m["role"] == "user"))
                requests.write(encoder.line(prompt))
                rows.write(pickle.dumps((question, cells)))
        except RecursionError:
            raise InputError(f"{path}: row {row_count} is nested too deeply") from None
    if not prompt_count:
        raise InputError(f"{path} holds no prompt" + (f" in the column {source.column}" if source.column else ""))
    return InputSnapshot(source, folder, header, row_count, prompt_count, expected, [*reader.notes(), *encoder.notes()])


def read_models(path: Path) -> list[str]:
    """Reads one model from each line. Blank lines and comments after a # are ignored."""
    lines = TextFile(path, SETTINGS_LIMITS).lines()
    names = (re.sub(r"(^|\s)#.*", "", line).strip().strip("\"',;") for _, line in lines)
    if not (models := list(dict.fromkeys(filter(None, names)))):
        raise InputError(f"{path.name} lists no model; write one model on each line")
    return models
