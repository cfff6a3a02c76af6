"""How many requests `batch` keeps in flight: enough to saturate the server, and not so many that it refuses them."""

import math
from dataclasses import dataclass

# Queueing is acceptable up to this time, or up to the time that the request itself takes. It keeps the server busy.
_ACCEPTABLE_WAIT_S = 1.0
_BACKOFF_FACTOR = 0.8


@dataclass
class AdaptiveConcurrency:
    """Works like TCP's congestion window: it grows quickly until the server is first overloaded, and slowly after."""

    maximum: int
    size: float = 16
    _fastest_ttft_s: float = math.inf
    _last_backoff_s: float | None = None

    @property
    def limit(self) -> int:
        return max(1, int(min(self.size, self.maximum)))

    def on_all_streaming(self) -> None:
        """The limit is reached and no request is queued, so the server may have room for twice as many."""
        if self._last_backoff_s is None:
            self.size = min(2 * self.size, self.maximum)

    def on_success(self, ttft_s: float, e2e_s: float) -> None:
        self._fastest_ttft_s = min(self._fastest_ttft_s, ttft_s)
        wait_s = ttft_s - self._fastest_ttft_s
        increase = 1 if self._last_backoff_s is None else 1 / self.size
        change = increase if wait_s < max(_ACCEPTABLE_WAIT_S, e2e_s - wait_s) else -1
        self.size = max(2, min(self.size + change, self.maximum))

    def on_overload(self, sent_s: float, now_s: float, in_flight: int) -> None:
        """Ignores a request that was sent before the last backoff, because it says nothing about the new limit."""
        if self._last_backoff_s is None or sent_s > self._last_backoff_s:
            self.size = max(1, _BACKOFF_FACTOR * min(self.size, in_flight + 1))
            self._last_backoff_s = now_s
