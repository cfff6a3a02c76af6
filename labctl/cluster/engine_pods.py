"""Follows one engine's pods, from when they are asked for until they are let go."""

import json
import time
from collections.abc import Callable

from labctl.cluster import releases
from labctl.core.errors import CrashError, LabError, PreemptedError
from labctl.kube import health
from labctl.kube.client import Kube, Object, is_leaving, labels_of, name_of
from labctl.kube.labels import ROLE_LABEL
from labctl.serving.endpoint import Endpoint

PORT = 8000
# Kubernetes marks the pods of a silent node within a minute.
_NEWS_S = 90


def url_of(pod: Object) -> str:
    address = pod["status"]["podIP"]
    return f"http://[{address}]:{PORT}" if ":" in address else f"http://{address}:{PORT}"


def page(pod: Object, path: str) -> bytes | None:
    return Endpoint(url_of(pod), model="").page(path, timeout_s=5)


class Watch:
    def __init__(self, kube: Kube, release: str, replicas: int, health_path: str) -> None:
        self._health_path = health_path
        self._kube, self._release, self._replicas = kube, release, replicas
        self.pods: list[Object] = []
        self._ready: set[str] = set()

    @property
    def engines(self) -> list[Object]:
        return [pod for pod in self.pods if labels_of(pod).get(ROLE_LABEL) == "engine"]

    @property
    def front(self) -> Object:
        """The pod that takes the requests: the router, if there is one."""
        return next((pod for pod in self.pods if pod not in self.engines), self.pods[0])

    @property
    def restarts(self) -> int:
        return sum(each["restartCount"] for pod in self.pods for each in health.containers(pod))

    def look(self) -> None:
        """Raises if a pod has died, or if one that was ready has been taken away."""
        pods = releases.parts(self._kube, "Pod", self._release)
        self.pods = [pod for pod in pods if not _is_taken(pod)]
        for pod in self.pods:
            for container in health.containers(pod):
                if ended := health.last_end(container):
                    raise CrashError(f"the engine {health.death(self._kube, pod, container, ended)}")
        # The engine's probes never take readiness back, so only a lost node does.
        if lost := self._ready - {name_of(pod) for pod in self.pods if health.is_ready(pod)}:
            raise PreemptedError(f"the engine's pod {min(lost)} was deleted, or its node was lost")

    def starting(self) -> health.Trouble | None:
        """Why the engine cannot yet take requests."""
        self.look()
        if not (deployments := releases.parts(self._kube, "Deployment", self._release)):
            raise LabError("the engine was removed before it was ready")
        if len(self.engines) < self._replicas or len(self.pods) < self._replicas + len(deployments) - 1:
            troubles = [health.of_workload(self._kube, deployment) for deployment in deployments]
            return max(filter(None, troubles), key=lambda trouble: trouble.final, default=health.STARTING)
        if troubles := [trouble for pod in self.pods if (trouble := health.of_pod(self._kube, pod))]:
            return max(troubles, key=lambda trouble: trouble.final)
        if self._replicas > 1 and len(json.loads(page(self.front, "/engines") or "[]")) < self._replicas:
            return health.Trouble("waiting for the router to find every engine")
        self._ready = set(map(name_of, self.pods))
        return None

    def confirm(self, check: Callable[[], None]) -> None:
        """Returns once every pod is known to live. `check` raises what `look` has found meanwhile."""
        deadline_s = time.monotonic() + _NEWS_S
        while time.monotonic() < deadline_s:
            alive = all(page(pod, self._health_path) is not None for pod in self.pods)
            self.look()
            check()
            if alive:
                return
            time.sleep(1)


def _is_taken(pod: Object) -> bool:
    disrupted = health.condition(pod, "DisruptionTarget").get("status") == "True"
    return is_leaving(pod) or disrupted or pod["status"]["phase"] == "Failed"
