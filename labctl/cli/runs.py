"""`labctl runs`."""

from typing import Any

import click

from labctl.cli.options import json_option, selection_options
from labctl.cli.terminal import print_json, print_stderr


@click.command()
@selection_options
@json_option
def runs(results: str | None, as_json: bool, **filters: Any) -> None:
    """List the stored runs, or show those whose id contains RUN.

    \b
    Examples:
      labctl runs --model smollm2
      labctl runs 20270102-1430 --json
    """
    from labctl.cli.presenter import show
    from labctl.cli.tables import print_listing
    from labctl.store.run_folders import root
    from labctl.store.selection import select

    selected, errors = select(results, **filters)
    for message in errors:
        print_stderr(f"Skipped: {message}")
    if as_json:
        print_json({"runs": selected})
    elif filters["ids"]:
        for run in selected:
            show(run)
            if run.error:
                print_stderr(f"The run ended with this error: {run.error}")
    elif selected:
        print_listing(selected)
    else:
        print_stderr(f"No runs in {root(results)}")
