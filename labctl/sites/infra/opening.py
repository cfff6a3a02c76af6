"""`labctl open`: one of the lab's UIs, on this machine's loopback only."""

import re
import subprocess
from collections.abc import Iterator

from labctl.adapters import commands, programs
from labctl.core.errors import LabError
from labctl.sites.infra.cluster import Cluster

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
    command = [str(programs.find("kubectl", cluster.say)), *kube.flags(), "port-forward", "--address=127.0.0.1"]
    command += [f"service/{service}", f"{port or ''}:{remote}"]
    with commands.started(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
        assert child.stdout
        line = b""
        for line in child.stdout:
            if listening := re.match(rb"Forwarding from (\S+)", line):
                yield _login(cluster, ui, f"http://{listening[1].decode()}")
    raise LabError(f"the forward to {ui} ended: {line.decode(errors='replace').strip()}")


def _login(cluster: Cluster, ui: str, address: str) -> dict[str, str]:
    if ui == "argo":
        token = cluster.kube.token("labctl-ui", _TOKEN_S)
        return {"address": f"{address}/workflows/{cluster.lab.name}", "token": f"Bearer {token}"}
    if ui == "jupyter":
        return {"address": f"{address}/lab/tree/notebooks", **cluster.secret("labctl-jupyter")}
    login = cluster.secret("labctl-grafana-login", cluster.monitoring)
    return {"address": f"{address}/d/labctl", **{key.removeprefix("admin-"): value for key, value in login.items()}}
