"""`labctl open`."""

import contextlib
from pathlib import Path

import click

from labctl.cli.lab_connection import connect
from labctl.cli.options import lab_option, results_option
from labctl.cli.terminal import print_fields, print_stderr
from labctl.core.errors import InputError


@click.command("open")
@click.argument("ui", type=click.Choice(["argo", "jupyter", "grafana"], case_sensitive=False))
@click.option("--port", type=click.IntRange(1, 65535), help="The port on this machine. [any free port]")
@click.option("--local", is_flag=True, help="Run JupyterLab on the local results. The default without a lab.yaml.")
@results_option
@lab_option
def open_ui(ui: str, port: int | None, local: bool, results: str | None, lab_file: Path) -> None:
    """Forward a web UI to this machine, and print its address and login.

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
    with contextlib.suppress(KeyboardInterrupt):
        for login in logins:
            print_fields(login)
            print_stderr("Press Ctrl-C to close it.")
