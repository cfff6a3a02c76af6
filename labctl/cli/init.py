"""`labctl init`."""

from pathlib import Path
from typing import Any

import click

from labctl.cli.options import lab_option
from labctl.cli.terminal import print_stderr
from labctl.lab.providers import PROVIDERS
from labctl.lab.providers.interface import InitOptions


@click.command()
@click.option(
    "--provider",
    type=click.Choice(PROVIDERS, case_sensitive=False),
    default="existing",
    help="Where the lab runs. [existing]",
)
@click.option("--context", metavar="NAME", help="The kube context of the existing cluster.")
@click.option(
    "--kubeconfig", type=Path, metavar="FILE", help="The file with that context. [KUBECONFIG, else ~/.kube/config]"
)
@click.option("--nfs", metavar="HOST:/PATH", help="An NFS export for results and model weights.")
@click.option("--storage-class", metavar="NAME", help="A storage class that offers ReadWriteMany, instead of --nfs.")
@lab_option
def init(provider: str, lab_file: Path, **options: Any) -> None:
    """Write a lab.yaml. For an existing cluster, its GPUs are read from the nodes.

    \b
    Examples:
      labctl init --context my-cluster --nfs 10.0.0.5:/exports/lab
      labctl init --provider gke
    """
    from labctl.provision.first_lab_file import write_lab_file

    write_lab_file(lab_file, provider, InitOptions(**options), print_stderr)
    print_stderr(f"Wrote {lab_file}. Review it, add the prices, and run `labctl up`.")
