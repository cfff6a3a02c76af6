"""`labctl open`: one of the lab's UIs, on this machine's loopback only."""

import base64
import re
import subprocess
from collections.abc import Iterator

from labctl.adapters import commands, programs
from labctl.adapters.kube.api import Kube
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
                yield _login(kube, ui, f"http://{listening[1].decode()}")
    raise LabError(f"the forward to {ui} ended: {line.decode(errors='replace').strip()}")


def _login(kube: Kube, ui: str, address: str) -> dict[str, str]:
    if ui == "argo":
        return {
            "address": f"{address}/workflows/{kube.namespace}",
            "token": f"Bearer {kube.token('labctl-ui', _TOKEN_S)}",
        }
    if ui == "jupyter":
        return {"address": f"{address}/lab", "token": _secret(kube, "labctl-jupyter", "token")}
    password = _secret(kube, "labctl-grafana-login", "admin-password")
    return {"address": f"{address}/d/labctl", "user": "admin", "password": password}


def _secret(kube: Kube, name: str, key: str) -> str:
    if not (secret := kube.get("Secret", name)):
        raise LabError(f"the Secret {name} is gone; run `labctl up`")
    return base64.b64decode(secret["data"][key]).decode()
