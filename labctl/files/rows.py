"""Normalizes the column names and the cell values of a table."""

import functools
import re
from collections.abc import Generator, Iterable, Mapping
from typing import Any

import msgspec

from labctl.core.errors import InputError

# A table's header and then its rows, each with the number of its line or row.
NumberedRows = Generator[tuple[int, list[Any]], None, None]
# The value of a cell when its line of JSON lacks a key that other lines have.
ABSENT = msgspec.UNSET
encode = msgspec.json.Encoder(decimal_format="number").encode


@functools.lru_cache(maxsize=256)
def normalize_name(key: str) -> str:
    """A column's or a key's name in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", key).lower()


def with_normalized_keys(item: Any) -> dict[str, Any]:
    """A copy of a dict with its keys normalized by `normalize_name`. Empty if `item` is not a dict."""
    return {normalize_name(key): value for key, value in item.items()} if isinstance(item, dict) else {}


def text_of(cell: Any) -> str:
    if cell is None or cell is ABSENT:
        return ""
    return encode(cell).decode() if isinstance(cell, dict | list) else str(cell)


def has_value(cell: Any) -> bool:
    return cell is not None and cell is not ABSENT and cell != "" and cell != []


def first_value(row: Mapping[str, Any], keys: Iterable[str]) -> Any:
    for key in keys:
        if has_value(row[key]):
            return row[key]
    return None


def parsed_json(cell: Any, what: str, where: str) -> Any:
    """Parses a cell that holds a list or an object as JSON text."""
    try:
        return msgspec.json.decode(cell) if isinstance(cell, str) else cell
    except msgspec.DecodeError as error:
        raise InputError(f"{where}: {what} is not valid JSON: {error}") from error


def parse_count(value: object, where: str) -> int:
    """A whole number that is not negative, perhaps as a spreadsheet writes it: `1,032`, `32.0` or `3.2E+01`."""
    if type(value) is int and value >= 0:
        return value
    text = str(value).strip()
    if text.isdecimal() and len(text) < 19:
        return int(text)
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", text):
        raise InputError(f"{where}: {text} could be {text[:-4]} or {text[:-4]}000; write counts as plain digits")
    if re.fullmatch(r"[1-9]\d{0,2}([.,'\s]\d{3}){1,5}", text):
        return int(re.sub(r"\D", "", text))
    if match := re.fullmatch(r"\+?(\d{1,18})([.,]0*)?", text):
        return int(match[1])
    # With fewer decimals than its exponent, it may have been rounded.
    match = re.fullmatch(r"\d\.(\d{1,20})[eE]\+?0?(\d)", text)
    if match and len(match[1].rstrip("0")) <= int(match[2]) <= len(match[1]):
        return round(float(text))
    raise InputError(f"{where}: {text[:40]!r} is not a count of tokens")
