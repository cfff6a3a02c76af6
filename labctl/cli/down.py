"""`labctl down`."""

from pathlib import Path

import click

from labctl.cli.options import lab_option, results_option
from labctl.cli.plan_prompt import confirm_plan, dry_run_option, show_plan, yes_option
from labctl.cli.terminal import print_stderr


@click.command()
@results_option
@click.option("--abandon-results", is_flag=True, help="Remove the lab without downloading its results.")
@yes_option
@dry_run_option
@lab_option
def down(results: str | None, abandon_results: bool, yes: bool, dry_run: bool, lab_file: Path) -> None:
    """Download the results, then remove everything that `up` created.

    \b
    Example:
      labctl down --results ~/benchmarks
    """
    from labctl.lab.lab_file import read_lab
    from labctl.provision import teardown
    from labctl.store.run_folders import root

    lab, store = read_lab(lab_file), None if abandon_results else root(results)
    if dry_run:
        show_plan(teardown.outline(lab, store))
    else:
        teardown.down(lab, lab_file, store, lambda lines: confirm_plan(lines, yes), print_stderr)
        print_stderr("Done.")
