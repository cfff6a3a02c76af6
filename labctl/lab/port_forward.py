"""`labctl open`: one of the lab's UIs, on this machine's loopback only."""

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
    """Yields the address and the login, and then lasts as long as the forward does."""
    kube = cluster.monitoring if ui == "grafana" else cluster.kube
    service, remote = _SERVICES[ui]
    if not kube.get("Service", service):
        raise LabError(f"this lab has no {ui}; `labctl status` says why")
    for address in forwarded(cluster, kube, f"service/{service}", port, remote):
        yield _login(cluster, ui, address)


def forwarded(
    cluster: Cluster,
    kube: Kube,
    target: str,
    port: int | None,
    remote: int,
    is_over: Callable[[], bool] = lambda: False,
) -> Iterator[str]:
    """Yields the address here, and then lasts until the forward fails or `is_over`."""
    command = [str(programs.find("kubectl", cluster.say)), *kube.flags(), "port-forward", "--address=127.0.0.1"]
    with (
        tempfile.NamedTemporaryFile() as log,
        processes.started([*command, target, f"{port or ''}:{remote}"], stdout=log, stderr=log) as child,
    ):
        listening = None
        while child.poll() is None and not (listening and is_over()):
            if not listening and (listening := re.match(r"Forwarding from (\S+) ", Path(log.name).read_text())):
                yield f"http://{listening[1]}"
            processes.pause(1 if listening else 0.02)
        if not is_over():
            raise LabError(f"the forward to {target} ended: {processes.last_lines(Path(log.name).read_text(), 1)}")


def _login(cluster: Cluster, ui: str, address: str) -> dict[str, str]:
    if ui == "argo":
        token = cluster.kube.token("labctl-ui", _TOKEN_S)
        return {"address": f"{address}/workflows/{cluster.lab.name}", "token": f"Bearer {token}"}
    if ui == "jupyter":
        return {"address": f"{address}/lab/tree/notebooks", **cluster.secret("labctl-jupyter")}
    login = cluster.secret("labctl-grafana-login", cluster.monitoring)
    return {"address": f"{address}/d/labctl", "user": login["admin-user"], "password": login["admin-password"]}
