"""Writes the files of a batch: the input with the answers beside it, the lists of errors and warnings, and the page."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from labctl.core.errors import InputError
from labctl.files.outputs import OutputFile
from labctl.files.rows import text_of
from labctl.files.table_reader import TableFile, column_index
from labctl.files.table_writer import write_sheet
from labctl.studies.batch.answer_store import Reply, StoredAnswers
from labctl.studies.batch.batch_input import InputSnapshot
from labctl.studies.batch.batch_summary import BatchResult, ModelTotals, totals_table
from labctl.workload.prompts_file import PromptReader

_PAGE_ROWS = 1000


class _PageRow(NamedTuple):
    row: int
    prompt: str
    expected: str
    # Each model's reply, and whether it matches the expected answer.
    replies: list[tuple[Reply, bool]]


class BatchOutput:
    def __init__(self, path: Path, input_path: Path, force: bool) -> None:
        """Checks that each file may be written."""
        paths = [path, *map(path.with_suffix, (".errors.csv", ".warnings.csv", ".html"))]
        if input_path.exists() and any(each.exists() and each.samefile(input_path) for each in paths):
            raise InputError("--output would replace the input; name another file")
        self.path, self._force = path, force
        self._answers, self._errors, self._warnings, self._page = (OutputFile(each, force) for each in paths)

    @property
    def notices(self) -> list[str]:
        return [each.notice for each in (self._answers, self._errors, self._warnings, self._page) if each.notice]

    def write(self, snapshot: InputSnapshot, totals: list[ModelTotals], folders: Mapping[str, Path]) -> BatchResult:
        """Writes the answers that each model has in its folder, and counts them in its `totals`."""
        header = _header(snapshot.header, [each.model for each in totals])
        page_rows: list[_PageRow] = []
        with contextlib.ExitStack() as stack:
            stored = [
                stack.enter_context(StoredAnswers(folders.get(each.model), snapshot.row_count)) for each in totals
            ]

            def replies_to(row: int) -> list[Reply]:
                return [
                    answers[row] or Reply(row, error=f"not answered: {each.error or 'not sent yet'}")
                    for answers, each in zip(stored, totals, strict=True)
                ]

            def output_rows() -> Iterator[list[Any]]:
                for row, (prompt, cells) in enumerate(snapshot.rows()):
                    if prompt is None:
                        yield cells + [""] * len(totals)
                        continue
                    expected = "" if snapshot.expected_index is None else text_of(cells[snapshot.expected_index])
                    replies = [
                        (reply, each.add(reply, expected, snapshot.source.match))
                        for reply, each in zip(replies_to(row), totals, strict=True)
                    ]
                    if len(page_rows) < _PAGE_ROWS:
                        page_rows.append(_PageRow(row + 1, prompt, expected, replies))
                    yield cells + [None if reply.error else reply.text for reply, _ in replies]

            def write_list(
                file: OutputFile, count: int, title: str, reason: Callable[[Reply], str | None]
            ) -> str | None:
                if not count:
                    file.remove()
                    return None
                rows = (
                    [row + 1, prompt, each.model, reason(reply)]
                    for row, (prompt, _) in enumerate(snapshot.rows())
                    if prompt is not None
                    for each, reply in zip(totals, replies_to(row), strict=True)
                    if reason(reply)
                )
                columns = ["row", snapshot.source.column or "input", "model", title]
                with file.writing() as temporary:
                    write_sheet(temporary, columns, rows, untrusted_columns=2)
                return str(file.written)

            has_text = any(answers.non_blank_count for answers in stored)
            would_lose_answers = any(
                self._has_more_answers(column, answers, snapshot.prompt_count)
                for column, answers in zip(header[len(snapshot.header) :], stored, strict=True)
            )
            if would_lose_answers and has_text and not self._force:
                self._answers.divert("has answers that this run did not get")
                self._page.divert("shows those answers")
            if writes_output := has_text or not would_lose_answers:
                with self._answers.writing() as temporary:
                    write_sheet(temporary, header, output_rows(), untrusted_columns=len(totals))
            else:
                collections.deque(output_rows(), maxlen=0)  # The rows must still be counted.
            failed, warned = sum(each.failed for each in totals), sum(each.warnings for each in totals)
            errors = write_list(self._errors, failed, "error", lambda reply: reply.error)
            warnings = write_list(self._warnings, warned, "warning", lambda reply: reply.problem)
            for each, answers in zip(totals, stored, strict=True):
                each.finish(snapshot.row_count, answers.attempts())
        if writes_output:
            self._page.write(_render_page(snapshot, totals, page_rows))
        return BatchResult(str(self._answers.written), errors, str(self._page.written), totals, warnings, writes_output)

    def _has_more_answers(self, column: str, answers: StoredAnswers, prompt_count: int) -> bool:
        """Whether `answers` is incomplete, and the output of an earlier run has more filled cells in this column."""
        if answers.non_blank_count and answers.answered.count(1) >= prompt_count:
            return False
        path = self._answers.path
        try:
            with TableFile(path).opened(PromptReader(column).expected_header) as (header, rows):
                index = column_index(path, header, column, "--column")
                return sum(bool(text_of(cells[index]).strip()) for cells in rows) > answers.non_blank_count
        except InputError:  # There is no such file or column.
            return False


def _render_page(snapshot: InputSnapshot, totals: Sequence[ModelTotals], page_rows: Sequence[_PageRow]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    return templates.get_template("page.html.j2").render(
        name=snapshot.source.table.path.name,
        totals=totals,
        summary=totals_table(totals),
        page_rows=page_rows,
        rows=snapshot.row_count,
        has_expected=snapshot.expected_index is not None,
    )


def _header(input_header: list[str], models: Sequence[str]) -> list[str]:
    """Adds a column for each model. The input may be an earlier output, so a name that is taken gets a number."""
    header = list(input_header)
    for model in models:
        names = itertools.chain([model], (f"{model} ({number})" for number in itertools.count(2)))
        header.append(next(name for name in names if name not in header))
    return header
