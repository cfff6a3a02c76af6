"""One point of another tool's results, in labctl's terms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from labctl.core.records import Record
from labctl.core.redaction import clean
from labctl.core.results import Load, Point
from labctl.files.atomic import checksum
from labctl.measure.loadgen.exchange import FinishedRequest

NOT_STREAMED = "it was measured without streaming, so it holds no TTFT; run the tool again with streaming on"
RAMP_WARNING = "the tool raised the load gradually, and the figures include that time"


class UnsupportedError(Exception):
    """The file's layout is known, but it cannot be imported. The message says why."""


@dataclass
class ImportedPoint:
    # None if the file does not name it.
    model: str | None
    load: Load
    # In Unix seconds.
    started_s: float
    # Their times may have any origin, as long as all have the same.
    requests: list[FinishedRequest] = field(default_factory=list)
    # Set instead of the requests if the file does not say when each was sent.
    summary: Point | None = None
    # The fields of a spec that follow from the tool's settings.
    spec: dict[str, Any] = field(default_factory=dict)
    engine_settings: dict[str, Any] = field(default_factory=dict)
    gpu_count: int | None = None
    tokenizer: str | None = None
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # The assumptions that were made. They are shown once, during the import.
    notes: list[str] = field(default_factory=list)

    def note_concurrency_limit(self, limit: int | None) -> None:
        """Adds a problem if the limit may have delayed requests. Set `requests` first, as they can rule that out."""
        records = [each.record for each in self.requests]
        # A request's slot is freed a moment after its last token, so one below the limit may be the limit.
        if self.load.rate and limit and (not records or most_in_flight(records) >= limit - 1):
            self.problems.append(
                f"the tool's concurrency limit of {limit} can hold requests back, and that wait is not in the latencies"
            )


class UnreadPoint(NamedTuple):
    """A point that is read only on demand, so that a damaged or already stored one does not affect the others."""

    # Identifies the point, wherever its file is moved.
    source: str
    read: Callable[[], ImportedPoint]


def source_name(sha256: str, number: int = 0) -> str:
    """Stores hold these names, so a change to them would import every point again."""
    return f"{sha256[:20]}.{number}"


def unread_points(file: Path, readers: Sequence[Callable[[], ImportedPoint]]) -> list[UnreadPoint]:
    """For a file that its tool writes once and never appends to."""
    sha256 = str(checksum(file))
    return [UnreadPoint(source_name(sha256, number), read) for number, read in enumerate(readers)]


def measured_rate(sent_s: Sequence[float]) -> float:
    """The mean rate of a schedule or a trace, for which the file gives none."""
    return float(f"{(len(sent_s) - 1) / (max(sent_s) - min(sent_s) or 1):.3g}")


def rounded_length(mean_tokens: float) -> int:
    """Keeps two significant digits. Measured lengths vary a little, and must not split one workload into many."""
    return round(float(f"{mean_tokens:.2g}"))


def error_text(message: str | None) -> str:
    """The message of a failed request, as it is stored."""
    return clean(message or "no text came")[:500]


def most_in_flight(records: Sequence[Record]) -> int:
    """The highest number of requests that were in flight at the same time."""
    starts_s, ends_s = np.sort([each.start_s for each in records]), np.sort([each.end_s for each in records])
    return int((np.arange(1, len(records) + 1) - np.searchsorted(ends_s, starts_s, side="right")).max(initial=0))
