"""`labctl init`, `up`, `status`, `open` and `down`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from labctl.cli.options import json_option, lab_option, results_option
from labctl.cli.terminal import complain, print_fields, print_json, printable
from labctl.core.errors import InputError

if TYPE_CHECKING:
    from labctl.lab.cluster import Cluster

_yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
_dry_run_option = click.option("--dry-run", is_flag=True, help="Print what would be done, and touch nothing.")


def connect(lab_file: Path) -> "Cluster":
    from labctl.lab.cluster import Cluster
    from labctl.lab.lab_file import read_lab

    return Cluster.of(read_lab(lab_file), lab_file, complain)


def _show(lines: Sequence[str]) -> None:
    click.echo(printable("\n".join(lines)))


def _ask(lines: Sequence[str], yes: bool) -> None:
    _show(lines)
    try:
        yes or click.confirm("Go on?", abort=True, err=True)
    except click.Abort:
        if sys.stdin.isatty():
            raise
        raise InputError("nothing was done; pass --yes to go on unasked") from None


@click.command()
@click.option(
    "--provider", type=click.Choice(["existing", "selectel", "gke"], case_sensitive=False), default="existing"
)
@click.option("--context", metavar="NAME", help="The kube context of the existing cluster.")
@click.option(
    "--kubeconfig", type=Path, metavar="FILE", help="Where that context is. [KUBECONFIG, else ~/.kube/config]"
)
@click.option("--nfs", metavar="HOST:/PATH", help="An NFS export for results and weights.")
@click.option("--storage-class", metavar="NAME", help="Or a storage class that offers ReadWriteMany.")
@lab_option
def init(provider: str, context: str | None, kubeconfig: Path | None, lab_file: Path, **storage: str | None) -> None:
    """Write a lab.yaml. For an existing cluster, its GPUs are read from the nodes.

    \b
    Examples:
      labctl init --context my-cluster --nfs 10.0.0.5:/exports/lab
      labctl init --provider gke
    """
    from labctl.provision.first_lab_file import InitOptions, write_lab_file

    write_lab_file(lab_file, provider, InitOptions(context, kubeconfig, **storage), complain)
    complain(f"Wrote {lab_file}. Look it over, add the prices, and run `labctl up`.")


@click.command()
@click.option("--stage", multiple=True, metavar="S,S", help="Run only these; --dry-run lists them all.")
@click.option("--image", metavar="IMAGE", help="The image of labctl's pods, over images.python in lab.yaml.")
@_yes_option
@_dry_run_option
@lab_option
def up(stage: tuple[str, ...], image: str | None, yes: bool, dry_run: bool, lab_file: Path) -> None:
    """Make the lab that lab.yaml describes, or bring it up to date.

    \b
    Examples:
      labctl up
      labctl up --stage vllm --yes

    It can be run again at any time, and goes on from where a failure or Ctrl-C left it.
    """
    from labctl.core.notation import comma_listed
    from labctl.lab.lab_file import read_lab
    from labctl.provision import installation as infra

    lab = read_lab(lab_file, image)
    stages = infra.select_stages(lab, comma_listed([name.lower() for name in stage]))
    if dry_run:
        _show(infra.dry_run(lab, stages))
    elif stages:
        infra.up(lab, lab_file, stages, lambda lines: _ask(lines, yes), complain)
        complain("Done." if stage else "The lab is up. Next: `labctl status`, `labctl open argo`, `labctl bench`.")


@click.command()
@results_option
@click.option("--abandon-results", is_flag=True, help="Go on without copying them.")
@_yes_option
@_dry_run_option
@lab_option
def down(results: str | None, abandon_results: bool, yes: bool, dry_run: bool, lab_file: Path) -> None:
    """Copy the results home, then remove all that `up` made.

    \b
    Example:
      labctl down --results ~/benchmarks
    """
    from labctl.lab.lab_file import read_lab
    from labctl.provision import teardown as infra
    from labctl.store.run_folders import root

    lab, store = read_lab(lab_file), None if abandon_results else root(results)
    if dry_run:
        _show(infra.outline(lab, store))
    else:
        infra.down(lab, lab_file, store, lambda lines: _ask(lines, yes), complain)
        complain("Done.")


@click.command()
@json_option
@lab_option
def status(as_json: bool, lab_file: Path) -> None:
    """Show the lab's components, GPU nodes, engines and cost.

    \b
    Example:
      labctl status --json

    The exit status is 1 if anything is unhealthy.
    """
    from labctl.cli.tables import print_status
    from labctl.provision.lab_status import status

    found = status(connect(lab_file))
    print_json(found) if as_json else print_status(found)
    sys.exit(not found.healthy)


@click.command("open")
@click.argument("ui", type=click.Choice(["argo", "jupyter", "grafana"], case_sensitive=False))
@click.option("--port", type=click.IntRange(1, 65535), help="The port on this machine. [a free one]")
@click.option("--local", is_flag=True, help="JupyterLab on this machine's store, as when there is no lab.yaml.")
@results_option
@lab_option
def open_ui(ui: str, port: int | None, local: bool, results: str | None, lab_file: Path) -> None:
    """Forward a UI here, and print its address and login.

    \b
    Example:
      labctl open argo
    """
    if ui == "jupyter" and (local or results or not lab_file.exists()):
        from labctl.analysis import jupyter
        from labctl.store.run_folders import root

        logins = jupyter.serve(root(results), port)
    elif local or results:
        raise InputError("--local and --results apply only to jupyter")
    else:
        from labctl.lab.port_forward import forward

        logins = forward(connect(lab_file), ui, port)
    try:
        for login in logins:
            print_fields(login)
            complain("Ctrl-C closes it.")
    except KeyboardInterrupt:
        return
