"""Shows a study's runs, wherever they were measured."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from labctl.cli.tables import print_comparisons, print_finding, print_run
from labctl.cli.terminal import print_json, printable
from labctl.core.results import Run
from labctl.studies.study_table import spec_of
from labctl.studies.study_types import Study

if TYPE_CHECKING:
    from labctl.spec.variants import Misfit

_FILES = {"best.json": "The best settings", "values.yaml": "Helm values", "deployment.yaml": "Kubernetes manifests"}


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
            return conclusion.exit_status
        for each in conclusion.parts or [conclusion]:
            if each.summary and each.run:
                print_finding(each.summary)
                _print_location(each.run)
        if self.spec.is_matrix and len(self.runs) > 1:
            self._compare_variants()
        return conclusion.exit_status

    def _compare_variants(self) -> None:
        """Ranks benchmarks as `labctl report` does. Other studies' runs make no comparison."""
        from labctl.analysis.comparisons import compare
        from labctl.analysis.loaded_runs import LoadedRun

        if comparisons := compare([LoadedRun(run) for run in self.runs]):
            click.echo()
            print_comparisons(comparisons[::-1], "`labctl report --output report.html`")


def show(run: Run) -> None:
    if summary := spec_of(run).summary(run):
        print_finding(summary)
    else:
        print_run(run)
    _print_location(run)


def _print_location(run: Run) -> None:
    written = [f"{what}: {name}" for name, what in _FILES.items() if Path(run.path, name).exists()]
    click.echo(printable("\n".join([f"Run {run.id}, {run.status}, is in", run.path, *written])))
