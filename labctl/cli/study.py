"""What the commands `bench`, `size` and `tune` share: they run a study here or on the cluster, and show its runs."""

import sys
from pathlib import Path
from typing import Any

from labctl.cli.options import F, detach_option, dry_run_option, json_option, lab_option, spec_from
from labctl.cli.terminal import print_fields, print_json, print_stderr
from labctl.core.errors import InputError
from labctl.spec.load import PointOptions
from labctl.spec.variants import variants_of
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
    """Every variant is checked before the first is measured. They run in order, and one that fails stops no other."""
    from labctl.cli.presenter import Presenter
    from labctl.cli.progress_display import TerminalProgress
    from labctl.studies.local_experiments import prepare

    progress = TerminalProgress()
    try:
        prepared, misfits = prepare(spec, progress)
    finally:
        progress.clear()
    for misfit in misfits:
        print_stderr(f"Skipping {misfit}")
    presenter, status = Presenter(spec, as_json, misfits), int(bool(misfits))
    is_named = len(prepared) + len(misfits) > 1
    try:
        for number, (variant, experiment) in enumerate(prepared, 1):
            if is_named:
                progress.say(f"Run {number} of {len(prepared)}: {variant.name}")
            with experiment.recording():
                variant.spec.run(experiment)
            progress.clear()
            run, error = experiment.run, experiment.error
            if run.points or not isinstance(error, InputError):
                presenter.add(run)
            if run.error:
                print_stderr(f"Error: {variant.name}: {run.error}" if is_named else f"Error: {run.error}")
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
        runs = [
            {"model": each.model[0], "gpu": each.site, "variant": each.variant, "workload": each.workload}
            | {"tool": each.load_tool, "points": points}
            for each in (variant.spec for variant in variants_of(spec))
        ]
        print_json({"plan": plan, "spec": spec.public(), "runs": runs})
    else:
        print_fields(plan)
