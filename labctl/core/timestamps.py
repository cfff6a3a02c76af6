"""Times as the store writes them: ISO 8601 in UTC, so that they sort as text."""

from datetime import UTC, datetime


def timestamp(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(timespec="milliseconds")


def now() -> str:
    return timestamp(datetime.now(UTC))
