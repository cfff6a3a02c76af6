"""Forwards a port in the cluster, such as one of the lab's web UIs, to this machine's loopback address."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from labctl.core.errors import LabError
from labctl.kube.client import Kube
from labctl.lab.cluster import Cluster
from labctl.system import processes, programs

_SERVICES = {
    "argo": ("labctl-argo-server", 2746),
    "jupyter": ("labctl-jupyter", 8888),
    "grafana": ("labctl-grafana", 80),
}
_TOKEN_S = 12 * 3600


def forward(cluster: Cluster, ui: str, port: int | None) -> Iterator[dict[str, str]]:
    """Yields the local address and the login once, and then blocks while the port is forwarded."""
    kube = cluster.monitoring if ui == "grafana" else cluster.kube
    service, remote = _SERVICES[ui]
    if not kube.get("Service", service):
        raise LabError(f"{ui} is not installed in this lab; run `labctl status` to see why")
    for address in forwarded(cluster, kube, f"service/{service}", port, remote):
        yield _login(cluster, ui, address)


def forwarded(
    cluster: Cluster,
    kube: Kube,
    target: str,
    port: int | None,
    remote: int,
    should_stop: Callable[[], bool] = lambda: False,
) -> Iterator[str]:
    """Yields the local address once, and then blocks until forwarding fails or `should_stop` returns true."""
    command: list[str | Path] = [
        programs.find("kubectl", cluster.say),
        *kube.flags(),
        "port-forward",
        "--address=127.0.0.1",
    ]
    command += [target, f"{port or ''}:{remote}"]
    with (
        tempfile.NamedTemporaryFile() as log,
        processes.BackgroundProcess(command, os.environ, Path(log.name)) as kubectl,
    ):
        listening = None
        while kubectl.poll() is None and not (listening and should_stop()):
            if not listening and (listening := re.search(r"(?m)^Forwarding from (\S+) ", kubectl.output())):
                yield f"http://{listening[1]}"
            processes.pause(1 if listening else 0.02)
        if not should_stop():
            raise LabError(f"port forwarding to {target} stopped: {processes.last_lines(kubectl.output(), 1)}")


def _login(cluster: Cluster, ui: str, address: str) -> dict[str, str]:
    if ui == "argo":
        token = cluster.kube.token("labctl-ui", _TOKEN_S)
        return {"address": f"{address}/workflows/{cluster.lab.name}", "token": f"Bearer {token}"}
    if ui == "jupyter":
        return {"address": f"{address}/lab/tree/notebooks", **cluster.secret("labctl-jupyter")}
    login = cluster.secret("labctl-grafana-login", cluster.monitoring)
    return {"address": f"{address}/d/labctl", "user": login["admin-user"], "password": login["admin-password"]}
