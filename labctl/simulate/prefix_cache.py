"""The part of the KV cache that requests share, or that finished requests left for later ones."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

from labctl.simulate.requests import Segment


class PrefixCache:
    """A segment stays while a running request uses it. After that, the least recently used one is evicted first."""

    def __init__(self) -> None:
        # The tokens that running requests need not hold themselves, because another one holds them.
        self.saved_tokens = 0
        self._users: dict[Hashable, int] = {}
        self._idle: OrderedDict[Hashable, int] = OrderedDict()
        self._idle_tokens = 0

    def evict(self, free_tokens: float) -> None:
        """Keeps only as many unused segments as fit into the memory that running requests leave free."""
        while self._idle and self._idle_tokens > free_tokens:
            self._idle_tokens -= self._idle.popitem(last=False)[1]

    def look_up(self, segments: Sequence[Segment]) -> tuple[int, int]:
        """How many of the first tokens are cached, and how many of those a running request holds."""
        cached = held = 0
        for key, tokens in segments:
            if key in self._users:
                held += tokens
            elif key not in self._idle:
                break
            cached += tokens
        return cached, held

    def hold(self, segments: Sequence[Segment]) -> None:
        for key, tokens in segments:
            if key in self._users:
                self._users[key] += 1
                self.saved_tokens += tokens
            else:
                self._users[key] = 1
                self._idle_tokens -= self._idle.pop(key, 0)

    def release(self, segments: Sequence[Segment], history: Segment | None = None) -> None:
        """The end of a prompt is evicted before its beginning, which more requests share."""
        if history:
            self._keep(*history)
        for key, tokens in reversed(segments):
            if self._users[key] > 1:
                self._users[key] -= 1
                self.saved_tokens -= tokens
            else:
                del self._users[key]
                self._keep(key, tokens)

    def _keep(self, key: Hashable, tokens: int) -> None:
        self._idle_tokens += tokens - self._idle.pop(key, 0)
        self._idle[key] = tokens
