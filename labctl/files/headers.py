"""Finds a table's header among its first lines, skipping any title above it."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from labctl.files.rows import normalize_name

TITLE_LINES = 50


class ExpectedHeader(NamedTuple):
    """How to recognize a header."""

    # Receives the cells of one line, each normalized by `rows.normalize_name`.
    matches: Callable[[Collection[str]], bool]
    # Completes "The file has no header with …".
    description: str


def find_header(top: Sequence[Sequence[str]], expected_header: ExpectedHeader) -> int | None:
    """The index of the header in a table's first rows."""
    if top and _is_plain_header(top, expected_header):
        return 0
    names = [[normalize_name(cell) for cell in row if cell.strip()] for row in top]
    matching = [index for index, row in enumerate(names) if expected_header.matches(row)]
    if not matching or _is_data(names, matching):
        return None
    return matching[1] if len(matching) > 1 and _is_title(top, names, *matching[:2]) else matching[0]


def _is_plain_header(top: Sequence[Sequence[str]], expected_header: ExpectedHeader) -> bool:
    """The usual case: the first row matches, names several columns, and no row is wider."""
    names = [normalize_name(cell) for cell in top[0] if cell.strip()]
    return len(names) > 1 and len(top[0]) == max(map(len, top)) and expected_header.matches(names)


def _is_data(names: Sequence[list[str]], matching: Sequence[int]) -> bool:
    """Whether the match is only a value, such as `text` in a column `type`, under a header that does not match."""
    first = matching[0]
    under_a_full_row = first > 0 and len(names[first - 1]) >= len(names[first]) > 1
    return under_a_full_row and any(names[other] != names[first] for other in matching[1:])


def _is_title(top: Sequence[Sequence[str]], names: Sequence[list[str]], first: int, second: int) -> bool:
    """Whether row `first` is a title such as "Prompts", which looks like a header, above the header in `second`."""
    width, below = len(names[second]), [row for row in top[second + 1 :] if any(row)]
    if not below or not top[first][0].strip() or any(cell.isdecimal() for cell in names[second]):
        return False
    if width == 1:
        return names[first] == ["prompts"] != names[second] and not any(names[first + 1 : second])
    is_narrower = len(names[first]) == 1 or len(top[first]) < width
    return is_narrower and all(len(row) < width for row in names[first:second]) and len(below[0]) >= width
