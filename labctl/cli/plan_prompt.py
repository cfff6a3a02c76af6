"""Shows the plan of `up` or `down`, and asks whether to continue."""

import sys
from collections.abc import Sequence

import click

from labctl.cli.terminal import printable
from labctl.core.errors import InputError

yes_option = click.option("-y", "--yes", is_flag=True, help="Skip the confirmation prompt.")
dry_run_option = click.option("--dry-run", is_flag=True, help="Print the plan and change nothing.")


def show_plan(lines: Sequence[str]) -> None:
    click.echo(printable("\n".join(lines)))


def confirm_plan(lines: Sequence[str], yes: bool) -> None:
    show_plan(lines)
    if yes:
        return
    try:
        click.confirm("Continue?", abort=True, err=True)
    except click.Abort:
        if sys.stdin.isatty():
            raise
        raise InputError("nothing was changed. Pass --yes to skip this prompt") from None
