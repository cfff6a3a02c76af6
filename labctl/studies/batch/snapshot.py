"""A sheet as it was read. The output is made from this, so an edit during a long batch cannot shift its rows."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labctl.core.errors import InputError
from labctl.core.messages import text_of_message
from labctl.files.rows import normalize_name
from labctl.files.table_reader import TableFile
from labctl.studies.batch.request_file import Encoder
from labctl.studies.batch.sheet import Sheet
from labctl.workload.prompts_file import PromptReader


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    header: list[str]
    count: int
    # How many rows have a prompt.
    asked: int
    # The place of the expected answers.
    truth: int | None
    # What the user should know about how the rows are sent.
    notes: list[str]

    @property
    def prompts(self) -> Path:
        return self.folder / "prompts"

    def rows(self) -> Iterator[tuple[str | None, list[Any]]]:
        """Each row's last question, which is None if the row has no prompt, and its cells."""
        with (self.folder / "rows").open("rb") as file:
            yield from (pickle.load(file) for _ in range(self.count))


def take(sheet: Sheet, expected: str | None, folder: Path, encoder: Encoder | None = None) -> Snapshot:
    """Into a private `folder`. Whatever is wrong with the sheet shows here, before an engine starts."""
    sheet.check_size()
    reader, encoder = PromptReader(sheet.column or None, prefer="input"), encoder or Encoder()
    count = asked = 0
    with (
        TableFile(sheet.path, sheet.encoding).opened(reader.expected_header) as (header, table),
        (folder / "prompts").open("wb") as prompts,
        (folder / "rows").open("wb") as rows,
    ):
        truth = sheet.place(header, expected, "--expected") if expected else None
        # The expected answer must not reach the model, whatever its column is called.
        hidden = (
            None
            if truth is None or normalize_name(header[truth]) == normalize_name(sheet.column or "input")
            else header[truth]
        )
        reader.check_header(sheet.path, [each for each in header if each != hidden])
        try:
            for count, cells in enumerate(table, 1):
                row = dict(zip(header, cells, strict=True))
                if hidden is not None:
                    del row[hidden]
                question = None
                if prompt := reader.prompt(row, f"{sheet.path}, row {count}"):
                    asked += 1
                    question = text_of_message(next(m for m in reversed(prompt.messages) if m["role"] == "user"))
                prompts.write(encoder.line(prompt))
                rows.write(pickle.dumps((question, cells)))
        except RecursionError:
            raise InputError(f"{sheet.path}: row {count} is nested too deeply") from None
    if not asked:
        raise InputError(f"{sheet.path} holds no prompt" + (f" under {sheet.column}" if sheet.column else ""))
    return Snapshot(folder, header, count, asked, truth, [*reader.notes(), *encoder.notes()])
