"""JupyterLab over a store, in the lab's pod or on this machine."""

import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from labctl.core.errors import InputError, LabError
from labctl.engines.server_process import Process, free_port
from labctl.serving.endpoint import Endpoint
from labctl.system import bundle, processes

# It would ask the internet for news and updates.
_OPTIONS = (
    "--no-browser",
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
)


def prepared(store: Path, address: str, port: int) -> tuple[list[str], dict[str, str]]:
    """The command and its environment. The notebooks are put in the store, but for any that is there already."""
    (folder := store / "notebooks").mkdir(parents=True, exist_ok=True)
    for notebook in (bundle.ROOT / "notebooks").glob("*.ipynb"):
        if not (folder / notebook.name).exists():
            (folder / notebook.name).write_bytes(notebook.read_bytes())
    command = [sys.executable, "-m", "jupyterlab", *_OPTIONS, f"--ip={address}", f"--port={port}", "--port-retries=0"]
    command += [f"--ServerApp.root_dir={store}", *["--allow-root"] * (os.geteuid() == 0)]
    # Its terminals and kernels then find this labctl first.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
    return command, os.environ | {"LABCTL_RESULTS": str(store), "PATH": path}


def serve(store: Path, port: int | None) -> Iterator[dict[str, str]]:
    """Yields the address and the token, and then lasts as long as JupyterLab does."""
    port, token = port or free_port(), secrets.token_hex(24)
    try:
        command, environment = prepared(store, "127.0.0.1", port)
    except OSError as error:
        raise InputError(f"cannot write {error.filename}: {error.strerror}") from error
    environment["JUPYTER_TOKEN"] = token
    endpoint = Endpoint(f"http://127.0.0.1:{port}", "", headers={"Authorization": f"token {token}"})
    with tempfile.TemporaryDirectory() as folder, Process(command, environment, Path(folder, "jupyter.log")) as process:
        ready = False
        while not (death := process.death()):
            if not ready and (ready := endpoint.answers("/api/status")):
                yield {"address": f"{endpoint.url}/lab/tree/notebooks", "token": token}
            processes.pause(0.1)
    raise LabError(f"JupyterLab {death}")
