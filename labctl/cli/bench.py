"""`labctl bench`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from labctl.cli.jobs import bench_on_cluster, detach_option
from labctl.cli.options import SpecCommand, json_option, lab_option, spec_options
from labctl.cli.terminal import complain, print_json, printable
from labctl.core.errors import InputError

if TYPE_CHECKING:
    from labctl.core.spec import Spec


@click.command(cls=SpecCommand)
@spec_options
@click.option("-f", "--file", type=Path, metavar="FILE", help="Read options from YAML; those given here win.")
@click.option("--dry-run", is_flag=True, help="Check the options and files, and print the plan or the Workflow.")
@detach_option
@json_option
@lab_option
def bench(file: Path | None, dry_run: bool, detach: bool, as_json: bool, lab_file: Path, **options: Any) -> None:
    """Measure each model at each load, and store the results.

    \b
    Examples:
      labctl bench --model HuggingFaceTB/SmolLM2-135M-Instruct --gpu local --rate 1,2,4
      labctl bench --model Qwen/Qwen3-8B --gpu rtx4090,a100-80 --rate 1,5
      labctl bench --model qwen --url localhost:8000 --concurrency 8,32 --slo ttft=500ms

    The exit status is 0 if every point is valid, 2 if the input is wrong, and 1 otherwise.
    """
    from labctl.core.spec import parse_spec

    fields = None
    if file:
        from labctl.adapters.readers.specfile import read_spec_file

        fields = read_spec_file(file)
    spec = parse_spec({name: value for name, value in options.items() if value not in (None, ())}, fields)
    if spec.on_cluster:
        sys.exit(bench_on_cluster(spec, lab_file, dry_run, detach, as_json))
    if detach:
        raise InputError("--detach applies only on the cluster")
    if dry_run:
        _describe(spec, as_json)
    else:
        sys.exit(_measure(spec, as_json))


def _measure(spec: "Spec", as_json: bool) -> int:
    from labctl.cli.progress import TerminalProgress
    from labctl.cli.tables import print_run
    from labctl.studies.bench import bench

    runs, status = [], 0
    progress = TerminalProgress()
    try:
        for outcome in bench(spec, progress):
            progress.clear()
            run, error_status = outcome.run, getattr(outcome.error, "exit_status", 1)
            if run.points or error_status != 2:
                runs.append(run)
            if run.points and not as_json:
                print_run(run)
            if run.error:
                complain(f"Error: {run.error}")
            status = max(status, 0 if run.succeeded else error_status)
    finally:
        progress.clear()
        if as_json and runs:
            print_json({"runs": runs})
    return status


def _describe(spec: "Spec", as_json: bool) -> None:
    from labctl.studies.planning import describe

    plan = describe(spec)
    if as_json:
        points = [{"load": load} for load in spec.loads]
        runs = [{"model": model, "gpu": spec.site, "tool": spec.load_tool, "points": points} for model in spec.model]
        print_json({"plan": plan, "spec": spec.public(), "runs": runs})
        return
    for name, text in plan.items():
        click.echo(printable(f"{name.capitalize():<9} {text}"))
