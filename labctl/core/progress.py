"""How a study tells whoever is watching what it is doing. This one tells no one."""

from labctl.core.results import Point


class Progress:
    def say(self, message: str) -> None:
        """A step that takes a while has begun."""

    def advance(self, label: str, share: float, finished: int, failed: int, in_flight: int) -> None:
        """Load is being sent; `share` of it, from 0 to 1, is over."""

    def measured(self, point: Point) -> None:
        """A point has its figures."""
        self.say(f"{point.load}: {point.ok} requests succeeded, {point.failed} failed")
