"""`labctl serve`."""

import contextlib
import math
from pathlib import Path
from typing import Any

import click

from labctl.cli.lab_connection import connect
from labctl.cli.on_cluster import lab_or_any, print_workflow
from labctl.cli.options import detach_option, json_option, lab_option, spec_from, study_command
from labctl.cli.terminal import print_json, print_stderr
from labctl.core.errors import LabError
from labctl.studies.serve import Serve


@study_command(Serve)
@click.option("--dry-run", is_flag=True, help="Check the options, and on the cluster print the Workflow.")
@detach_option
@json_option
@lab_option
def serve(dry_run: bool, detach: bool, as_json: bool, lab_file: Path, **options: Any) -> None:
    """Keep one engine running, and print its address.

    \b
    Examples:
      labctl serve --model HuggingFaceTB/SmolLM2-135M-Instruct --gpu local
      labctl serve --model runs/exp1@latest --gpu l4 --deadline 30m

    Ctrl-C stops it. On the cluster its address is forwarded to this machine.
    """
    spec = spec_from(Serve, options, detach)
    if dry_run and spec.on_cluster:
        print_workflow(spec, lab_file, as_json)
    elif dry_run:
        print_stderr(f"The options are valid. Without --dry-run, labctl would serve {spec.model[0]} on this machine.")
    elif spec.on_cluster:
        _serve_on_cluster(spec, lab_file, detach, as_json)
    else:
        from labctl.sites.choice import site_for

        site = site_for(spec, spec.model[0], print_stderr)
        with contextlib.suppress(KeyboardInterrupt), spec.serving(site, spec.deadline or math.inf) as server:
            _announce(server.endpoint.origin, server.endpoint.path, spec, as_json)


def _announce(origin: str, path: str, spec: Serve, as_json: bool) -> None:
    print_json({"url": origin, "path": path, "model": spec.model[0]}) if as_json else click.echo(origin)
    print_stderr(f"Serving {spec.model[0]}: POST {origin}{path}")


def _serve_on_cluster(spec: Serve, lab_file: Path, detach: bool, as_json: bool) -> None:
    from labctl.cli.progress_display import branch_progress
    from labctl.cluster import submission, workflow_status, workflow_watch
    from labctl.lab.port_forward import forwarded

    plan = spec.plan_workflow(lab_or_any(lab_file), print_stderr)
    cluster = connect(lab_file).for_new_work(lab_file)
    name, keep = submission.submit(cluster, plan), False
    try:
        print_stderr(
            f"Benchmark {name} ends within {(plan.spec.deadline or 0) / 60:.0f} min; "
            f"`labctl jobs cancel {name}` ends it sooner."
        )
        with branch_progress() as show:
            pod, origin, path = workflow_watch.wait_for_server(cluster, name, show)
        if keep := detach:
            _announce(origin, path, spec, as_json)
            return
        for address in forwarded(
            cluster, cluster.kube, f"pod/{pod}", spec.port, 8000, lambda: workflow_watch.has_ended(cluster, name)
        ):
            _announce(address, path, spec, as_json)
        if reasons := workflow_status.reasons(cluster.kube.get("Workflow", name)):
            raise LabError(reasons[0])
    except KeyboardInterrupt:
        print_stderr("Stopped.")
    finally:
        if not (keep or workflow_watch.has_ended(cluster, name)):
            workflow_status.stop(cluster.kube, name, "cancelled")
