"""Puts the models' answers beside the rows that they answer: the output, the errors and the page."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from msgspec import Struct

from labctl.core.formatting import TextTable, figure, share
from labctl.core.notation import short_name
from labctl.files.outputs import OutputFile
from labctl.files.rows import text_of
from labctl.files.table_writer import write_sheet
from labctl.studies.batch.answer_store import Answers
from labctl.studies.batch.batch_files import Files, Outputs
from labctl.studies.batch.replies import Reply, Tally
from labctl.studies.batch.snapshot import Snapshot

PAGE_ROWS = 1000


class Share(Struct):
    """Where one model's answers lie, and why it stopped short, if it did."""

    model: str
    gpu: str
    folder: str | None = None
    error: str | None = None


class Merged(Struct):
    output: str
    # None if no row failed.
    errors: str | None
    page: str
    models: list[Tally]
    # None if every answer ended normally.
    warnings: str | None = None
    # False if no row was answered, and the output and the page of an earlier run were kept.
    written: bool = True


class _Shown(NamedTuple):
    row: int
    prompt: str
    expected: str
    replies: list[tuple[Reply, bool]]


def merge(files: Files, outputs: Outputs, sheet: Snapshot, shares: Sequence[Share]) -> Merged:
    tallies = [Tally(model=each.model, gpu=each.gpu, error=each.error) for each in shares]
    header = _header(sheet.header, shares)
    shown: list[_Shown] = []
    with contextlib.ExitStack() as stack:
        kept = [
            stack.enter_context(Answers(Path(each.folder) if each.folder else None, sheet.count)) for each in shares
        ]

        def replies_to(row: int) -> list[Reply]:
            return [
                answers[row] or Reply(row, error=f"not answered: {each.error or 'not yet asked'}")
                for answers, each in zip(kept, shares, strict=True)
            ]

        def merged() -> Iterator[list[Any]]:
            for row, (prompt, cells) in enumerate(sheet.rows()):
                if prompt is None:
                    yield cells + [""] * len(shares)
                    continue
                expected = "" if sheet.truth is None else text_of(cells[sheet.truth])
                replies = [
                    (each, tally.add(each, expected)) for each, tally in zip(replies_to(row), tallies, strict=True)
                ]
                if len(shown) < PAGE_ROWS:
                    shown.append(_Shown(row + 1, prompt, expected, replies))
                yield cells + [None if each.error else each.text for each, _ in replies]

        def list_rows(output: OutputFile, count: int, title: str, reason: Callable[[Reply], str | None]) -> str | None:
            if not count:
                output.remove()
                return None
            rows = (
                [row + 1, prompt, each.model, reason(reply)]
                for row, (prompt, _) in enumerate(sheet.rows())
                if prompt is not None
                for each, reply in zip(shares, replies_to(row), strict=True)
                if reason(reply)
            )
            with output.writing() as temporary:
                write_sheet(
                    temporary, ["row", files.sheet.column or "input", "model", title], rows, untrusted_columns=2
                )
            return str(output.written)

        columns = zip(header[len(sheet.header) :], kept, strict=True)
        incomplete = {name: each.with_text for name, each in columns if _is_incomplete(each, sheet.asked)}
        has_text, would_lose = any(each.with_text for each in kept), outputs.has_more_answers(incomplete)
        if would_lose and has_text and not files.force:
            outputs.answers.divert("has answers that this run did not get")
            outputs.page.divert("shows those answers")
        if keeps_earlier := would_lose and not has_text:
            collections.deque(merged(), maxlen=0)  # Only to count.
        else:
            with outputs.answers.writing() as temporary:
                write_sheet(temporary, header, merged(), untrusted_columns=len(shares))
        errors = list_rows(outputs.errors, sum(each.failed for each in tallies), "error", lambda reply: reply.error)
        warnings = list_rows(
            outputs.warnings, sum(each.warnings for each in tallies), "warning", lambda reply: reply.problem
        )
        for tally, each in zip(tallies, kept, strict=True):
            tally.close(sheet.count, each.sittings())
    if not keeps_earlier:
        outputs.page.write(_page(files.sheet.path.name, sheet, tallies, shown))
    return Merged(str(outputs.answers.written), errors, str(outputs.page.written), tallies, warnings, not keeps_earlier)


def _is_incomplete(answers: Answers, asked: int) -> bool:
    return not answers.with_text or answers.answered.count(1) < asked


def _page(name: str, sheet: Snapshot, tallies: Sequence[Tally], shown: Sequence[_Shown]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    known = {"name": name, "tallies": tallies, "summary": summary(tallies), "shown": shown, "rows": sheet.count}
    return templates.get_template("page.html.j2").render(known, has_expected=sheet.truth is not None)


def summary(tallies: Sequence[Tally]) -> TextTable:
    short = [short_name(each.model) for each in tallies]
    columns = {
        "model": [name if short.count(name) == 1 else each.model for name, each in zip(short, tallies, strict=True)],
        **{name: [str(getattr(each, name)) for each in tallies] for name in ("rows", "failed", "cut")},
        "tok in": [str(each.input_tokens or "-") for each in tallies],
        "tok out": [str(each.output_tokens or "-") for each in tallies],
        "time s": [figure(each.seconds) for each in tallies],
        "tok/s": [figure(each.output_tokens_per_s) for each in tallies],
    }
    if any(each.warnings > each.cut for each in tallies):
        columns["warnings"] = [str(each.warnings) for each in tallies]
    if any(each.cost for each in tallies):
        columns["cost"] = [figure(each.cost) for each in tallies]
    if any(each.expected for each in tallies):
        columns["match"] = [share(each.match_share) for each in tallies]
    return TextTable(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])


def _header(own: list[str], shares: Sequence[Share]) -> list[str]:
    """An earlier output may be the input, and have a column for this model already."""
    header = list(own)
    for each in shares:
        names = itertools.chain([each.model], (f"{each.model} ({number})" for number in itertools.count(2)))
        header.append(next(name for name in names if name not in header))
    return header
