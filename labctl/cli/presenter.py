"""Shows a study's runs, wherever they were measured."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from labctl.cli.tables import print_finding, print_run
from labctl.cli.terminal import print_json, printable
from labctl.core.results import Run
from labctl.studies.study_table import spec_of
from labctl.studies.study_types import Study

if TYPE_CHECKING:
    from labctl.spec.variants import Misfit

_FILES = {"best.json": "The best settings", "values.yaml": "Helm values"}


class Presenter:
    def __init__(self, spec: Study, as_json: bool, misfits: "Sequence[Misfit]" = ()) -> None:
        self.spec, self.as_json, self._misfits = spec, as_json, misfits
        self.runs: list[Run] = []

    def add(self, run: Run) -> None:
        self.runs.append(run)
        if self.spec.shows_each_run and not self.as_json and (run.points or run.tuning):
            show(run)

    def conclude(self) -> int:
        """Shows the conclusion of all the runs, and returns its exit status."""
        conclusion = self.spec.conclude(self.runs, self._misfits)
        if self.as_json:
            print_json(conclusion.document)
        elif conclusion.summary and conclusion.run:
            print_finding(conclusion.summary)
            _print_location(conclusion.run)
        return conclusion.exit_status


def show(run: Run) -> None:
    if summary := spec_of(run).summary(run):
        print_finding(summary)
    else:
        print_run(run)
    _print_location(run)


def _print_location(run: Run) -> None:
    written = [f"{what}: {name}" for name, what in _FILES.items() if Path(run.path, name).exists()]
    click.echo(printable("\n".join([f"Run {run.id}, {run.status}, is in", run.path, *written])))
