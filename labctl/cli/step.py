"""`labctl step`: the hidden commands that the lab's pods run."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from labctl.cli.terminal import print_stderr
from labctl.core.errors import LabError, PreemptedError

if TYPE_CHECKING:
    from labctl.cluster.current_step import Step

# Where the workflows take a step's output from.
_FIGURES = Path("/tmp/figures")


@click.group(hidden=True)
def step() -> None:
    """The commands of the lab's own pods."""


@step.command()
def prepare() -> None:
    """Do once, on the share, what would otherwise be done with a GPU waiting."""
    import compileall

    import labctl.store.run_plots  # Matplotlib lists the fonts on its first import.
    from labctl.system import programs

    programs.find("helm", print_stderr)
    compileall.compile_dir(Path(labctl.__file__).parent, quiet=1)


@contextlib.contextmanager
def _as_a_step() -> Iterator["Step"]:
    """Argo shows the termination message, and retries on any status but 1 and 2."""
    from labctl.kube.client import ApiError
    from labctl.studies import workflow_steps

    try:
        yield workflow_steps.this_step(print_stderr)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGTERM)
    except LabError as error:
        Path("/dev/termination-log").write_text(str(error)[:1500])
        if isinstance(error, ApiError) and error.transient:
            raise PreemptedError(str(error)) from error
        raise


@step.command()
@click.argument("model", type=int)
def fetch(model: int) -> None:
    """Get a model onto the share, and check the workload against it."""
    from labctl.studies import workflow_steps

    with _as_a_step() as this:
        workflow_steps.fetch(this, model)


@step.command()
@click.argument("place")
@click.argument("gpu")
def measure(place: str, gpu: str) -> None:
    """Serve a model on a GPU, measure every point, and free the GPU."""
    from labctl.cli.presenter import show
    from labctl.cluster.workflow import Branch
    from labctl.studies import workflow_steps

    with _as_a_step() as this:
        if not (experiment := workflow_steps.measure(this, Branch.parse(place, gpu))):
            return
        show(experiment.run)
        _FIGURES.write_text("\n".join(workflow_steps.figures(experiment.run)))
        if experiment.error:
            raise experiment.error
        if experiment.run.problems:
            raise LabError(experiment.run.problems[0])


@step.command()
def recommend() -> None:
    """Run the study's final step, after all its branches."""
    from labctl.studies import workflow_steps
    from labctl.studies.study_table import spec_of_workflow

    with _as_a_step() as this:
        spec_of_workflow(this.workflow).final_step(this, workflow_steps.PodProgress(this))


@step.command()
def report() -> None:
    """Remove any engine that is left, and gather the figures."""
    from labctl.studies import workflow_steps

    with _as_a_step() as this:
        _FIGURES.write_text(text := workflow_steps.report(this))
        click.echo(text)


@step.command()
def submit() -> None:
    """Start the benchmark that a template's parameters describe, and follow it."""
    from labctl.cli.progress_display import branch_progress
    from labctl.cluster import workflow_status, workflow_watch
    from labctl.kube.client import annotations_of
    from labctl.operator import benchmarks

    with _as_a_step() as this, branch_progress() as show:
        fields = {name[5:]: value for name, value in os.environ.items() if name.startswith("SPEC_") and value.strip()}
        benchmarks.submit(this.cluster, fields, name := f"{this.benchmark}-bench", this.workflow)
        ended = workflow_watch.follow_child(this.cluster, name, show)
        _FIGURES.write_text(annotations_of(ended).get(workflow_status.FIGURES, "") if ended else "")
        if reasons := workflow_status.reasons(ended):
            raise LabError("\n".join(reasons))


@step.command()
def operator() -> None:
    """Run the operator."""
    from labctl.lab.cluster import Cluster
    from labctl.operator.controller import run

    run(Cluster.from_pod(print_stderr), health_url="http://0.0.0.0:8080/")


@step.command()
def jupyter() -> None:
    """Run JupyterLab in this process."""
    from labctl.analysis.jupyter import prepare
    from labctl.store.run_folders import root

    command, environment = prepare(root(), "0.0.0.0", 8888)
    os.execve(command[0], command, environment)
