"""`labctl runs`."""

from typing import Any

import click

from labctl.cli.options import json_option, selection_options
from labctl.cli.terminal import complain, print_json


@click.command()
@selection_options
@json_option
def runs(results: str | None, as_json: bool, **chosen: Any) -> None:
    """List the stored runs, or show those whose id holds RUN.

    \b
    Examples:
      labctl runs --model smollm2
      labctl runs 20270102-1430 --json
    """
    from labctl.cli.presenting import show
    from labctl.cli.tables import print_listing
    from labctl.store.run_folders import root
    from labctl.store.selection import select

    found, damaged = select(results, **chosen)
    for message in damaged:
        complain(f"Skipped: {message}")
    if as_json:
        print_json({"runs": found})
    elif chosen["ids"]:
        for run in found:
            show(run)
            if run.error:
                complain(f"It ended with: {run.error}")
    elif found:
        print_listing(found)
    else:
        complain(f"No runs in {root(results)}")
