"""A trace's timestamps: numbers or dates, as people and spreadsheets write them."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from labctl.core.errors import InputError


def are_numbers(stamps: Sequence[str]) -> bool:
    """Judged by the first two, so that one wrong value is reported as that and not as a wrong date."""
    return any(re.fullmatch(r"[\d\s.,'eE+]+", stamp) for stamp in stamps[:2])


def read_dates(stamps: Sequence[str], path: Path) -> list[float]:
    """Seconds since the first of them."""
    # A spreadsheet that shows only minutes and seconds, or only minutes, saves no more than that.
    whole = re.compile(r"\d:\d\d:\d\d|T\d{6}")
    if (coarse := next((stamp for stamp in stamps if not whole.search(stamp)), None)) is not None:
        raise InputError(f"{path}: the timestamp {coarse[:40]!r} is not a date with hours, minutes and seconds")
    try:
        return _since_first([datetime.fromisoformat(stamp) for stamp in stamps])
    except ValueError:
        pass
    month_first, day_first = (_spelt_dates(stamps, path, day_first) for day_first in (False, True))
    if month_first and day_first and month_first != day_first:
        raise InputError(f"{path}: in {stamps[0]!r} either day or month could come first; write YYYY-MM-DD")
    if not (month_first or day_first):
        raise InputError(f"{path}: some dates have the day first and some the month; write YYYY-MM-DD")
    return month_first or day_first


def read_numbers(stamps: Sequence[str], path: Path) -> list[float]:
    """Commas and points mean one thing in the whole file: the only thing that fits every value."""
    if all(stamp.isdecimal() for stamp in stamps):
        return [float(stamp) for stamp in stamps]
    readings = []
    for point, group in (".,", ",."):
        spelling = re.compile(rf"(\d+|[1-9]\d{{0,2}}([{group}'\s]\d{{3}})+)([{point}]\d*)?([eE][-+]?\d{{1,2}})?")
        if (odd := next((stamp for stamp in stamps if not spelling.fullmatch(stamp)), None)) is None:
            readings.append([float(re.sub(rf"[{group}'\s]", "", stamp).replace(point, ".")) for stamp in stamps])
    if not readings:
        raise InputError(f"{path}: the timestamp {str(odd)[:40]!r} is not a number like the others")
    # A trace is in order of time, which tells 950 before 1,020 from 0.95 before 1.02.
    readings = [numbers for numbers in readings if numbers == sorted(numbers)] or readings
    if readings[0] != readings[-1] and (comma := next((stamp for stamp in stamps if "," in stamp), None)):
        raise InputError(f"{path}: the comma in {comma} could mark decimals or thousands; write plain numbers")
    return readings[0]


def _spelt_dates(stamps: Sequence[str], path: Path, day_first: bool) -> list[float]:
    """Empty if the dates cannot all be read in that order."""
    from dateutil import parser

    moments = []
    for stamp in stamps:
        leading = re.match(r"(\d{1,2})[-./](\d{1,2})[-./]", stamp)
        if leading and int(leading[2 if day_first else 1]) > 12:
            return []
        try:
            moments.append(parser.parse(stamp, dayfirst=day_first and bool(leading)))
        except (ValueError, OverflowError):
            raise InputError(f"{path}: the timestamp {stamp[:40]!r} is not a date") from None
    return _since_first(moments)


def _since_first(moments: Sequence[datetime]) -> list[float]:
    if len({moment.tzinfo is None for moment in moments}) > 1:
        moments = [moment if moment.tzinfo else moment.replace(tzinfo=UTC) for moment in moments]
    return [(moment - moments[0]).total_seconds() for moment in moments]
