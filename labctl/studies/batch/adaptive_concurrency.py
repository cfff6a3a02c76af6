"""How many requests `batch` keeps in flight: enough to saturate the server, and not so many that it refuses them."""

import math
from dataclasses import dataclass

# A queue of up to this long, or of one request's service, keeps the server busy and harms nobody.
_HARMLESS_S = 1.0
_BACKING_OFF = 0.8


@dataclass
class Window:
    """It grows while requests hardly wait. Once the server has refused one, it feels its way as TCP does."""

    most: int
    size: float = 16
    _quickest_s: float = math.inf
    _cut_s: float = -math.inf

    @property
    def limit(self) -> int:
        return max(1, int(min(self.size, self.most)))

    def all_are_served(self) -> None:
        """Every request in a full window is getting text, so there may be room for as many again."""
        if self._cut_s == -math.inf:
            self.size = min(2 * self.size, self.most)

    def succeeded(self, ttft_s: float, e2e_s: float) -> None:
        self._quickest_s = min(self._quickest_s, ttft_s)
        wait_s = ttft_s - self._quickest_s
        step = 1 if self._cut_s == -math.inf else 1 / self.size
        self.size = max(2, min(self.size + (step if wait_s < max(_HARMLESS_S, e2e_s - wait_s) else -1), self.most))

    def refused(self, sent_s: float, now_s: float, in_flight: int) -> None:
        """Requests that were sent before the last cut say nothing about it."""
        if sent_s > self._cut_s:
            self.size, self._cut_s = max(1, _BACKING_OFF * min(self.size, in_flight + 1)), now_s
