"""Formats numbers and verdicts in the same way for every table."""

from typing import NamedTuple

from labctl.core.results import Point


class TextTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    # The indexes of the columns that hold text, which are aligned left.
    text_columns: tuple[int, ...] = (0,)


def figure(value: float | None) -> str:
    """Formats a number with at least three significant digits."""
    if value is None:
        return "-"
    return f"{value:.0f}" if abs(value) >= 99.95 or not value else f"{value:#.3g}"


def load_value(value: float) -> str:
    """Formats a rate or a concurrency with at most four significant digits, and no exponent."""
    return f"{float(f'{value:.4g}'):g}"


def share(value: float | None) -> str:
    """Formats a fraction as a percentage. It rounds down, so that 99.96% is not shown as 100%."""
    return "-" if value is None else f"{int(value * 1000 + 1e-9) / 10:g}%"


def verdict(point: Point, has_slo: bool = False) -> str:
    if not point.valid:
        return "NOT VALID"
    if point.saturated:
        return "saturated"
    return {None: "SLO unknown" if has_slo else "valid", True: "meets SLO", False: "misses SLO"}[point.slo_met]
