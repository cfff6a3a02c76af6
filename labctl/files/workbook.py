"""Reads Excel workbooks."""

import re
import zipfile
from itertools import chain, islice
from pathlib import Path
from typing import Any

from labctl.core.errors import InputError
from labctl.files.headers import TITLE_LINES, ExpectedHeader, find_header
from labctl.files.rows import NumberedRows, text_of
from labctl.files.text import FileLimits, check_size, too_many_entries

_MAX_UNPACKED_BYTES = 2 << 30


def read_workbook(path: Path, limits: FileLimits, expected_header: ExpectedHeader) -> NumberedRows:
    """Yields the header and the rows of the first sheet that has the header. A formula gives its saved value."""
    import openpyxl

    check_size(path, limits.max_bytes)
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_BYTES:
                raise InputError(f"{path} unpacks to over {_MAX_UNPACKED_BYTES >> 30} GiB; save it as CSV")
        with path.open("rb") as file:
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # Some programs state them wrongly, and rows would be lost.
                rows = ([_value(cell) for cell in row] for row in sheet.iter_rows())
                top = list(islice(rows, TITLE_LINES))
                if (index := find_header([list(map(text_of, row)) for row in top], expected_header)) is None:
                    continue
                width = len(top[index])
                yield index + 1, list(map(text_of, top[index]))
                for number, cells in enumerate(chain(top[index + 1 :], rows), index + 2):
                    if any(cell is not None for cell in cells[width:]):
                        raise InputError(f"{path}, row {number} has cells to the right of the header; name that column")
                    if any(cell is not None for cell in cells):
                        if limits.max_entries and number - index - 1 > limits.max_entries:
                            raise too_many_entries(path, limits)
                        yield number, (cells + [None] * width)[:width]
                return
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on the errors of zipfile, zlib and the XML parser.
        raise InputError(f"cannot read {path} as a workbook: {error}") from error
    raise InputError(f"{path} has no header with {expected_header.description}")


def _value(cell: Any) -> Any:
    """An id such as 00123 may be stored as a number, with its zeros in the cell's format."""
    if type(value := cell.value) is int and re.fullmatch("00+", cell.number_format or ""):
        return f"{value:0{len(cell.number_format)}}"
    if not (isinstance(value, str) and "_x" in value):
        return value
    from openpyxl.utils.escape import unescape

    return unescape(value)
