"""Figures and verdicts as every table spells them."""

from typing import NamedTuple

from labctl.core.results import Point


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    # The columns that hold words and not figures.
    words: tuple[int, ...] = (0,)


def figure(value: float | None) -> str:
    """At least three significant digits."""
    if value is None:
        return "-"
    return f"{value:.0f}" if abs(value) >= 99.95 or not value else f"{value:#.3g}"


def share(value: float | None) -> str:
    """Rounded down: 99.96% must not read as all."""
    return "-" if value is None else f"{int(value * 1000 + 1e-9) / 10:g}%"


def verdict(point: Point, has_slo: bool = False) -> str:
    if not point.valid:
        return "NOT VALID"
    if point.saturated:
        return "saturated"
    return {None: "SLO unknown" if has_slo else "valid", True: "meets SLO", False: "misses SLO"}[point.slo_met]
