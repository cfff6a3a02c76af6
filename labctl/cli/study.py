"""What the commands `bench`, `size` and `tune` share: they run a study here or on the cluster, and show its runs."""

import sys
from pathlib import Path
from typing import Any

from labctl.cli.options import F, detach_option, dry_run_option, json_option, lab_option, spec_from
from labctl.cli.terminal import print_fields, print_json, print_stderr
from labctl.core.errors import InputError
from labctl.spec.load import PointOptions
from labctl.studies.study_types import LoadStudy


def run_options(command: F) -> F:
    return dry_run_option(detach_option(json_option(lab_option(command))))


def run_study(
    study: type[LoadStudy], dry_run: bool, detach: bool, as_json: bool, lab_file: Path, **options: Any
) -> None:
    from labctl.cli import on_cluster

    spec = spec_from(study, options, detach)
    if dry_run and spec.on_cluster:
        on_cluster.print_workflow(spec, lab_file, as_json)
    elif dry_run:
        _print_plan(spec, as_json)
    elif spec.on_cluster:
        sys.exit(on_cluster.run(spec, lab_file, detach, as_json))
    else:
        sys.exit(_run_here(spec, as_json))


def _run_here(spec: LoadStudy, as_json: bool) -> int:
    """Every model is checked before the first is measured. One that then fails does not stop the others."""
    from labctl.cli.presenter import Presenter
    from labctl.cli.progress_display import TerminalProgress
    from labctl.measure.experiment import Experiment, read_files, seed_of
    from labctl.sites.choice import site_for

    presenter, progress, status = Presenter(spec, as_json), TerminalProgress(), 0
    files = read_files(spec, seed := seed_of(spec))
    try:
        experiments = [
            Experiment(spec, site_for(spec, each, progress.say), files, seed, progress) for each in spec.model
        ]
        for experiment in experiments:
            with experiment.recording():
                spec.run(experiment)
            progress.clear()
            run, error = experiment.run, experiment.error
            if run.points or not isinstance(error, InputError):
                presenter.add(run)
            if run.error:
                print_stderr(f"Error: {run.error}")
            status = max(status, 0 if run.succeeded else getattr(error, "exit_status", 1))
            if run.status == "interrupted":
                break
    finally:
        progress.clear()
        if presenter.runs:
            status = max(status, presenter.conclude())
    return status


def _print_plan(spec: LoadStudy, as_json: bool) -> None:
    from labctl.studies.dry_run import describe

    plan = describe(spec)
    if as_json:
        points = [{"load": load} for load in spec.loads] if isinstance(spec, PointOptions) else []
        runs = [{"model": model, "gpu": spec.site, "tool": spec.load_tool, "points": points} for model in spec.model]
        print_json({"plan": plan, "spec": spec.public(), "runs": runs})
    else:
        print_fields(plan)
