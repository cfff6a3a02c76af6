"""`labctl jobs`."""

import sys
from pathlib import Path

import click

from labctl.cli import on_cluster
from labctl.cli.lab_connection import connect
from labctl.cli.options import detach_option, json_option, lab_option, results_option
from labctl.cli.terminal import print_json, print_stderr, printable
from labctl.core.errors import InputError
from labctl.studies.study_table import spec_of_workflow

_name_argument = click.argument("name", required=False)


@click.group()
def jobs() -> None:
    """List, follow, cancel and rerun benchmarks on the cluster.

    \b
    Examples:
      labctl jobs list
      labctl jobs attach

    NAME is any part of a benchmark's name. The default is the latest benchmark.
    """


@jobs.command("list")
@json_option
@lab_option
def list_jobs(as_json: bool, lab_file: Path) -> None:
    """List the benchmarks of the last week.

    \b
    Example:
      labctl jobs list --json
    """
    from labctl.cli.tables import print_jobs
    from labctl.cluster import workflow_status
    from labctl.kube.client import annotations_of, name_of

    benchmarks = [
        {
            "name": name_of(each),
            "phase": workflow_status.phase(each),
            "title": annotations_of(each)["workflows.argoproj.io/title"],
        }
        for each in workflow_status.find(connect(lab_file).kube)
    ]
    print_json({"benchmarks": benchmarks}) if as_json else print_jobs(benchmarks)


@jobs.command()
@_name_argument
@results_option
@json_option
@lab_option
def attach(name: str | None, results: str | None, as_json: bool, lab_file: Path) -> None:
    """Follow a benchmark and download its results. Ctrl-C leaves it running.

    \b
    Example:
      labctl jobs attach 20270102-1430
    """
    from labctl.cli.presenter import Presenter
    from labctl.cluster import workflow_status

    cluster = connect(lab_file).as_installed()
    workflow = workflow_status.named(cluster.kube, name)
    sys.exit(
        on_cluster.collect(
            cluster, workflow["metadata"]["name"], results, Presenter(spec_of_workflow(workflow), as_json)
        )
    )


@jobs.command()
@_name_argument
@lab_option
def logs(name: str | None, lab_file: Path) -> None:
    """Print the logs of a benchmark's steps and engines.

    \b
    Example:
      labctl jobs logs 20270102-1430
    """
    from labctl.cluster import workflow_status

    kube = connect(lab_file).kube
    for pod, text in workflow_status.logs(kube, workflow_status.named(kube, name)):
        click.secho(f"== {pod}", bold=True)
        click.echo(printable(text))


@jobs.command()
@click.argument("name")
@lab_option
def cancel(name: str, lab_file: Path) -> None:
    """Stop a benchmark and free its GPUs. Finished points are kept.

    \b
    Example:
      labctl jobs cancel 20270102-1430
    """
    from labctl.cluster import workflow_status

    kube = connect(lab_file).kube
    workflow = workflow_status.named(kube, name)
    if workflow_status.has_ended(workflow):
        print_stderr("That benchmark has already ended.")
    else:
        workflow_status.stop(kube, workflow["metadata"]["name"], "cancelled")
        print_stderr("Cancelled.")


@jobs.command()
@_name_argument
@results_option
@detach_option
@json_option
@lab_option
def rerun(name: str | None, results: str | None, detach: bool, as_json: bool, lab_file: Path) -> None:
    """Run only the branches that did not succeed, as a new benchmark.

    \b
    Example:
      labctl jobs rerun 20270102-1430
    """
    from labctl.cli.presenter import Presenter
    from labctl.cluster import submission, workflow_status

    cluster = connect(lab_file).for_new_work(lab_file)
    workflow = workflow_status.named(cluster.kube, name)
    spec = spec_of_workflow(workflow).for_rerun()
    failed = spec.branches_to_rerun(workflow_status.unfinished(workflow, spec))
    if not workflow_status.has_ended(workflow) or not failed:
        raise InputError(
            f"there is nothing to rerun: that benchmark's phase is {workflow_status.phase(workflow)}. "
            "Only one that has ended with failed branches can be rerun"
        )
    new_name = submission.submit(cluster, submission.WorkflowPlan(spec, failed), rerun_of=workflow)
    sys.exit(on_cluster.follow_or_detach(cluster, new_name, results, detach, Presenter(spec, as_json)))
