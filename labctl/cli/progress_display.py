"""Progress on standard error: a bar in a terminal, and a line for each point anywhere."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars
from rich.text import Text

from labctl.cli.terminal import print_stderr, printable
from labctl.core.progress import Progress

if TYPE_CHECKING:
    from labctl.cluster.workflow_watch import ShowStates, TaskState


class TerminalProgress(Progress):
    def __init__(self) -> None:
        self._bars: Bars | None = None

    def say(self, message: str) -> None:
        self.clear()
        print_stderr(message)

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
        counts = f"{finished} done, {in_flight} in flight" if finished or in_flight else ""
        counts += f", {failed} failed" if failed else ""
        self._bars.update(self._bars.task_ids[0], description=label, completed=share, counts=counts)

    def clear(self) -> None:
        if self._bars:
            with contextlib.suppress(OSError):  # A closed terminal must not cost the results.
                self._bars.stop()
            self._bars = None


@contextlib.contextmanager
def branch_progress() -> "Iterator[ShowStates]":
    """Shows what each task of a workflow is doing: in place in a terminal, and elsewhere as it changes."""
    shown: dict[str, str] = {}

    def in_lines(states: "dict[str, TaskState]") -> None:
        for task, state in states.items():
            if shown.get(task) != state.activity:
                shown[task] = state.activity
                print_stderr(f"{task}: {state.activity}")

    def in_place(states: "dict[str, TaskState]") -> None:
        width = max(map(len, states))
        lines = [
            f"{task:<{width}}  {', '.join(filter(None, (state.activity, state.detail)))}"
            for task, state in states.items()
            if not state.succeeded
        ]
        text = printable("\n".join([f"{len(states) - len(lines)} of {len(states)} steps done", *lines]))
        live.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)

    if not sys.stderr.isatty():
        yield in_lines
        return
    with Live(console=Console(stderr=True), transient=True, auto_refresh=False) as live:
        yield in_place
