"""Runs JupyterLab on a store, in the lab's pod or on this machine."""

import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from labctl.core.errors import LabError, explaining_os_errors
from labctl.engines.server_process import free_port
from labctl.serving.endpoint import Endpoint
from labctl.system import bundle, processes

# By default, JupyterLab contacts the internet for news and updates.
_OPTIONS = (
    "--no-browser",
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
)


def prepare(store: Path, address: str, port: int) -> tuple[list[str], dict[str, str]]:
    """Copies any missing notebooks into the store, and returns JupyterLab's command and environment."""
    (folder := store / "notebooks").mkdir(parents=True, exist_ok=True)
    for notebook in (bundle.ROOT / "notebooks").glob("*.ipynb"):
        if not (folder / notebook.name).exists():
            (folder / notebook.name).write_bytes(notebook.read_bytes())
    command = [sys.executable, "-m", "jupyterlab", *_OPTIONS, f"--ip={address}", f"--port={port}", "--port-retries=0"]
    command.append(f"--ServerApp.root_dir={store}")
    if os.geteuid() == 0:
        command.append("--allow-root")
    # With this PATH, its terminals and kernels find this labctl before any other.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
    return command, os.environ | {"LABCTL_RESULTS": str(store), "PATH": path}


def serve(store: Path, port: int | None) -> Iterator[dict[str, str]]:
    """Yields the address and the token once JupyterLab is ready, and then blocks until it exits."""
    port, token = port or free_port(), secrets.token_hex(24)
    with explaining_os_errors(f"cannot write the notebooks to {store}", "choose another --results"):
        command, environment = prepare(store, "127.0.0.1", port)
    environment["JUPYTER_TOKEN"] = token
    endpoint = Endpoint(f"http://127.0.0.1:{port}", "", headers={"Authorization": f"token {token}"})
    with (
        tempfile.TemporaryDirectory() as folder,
        processes.BackgroundProcess(command, environment, Path(folder, "jupyter.log")) as process,
    ):
        ready = False
        while not (death := process.exit_report()):
            if not ready and (ready := endpoint.responds_at("/api/status")):
                yield {"address": f"{endpoint.url}/lab/tree/notebooks", "token": token}
            processes.pause(0.1)
    raise LabError(f"JupyterLab {death}")
