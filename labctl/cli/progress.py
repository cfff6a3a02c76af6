"""Progress on standard error: a bar in a terminal, and a line for each point anywhere."""

import contextlib
import sys

from rich.console import Console
from rich.progress import BarColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars

from labctl.cli.terminal import complain
from labctl.core.results import Point
from labctl.studies.progress import Progress


class TerminalProgress(Progress):
    def __init__(self) -> None:
        self._bars: Bars | None = None

    def say(self, message: str) -> None:
        self.clear()
        complain(message)

    def advance(self, label: str, share: float, finished: int, failed: int, in_flight: int) -> None:
        if not sys.stderr.isatty():
            return
        if not self._bars:
            columns = (
                TextColumn("{task.description}"),
                BarColumn(20),
                TimeElapsedColumn(),
                "{task.fields[counts]}",
            )
            self._bars = Bars(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4)
            self._bars.add_task(label, total=1.001, counts="")  # Never quite complete, which would stop its clock.
            self._bars.start()
        counts = f"{finished} done, {in_flight} in flight" + (f", {failed} failed" if failed else "")
        self._bars.update(self._bars.task_ids[0], description=label, completed=share, counts=counts)

    def measured(self, point: Point) -> None:
        self.say(f"{point.load}: {point.ok} requests succeeded, {point.failed} failed")

    def clear(self) -> None:
        if self._bars:
            with contextlib.suppress(OSError):  # A closed terminal must not cost the results.
                self._bars.stop()
            self._bars = None
