"""`labctl serve`."""

import contextlib
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from labctl.cli.following import lab_or_any, print_workflow
from labctl.cli.lab import connect
from labctl.cli.options import SpecCommand, detach_option, json_option, lab_option, spec_from, spec_options
from labctl.cli.terminal import complain, print_json
from labctl.core.errors import LabError

if TYPE_CHECKING:
    from labctl.spec.spec import Spec


@click.command(cls=SpecCommand)
@spec_options("serve")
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
    spec = spec_from("serve", options, detach)
    if spec.on_cluster:
        _on_cluster(spec, lab_file, dry_run, detach, as_json)
        return
    if dry_run:
        complain(f"It would serve {spec.model[0]} on this machine.")
        return
    from labctl.cli.progress_display import TerminalProgress
    from labctl.studies import local
    from labctl.studies.serve import keep_running

    site = local.site_of(spec, spec.model[0], TerminalProgress())
    with contextlib.suppress(KeyboardInterrupt):
        keep_running.serve(
            site,
            spec.deadline or math.inf,
            lambda server: _announce(server.endpoint.origin, server.endpoint.path, spec, as_json),
        )


def _announce(origin: str, path: str, spec: "Spec", as_json: bool) -> None:
    print_json({"url": origin, "path": path, "model": spec.model[0]}) if as_json else click.echo(origin)
    complain(f"Serving {spec.model[0]}: POST {origin}{path}")


def _on_cluster(spec: "Spec", lab_file: Path, dry_run: bool, detach: bool, as_json: bool) -> None:
    from labctl.cli.progress_display import branch_progress
    from labctl.cluster import submission, workflow_status
    from labctl.lab.port_forward import forwarded

    prepared = submission.prepare(spec, lab := lab_or_any(lab_file))
    if dry_run:
        print_workflow(spec, prepared, lab, as_json)
        return
    branches, _ = submission.fitting(spec, prepared, lab, complain)
    cluster = connect(lab_file).to_be_used(lab_file)
    name, keep = submission.submit(cluster, prepared, branches), False
    try:
        complain(
            f"Benchmark {name} ends within {(prepared.spec.deadline or 0) / 60:.0f} min; `labctl jobs cancel` ends it."
        )
        with branch_progress() as show:
            pod, origin, path = submission.served(cluster, name, show)
        if keep := detach:
            _announce(origin, path, spec, as_json)
            return
        for address in forwarded(
            cluster, cluster.kube, f"pod/{pod}", spec.port, 8000, lambda: submission.is_over(cluster, name)
        ):
            _announce(address, path, spec, as_json)
        if reasons := workflow_status.reasons(cluster.kube.get("Workflow", name)):
            raise LabError(reasons[0])
    except KeyboardInterrupt:
        complain("Stopped.")
    finally:
        if not (keep or submission.is_over(cluster, name)):
            workflow_status.stop(cluster.kube, name, "cancelled")
