"""Reads CSV and TSV files, with any common separator."""

import csv
import re
from collections.abc import Sequence
from itertools import islice
from typing import Any

from labctl.core.errors import InputError
from labctl.files.headers import TITLE_LINES, ExpectedHeader, find_header
from labctl.files.rows import NumberedRows
from labctl.files.text import TextFile

_SEPARATORS = (",", ";", "\t", "|")
# The separator for a table of one column, in which commas are part of the text.
_ONE_COLUMN = "\x1f"


def read_delimited(text: TextFile, expected_header: ExpectedHeader, verbatim: bool) -> NumberedRows:
    """Yields the header and then each row, padded to the header's length, with its line number.

    Unless `verbatim`, line ends in a cell become \\n and spaces after a separator are left out.
    """
    csv.field_size_limit(min(text.limits.max_line_length or text.limits.max_bytes, 1 << 30))
    with text.opened() as file:
        top = list(islice(file, TITLE_LINES))
    if not top:
        raise InputError(f"{text.path} is empty")
    if not (layout := _header_and_separator(top, expected_header)):
        raise InputError(f"{text.path} has no header with {expected_header.description}")
    skipped, separator = layout
    # If the header has a space after each separator, the rows have them too.
    spaced = separator in top[skipped] and not re.search(rf"{re.escape(separator)}(?! )", top[skipped])
    dialect: dict[str, Any] = {"delimiter": separator, "strict": True, "skipinitialspace": spaced or not verbatim}
    try:
        if text.may_have_too_many_entries:
            with text.opened() as file:
                reader = csv.reader(islice(file, skipped, None), **dialect)
                text.check_entries(filter(None, map(any, islice(reader, 1, None))))
        with text.opened(keep_line_ends=verbatim) as file:
            reader = csv.reader(islice(file, skipped, None), **dialect)
            header = next(reader)
            width, line = len(header), skipped + reader.line_num
            yield line, header
            for cells in reader:
                first_line, line = line + 1, skipped + reader.line_num
                if line > first_line and separator == "\t" and _are_joined_rows(cells, width):
                    raise InputError(
                        f"{text.path}, line {first_line}: a quote opens here and closes on line {line}, which joins "
                        "several rows into one cell. If the quote is part of the text, put the cell in "
                        'quotes and write that one twice (""); otherwise save the file as CSV or JSON Lines'
                    )
                if len(cells) != width:
                    if "".join(cells[width:]).strip():
                        raise InputError(
                            f"{text.path}, line {line} has more cells than the header; "
                            f"put quotes around any text that contains {separator!r}"
                        )
                    if not "".join(cells).strip():
                        continue
                    cells = cells[:width] + [""] * (width - len(cells))
                if width == 1 or any(cells):
                    yield line, cells
    except csv.Error as error:
        raise InputError(f"{text.path}, line {skipped + reader.line_num}: {error}; check the quotes") from error


def _header_and_separator(top: Sequence[str], expected_header: ExpectedHeader) -> tuple[int, str] | None:
    """The number of lines above the header, and the separator that splits it."""
    candidates: list[tuple[int, str]] = []
    for separator in _SEPARATORS:
        if any(separator in line for line in top):
            rows = _split(top, separator)
            if (index := find_header(rows, expected_header)) is not None and len(rows[index]) > 1:
                if index == 0:
                    return 0, separator
                candidates.append((index, separator))
    if candidates:
        return min(candidates, key=lambda each: each[0])
    index = find_header(_split(top, _ONE_COLUMN), expected_header)
    return None if index is None else (index, _ONE_COLUMN)


def _split(lines: Sequence[str], separator: str) -> list[list[str]]:
    return [next(csv.reader([line], delimiter=separator, skipinitialspace=True), []) for line in lines]


def _are_joined_rows(cells: Sequence[str], width: int) -> bool:
    """Whether each line of a row that spans lines is a complete row by itself.

    Some programs quote the cells of a TSV file and others never do, so a stray quote can join several rows.
    """
    lines = [line for line in re.split(r"[\r\n]+", "\t".join(cells)) if line]
    return len(lines) > 1 and all(line.count("\t") == width - 1 and line[0] != "\t" for line in lines)
