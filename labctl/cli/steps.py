"""What the lab's pods run."""

import click

from labctl.cli.terminal import complain


@click.group(hidden=True)
def step() -> None:
    """The commands of the lab's own pods."""


@step.command()
def prepare() -> None:
    """Do once, on the share, what would otherwise be done with a GPU waiting."""
    import compileall
    from pathlib import Path

    import labctl.adapters.store.plots  # Matplotlib lists the fonts on its first import.
    from labctl.adapters import programs

    programs.find("helm", complain)
    compileall.compile_dir(Path(labctl.__file__).parent, quiet=1)
