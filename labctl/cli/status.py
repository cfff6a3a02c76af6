"""`labctl status`."""

import sys
from pathlib import Path

import click

from labctl.cli.lab_connection import connect
from labctl.cli.options import json_option, lab_option
from labctl.cli.terminal import print_json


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
    from labctl.provision.lab_status import read_status

    lab_status = read_status(connect(lab_file))
    show = print_json if as_json else print_status
    show(lab_status)
    sys.exit(0 if lab_status.healthy else 1)
