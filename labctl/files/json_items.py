"""Reads JSON Lines, a JSON array, or one JSON object."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import msgspec

from labctl.core.errors import InputError
from labctl.files.text import TextFile, check_size, too_many_entries

# A document cannot be streamed as JSON Lines can.
_MAX_DOCUMENT_BYTES = 1 << 30


def read_json_items(text: TextFile, verbatim: bool) -> Iterator[tuple[str, Any]]:
    """Yields each item with its location. If `verbatim`, a fraction is a Decimal, which keeps its exact digits."""
    float_hook = Decimal if verbatim else None
    where = path = str(text.path)
    try:
        if (items := _document(text, float_hook)) is not None:
            for number, item in enumerate(items, 1):
                yield f"{path}, item {number}", item
            return
        decode = msgspec.json.Decoder(float_hook=float_hook).decode
        for where, line in text.lines():
            yield where, decode(line)
    except (msgspec.DecodeError, RecursionError, ArithmeticError) as error:
        raise InputError(f"{where} is not valid JSON: {error}") from error


def _document(text: TextFile, float_hook: type[Decimal] | None) -> list[Any] | None:
    """The items of a file that is one JSON value. None if it must be JSON Lines."""
    is_array, is_indented = text.begins_with(r"\["), text.begins_with(r"[\[{]\s*\n")
    # No line of JSON Lines ends with a comma or an opening bracket.
    if not (is_array or is_indented or text.begins_with(r"[^\n]*[,\[{][ \t]*\n")):
        return None
    check_size(text.path, _MAX_DOCUMENT_BYTES)
    items: list[Any] = []

    def keep(kind: type, item: Any) -> Any:
        items.append(item)
        if text.limits.max_entries and len(items) > text.limits.max_entries:
            raise too_many_entries(text.path, text.limits)
        return kind()

    shape = list[_OpaqueItem] if is_array else _OpaqueItem
    try:
        msgspec.json.Decoder(shape, dec_hook=keep, float_hook=float_hook).decode(text.read_utf8())
    except msgspec.DecodeError:
        if is_indented:
            raise
        return None
    return items


class _OpaqueItem:
    """A type that msgspec does not know, so that it passes an array's items to the hook one by one."""

    __slots__ = ()
