"""One point of another tool's results, in labctl's terms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from labctl.core.records import Record
from labctl.core.results import Load, Point
from labctl.files.atomic import checksum
from labctl.measure.loadgen.exchange import Finished

NOT_STREAMED = "it was measured without streaming, so it holds no TTFT; run the tool again with streaming on"
RAMP_WARNING = "the tool raised the load gradually, and the figures include that time"


class UnsupportedError(Exception):
    """The file's layout is known, but it cannot be imported. The message says why."""


@dataclass
class Found:
    # None if the file does not name it.
    model: str | None
    load: Load
    # In Unix seconds.
    started_s: float
    # On any one clock.
    requests: list[Finished] = field(default_factory=list)
    # In place of the requests, if the file does not say when each was sent.
    summary: Point | None = None
    # Those of a spec's fields that the tool's settings tell.
    spec: dict[str, Any] = field(default_factory=dict)
    engine_settings: dict[str, Any] = field(default_factory=dict)
    gpu_count: int | None = None
    tokenizer: str | None = None
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # What had to be assumed. These are shown once, at the import.
    notes: list[str] = field(default_factory=list)

    def note_concurrency_limit(self, limit: int | None) -> None:
        """Call it once the requests are known: they can show that the limit was never reached."""
        records = [each.record for each in self.requests]
        # A request's slot is freed a moment after its last token, so one below the limit may be the limit.
        if self.load.rate and limit and (not records or most_in_flight(records) >= limit - 1):
            self.problems.append(
                f"the tool's concurrency limit of {limit} can hold requests back, and that wait is not in the latencies"
            )


class Entry(NamedTuple):
    """A point that is not read yet, so that one which is damaged, or already stored, does not affect the others."""

    # Identifies the point, wherever its file is moved.
    source: str
    read: Callable[[], Found]


def source_name(sha256: str, number: int = 0) -> str:
    """Stores hold these names, so a change to them would import every point again."""
    return f"{sha256[:20]}.{number}"


def entries_of(file: Path, readers: Sequence[Callable[[], Found]]) -> list[Entry]:
    """For a file that its tool writes once and never appends to."""
    sha256 = str(checksum(file))
    return [Entry(source_name(sha256, number), read) for number, read in enumerate(readers)]


def measured_rate(sent_s: Sequence[float]) -> float:
    """For a schedule or a trace, which states no rate."""
    return float(f"{(len(sent_s) - 1) / (max(sent_s) - min(sent_s) or 1):.3g}")


def most_in_flight(records: Sequence[Record]) -> int:
    """The most requests that were in flight at once."""
    starts_s, ends_s = np.sort([each.start_s for each in records]), np.sort([each.end_s for each in records])
    return int((np.arange(1, len(records) + 1) - np.searchsorted(ends_s, starts_s, side="right")).max(initial=0))
