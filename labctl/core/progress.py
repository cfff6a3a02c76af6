"""The interface through which a study reports its progress. The base class reports nothing."""

from labctl.core.results import Point


class Progress:
    def say(self, message: str) -> None:
        """Shows one line, such as the start of a slow step."""

    def advance(self, label: str, share: float, finished: int, failed: int, in_flight: int) -> None:
        """Updates the progress bar while load is sent. `share` is the finished part, from 0 to 1."""

    def measured(self, point: Point) -> None:
        """Reports a point that has just been measured."""
        self.say(f"{point.load}: {point.ok} requests succeeded, {point.failed} failed")
