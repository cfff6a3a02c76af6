"""Shows a study's runs, wherever they were measured."""

from collections.abc import Sequence
from pathlib import Path

import click

from labctl.cli.tables import print_finding, print_run
from labctl.cli.terminal import print_json, printable
from labctl.core.results import Run
from labctl.studies import findings
from labctl.studies.size.recommendation import Option, sizing

_FILES = {"best.json": "The best settings", "values.yaml": "Helm values"}


class Presenter:
    def __init__(self, study: str, as_json: bool, skipped: Sequence[Option] = ()) -> None:
        self._sizes, self.as_json, self._skipped = study == "size", as_json, skipped
        self.runs: list[Run] = []

    def add(self, run: Run) -> None:
        self.runs.append(run)
        if not (self.as_json or self._sizes) and (run.points or run.tuning):
            show(run)

    def conclude(self) -> int:
        """The exit status that the runs together call for."""
        if not self._sizes:
            if self.as_json:
                print_json({"runs": self.runs})
            return 0
        found = sizing(self.runs, self._skipped)
        if self.as_json:
            print_json(found)
        elif self.runs:
            print_finding(findings.of_sizing(found))
            _locate(next((run for run in self.runs if found.best and run.id == found.best.run), self.runs[0]))
        return int(not found.recommended)


def show(run: Run) -> None:
    if run.tuning:
        print_finding(findings.of_tuning(run))
    elif run.study == "size":
        print_finding(findings.of_sizing(sizing([run])))
    else:
        print_run(run)
    _locate(run)


def _locate(run: Run) -> None:
    written = [f"{what}: {name}" for name, what in _FILES.items() if Path(run.path, name).exists()]
    click.echo(printable("\n".join([f"Run {run.id}, {run.status}, is in", run.path, *written])))
