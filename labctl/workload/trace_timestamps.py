"""Parses a trace's timestamps, which are numbers or dates in any of the formats that spreadsheets write."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from labctl.core.errors import InputError


def are_numbers(stamps: Sequence[str]) -> bool:
    """Looks at the first two values, so that one bad number is reported as a bad number and not as a bad date."""
    return any(re.fullmatch(r"[\d\s.,'eE+]+", stamp) for stamp in stamps[:2])


def read_dates(stamps: Sequence[str], path: Path) -> list[float]:
    """Returns the seconds since the first date."""
    # A spreadsheet that shows only minutes and seconds, or only minutes, saves no more than that.
    with_seconds = re.compile(r"\d:\d\d:\d\d|T\d{6}")
    if (coarse := next((stamp for stamp in stamps if not with_seconds.search(stamp)), None)) is not None:
        raise InputError(f"{path}: the timestamp {coarse[:40]!r} is not a date with hours, minutes and seconds")
    try:
        return _since_first([datetime.fromisoformat(stamp) for stamp in stamps])
    except ValueError:
        pass
    month_first, day_first = (_localized_dates(stamps, path, day_first) for day_first in (False, True))
    if month_first and day_first and month_first != day_first:
        raise InputError(f"{path}: in {stamps[0]!r} either day or month could come first; write YYYY-MM-DD")
    if not (month_first or day_first):
        raise InputError(f"{path}: some dates have the day first and some the month; write YYYY-MM-DD")
    return month_first or day_first


def read_numbers(stamps: Sequence[str], path: Path) -> list[float]:
    """Chooses the decimal and thousands separators that fit every value in the file."""
    if all(stamp.isdecimal() for stamp in stamps):
        return [float(stamp) for stamp in stamps]
    candidates = []
    for point, group in (".,", ",."):
        pattern = re.compile(rf"(\d+|[1-9]\d{{0,2}}([{group}'\s]\d{{3}})+)([{point}]\d*)?([eE][-+]?\d{{1,2}})?")
        if (mismatch := next((stamp for stamp in stamps if not pattern.fullmatch(stamp)), None)) is None:
            candidates.append([float(re.sub(rf"[{group}'\s]", "", stamp).replace(point, ".")) for stamp in stamps])
    if not candidates:
        raise InputError(f"{path}: the timestamp {str(mismatch)[:40]!r} is not a number like the others")
    # A trace is in order of time, which shows that 1,020 after 950 is not 1.02.
    candidates = [numbers for numbers in candidates if numbers == sorted(numbers)] or candidates
    if candidates[0] != candidates[-1] and (comma := next((stamp for stamp in stamps if "," in stamp), None)):
        raise InputError(f"{path}: the comma in {comma} could mark decimals or thousands; write plain numbers")
    return candidates[0]


def _localized_dates(stamps: Sequence[str], path: Path, day_first: bool) -> list[float]:
    """Empty if some date cannot be read with this order of day and month."""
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
