"""A point's records as arrays in order of start, and the definitions of TTFT, TTFAT, TPOT and e2e."""

from collections.abc import Callable, Iterable
from functools import cached_property
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from labctl.core.records import Record

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


class Timings:
    """The requests' times as arrays. A missing value is NaN, and so is every latency of a failed request.

    `column` returns the array of one field of the records.
    """

    # The fields of a record that this class reads.
    FIELDS = (
        "cause", "conversation", "turn", "start_s", "first_s", "first_answer_s", "last_s", "end_s", "output_tokens",
        "hidden_tokens", "reasoning_only",
    )  # fmt: skip

    def __init__(self, ok: Flags, column: Callable[[str], Floats]) -> None:
        self.ok, self._column = ok, column
        self.start_s = self["start_s"]
        self.end_s = self["end_s"]
        self.ttft_s = self.of_ok("first_s") - self.start_s
        self.e2e_s = self.of_ok("last_s") - self.start_s
        # The time to the first output: the TTFT, or the whole latency of an answer that is not streamed.
        self.first_output_s: Floats = np.fmin(self.ttft_s, self.e2e_s)
        self.output_tokens = self.of_ok("output_tokens")
        self.ttfat_s = self.of_ok("first_answer_s") - self.start_s
        hidden = np.nan_to_num(self["hidden_tokens"])
        later_tokens = self.output_tokens - hidden - 1
        decode_s = self.e2e_s - np.where(hidden > 0, self.ttfat_s, self.ttft_s)
        self.tpot_s: Floats = decode_s / np.where(later_tokens > 0, later_tokens, np.nan)

    def __len__(self) -> int:
        return len(self.ok)

    def __getitem__(self, field: str) -> Floats:
        return self._column(field)

    def of_ok(self, field: str) -> Floats:
        return np.where(self.ok, self[field], np.nan)

    @property
    def latencies_s(self) -> dict[str, Floats]:
        return {"ttft": self.ttft_s, "ttfat": self.ttfat_s, "tpot": self.tpot_s, "e2e": self.e2e_s}

    def latency_s(self, name: str) -> Floats:
        """The latencies that an SLO is checked against. A request that ended during its reasoning misses any TTFAT."""
        values_s = self.latencies_s[name]
        return np.where(self["reasoning_only"] == 1, np.inf, values_s) if name == "ttfat" else values_s


class RecordColumns(Timings):
    """Timings that also keep the records that they came from."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.records = ordered = sorted(records, key=attrgetter("start_s"))
        self.successes = [record for record in ordered if record.cause is None]
        ok = np.array([record.cause is None for record in ordered], dtype=bool)
        super().__init__(ok, lambda field: np.array(list(map(attrgetter(field), ordered)), dtype=np.float64))

    @cached_property
    def itl_s(self) -> NDArray[np.float32]:
        return np.frombuffer(b"".join(record.gaps_s for record in self.successes), dtype=np.float32)


def known(values: Floats) -> Floats:
    """Returns the values that are not NaN."""
    return values[~np.isnan(values)]
