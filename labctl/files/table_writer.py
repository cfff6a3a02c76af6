"""Writes CSV, TSV, xlsx and JSON Lines."""

import csv
import re
from collections.abc import Iterable, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

from labctl.core.errors import InputError, LabError
from labctl.files.rows import ABSENT, encode, text_of

_FORMATS = (".csv", ".tsv", ".xlsx", ".jsonl")
_ALIASES = {".ndjson": ".jsonl", ".json": ".jsonl", ".txt": ".csv", ".tab": ".tsv", ".xlsm": ".xlsx", "": ".csv"}
XLSX_ROWS, _XLSX_CHARACTERS = 1_048_575, 32_767
_XLSX_TYPES = (int, float, Decimal, date, time, timedelta)
_FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
_NUMBER = re.compile(r"[-+]\d+([.,]\d+)?")


def output_format(path: Path) -> str:
    """The format in which a file of this name is written."""
    if (kind := _ALIASES.get(path.suffix.lower(), path.suffix.lower())) not in _FORMATS:
        raise InputError(f"cannot write {path.name}: the name must end in one of {', '.join(_FORMATS)}")
    return kind


def escape_formula(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def write_sheet(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]], untrusted_columns: int) -> None:
    """The last `untrusted_columns` columns hold text such as a model's answers, so formulas in them are escaped."""
    kind = output_format(path)
    if kind == ".xlsx":
        _write_workbook(path, header, rows)
    elif kind == ".jsonl":
        with path.open("wb") as lines:
            for row in rows:
                lines.write(encode({k: v for k, v in zip(header, row, strict=True) if v is not ABSENT}) + b"\n")
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, delimiter="\t" if kind == ".tsv" else ",")
            trusted = len(header) - untrusted_columns
            writer.writerow([*header[:trusted], *map(escape_formula, header[trusted:])])
            for row in rows:
                texts = [cell if type(cell) is str else text_of(cell) for cell in row]
                writer.writerow([*texts[:trusted], *map(escape_formula, texts[trusted:])])


def _write_workbook(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("answers")

    def cell(value: Any) -> Any:
        if value is None or value is ABSENT:
            return None
        # A spreadsheet keeps 15 digits of a number, and has no time zones.
        if isinstance(value, _XLSX_TYPES) and not (
            (type(value) is int and abs(value) >= 10**15) or getattr(value, "tzinfo", None)
        ):
            return value
        # xlsx escapes the characters that XML cannot hold in this way.
        text = re.sub(
            r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[\dA-Fa-f]{4}_)", lambda m: f"_x{ord(m[0]):04X}_", text_of(value)
        )
        if len(text) > _XLSX_CHARACTERS:
            raise LabError(f"a cell is over xlsx's limit of {_XLSX_CHARACTERS:,} characters; write a .csv instead")
        text_cell = WriteOnlyCell(sheet, text)
        text_cell.data_type = "s"  # Otherwise text that begins with = would be a formula.
        return text_cell

    sheet.append(list(map(cell, header)))
    for row in rows:
        sheet.append(list(map(cell, row)))
    book.save(path)
