"""A point's records as arrays in order of start, and the definitions of TTFT, TPOT and e2e."""

from collections.abc import Iterable
from functools import cached_property
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from labctl.core.records import Record

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


class Columns:
    """A missing value is NaN, and so is every latency of a request that failed."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.records = sorted(records, key=attrgetter("start_s"))
        self.ok: Flags = np.array([record.cause is None for record in self.records], dtype=bool)
        self.start_s = self["start_s"]
        self.end_s = self["end_s"]
        self.ttft_s = self.of_ok("first_s") - self.start_s
        self.e2e_s = self.of_ok("last_s") - self.start_s
        self.output_tokens = self.of_ok("output_tokens")
        later_tokens = np.where(self.output_tokens > 1, self.output_tokens - 1, np.nan)
        self.tpot_s: Floats = (self.e2e_s - self.ttft_s) / later_tokens

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, field: str) -> Floats:
        return np.array(list(map(attrgetter(field), self.records)), dtype=np.float64)

    def of_ok(self, field: str) -> Floats:
        return np.where(self.ok, self[field], np.nan)

    @cached_property
    def itl_s(self) -> NDArray[np.float32]:
        gaps = b"".join(record.gaps_s for record in self.records if record.cause is None)
        return np.frombuffer(gaps, dtype=np.float32)


def known(values: Floats) -> Floats:
    return values[~np.isnan(values)]
