"""Watches the pods of one release, from their creation until they are deleted."""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator

from labctl.cluster import releases
from labctl.core.errors import CrashError, LabError, PreemptedError
from labctl.engines.engine import ManagedEngine
from labctl.engines.release import POD_PORT
from labctl.kube import health
from labctl.kube.client import ApiError, Kube, Object, is_terminating, labels_of, name_of
from labctl.kube.labels import ROLE_LABEL
from labctl.serving.endpoint import Endpoint

# Kubernetes marks the pods of a silent node within a minute.
_NODE_LOSS_DELAY_S = 90
_POLL_EVERY_S = 1.0
TIMEOUT_S = 5


def endpoint_of_pod(pod: Object) -> Endpoint:
    address = pod["status"]["podIP"]
    return Endpoint(f"http://[{address}]:{POD_PORT}" if ":" in address else f"http://{address}:{POD_PORT}", model="")


class PodWatch:
    def __init__(self, kube: Kube, release: str, engine: ManagedEngine, replicas: int) -> None:
        self._kube, self._release, self._engine, self._replicas = kube, release, engine, replicas
        self.pods: list[Object] = []
        self._ready: set[str] = set()
        self._failure: LabError | None = None

    @property
    def engine_pods(self) -> list[Object]:
        return [pod for pod in self.pods if labels_of(pod).get(ROLE_LABEL) == "engine"]

    @property
    def entry_pod(self) -> Object:
        """The pod that takes the requests: the router, if there is one."""
        return next((pod for pod in self.pods if pod not in self.engine_pods), self.pods[0])

    def read_restarts(self) -> dict[str, float]:
        return {"pod_restarts": sum(each["restartCount"] for pod in self.pods for each in health.containers(pod))}

    def poll(self) -> None:
        """Raises if a pod has died, or if one that was ready has been removed."""
        self.pods = [pod for pod in releases.parts(self._kube, "Pod", self._release) if not _is_removed(pod)]
        for pod in self.pods:
            for container in health.containers(pod):
                if ended := health.last_termination(container):
                    cause = health.exit_report(self._kube, pod, container, ended, self._engine.crash_patterns)
                    raise CrashError(f"the engine {cause}")
        # The engine's probes never make a ready pod unready again, so only a lost node does.
        if lost := self._ready - {name_of(pod) for pod in self.pods if health.is_ready(pod)}:
            raise PreemptedError(f"the engine's pod {min(lost)} was deleted, or its node was lost")

    def why_not_ready(self) -> health.NotReady | None:
        self.poll()
        if not (deployments := releases.parts(self._kube, "Deployment", self._release)):
            raise LabError("the engine was removed before it was ready")
        if len(self.engine_pods) < self._replicas or len(self.pods) < self._replicas + len(deployments) - 1:
            troubles = [health.of_workload(self._kube, deployment) for deployment in deployments]
            return max(filter(None, troubles), key=lambda trouble: trouble.final, default=health.STARTING)
        if troubles := [trouble for pod in self.pods if (trouble := health.of_pod(self._kube, pod))]:
            return max(troubles, key=lambda trouble: trouble.final)
        if self._replicas > 1:
            routed = json.loads(endpoint_of_pod(self.entry_pod).page("/engines", TIMEOUT_S) or "[]")
            if len(routed) < self._replicas:
                return health.NotReady("waiting for the router to find every engine")
        self._ready = set(map(name_of, self.pods))
        return None

    @contextlib.contextmanager
    def repeating(self, check: Callable[[], None]) -> Iterator[None]:
        """Calls `check` every second, and keeps its error for `raise_failure`.

        Each check has its own thread, so that a slow API server or share delays neither another check nor the load.
        """
        stopping = threading.Event()

        def repeat() -> None:
            while not (self._failure or stopping.wait(_POLL_EVERY_S)):
                try:
                    check()
                except Exception as error:
                    if not (isinstance(error, ApiError) and error.transient):
                        # A check that cannot continue ends the run: a GPU must not stay reserved unwatched.
                        broken = LabError(f"cannot watch the engine any longer: {error!r}")
                        self._failure = error if isinstance(error, LabError) else broken

        threading.Thread(target=repeat, daemon=True).start()
        try:
            yield
        finally:
            stopping.set()

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def confirm_alive(self) -> None:
        """Returns once every pod answers. Raises as soon as one is known to be dead."""
        deadline_s = time.monotonic() + _NODE_LOSS_DELAY_S
        while time.monotonic() < deadline_s:
            alive = all(endpoint_of_pod(pod).page(self._engine.ready_path, TIMEOUT_S) is not None for pod in self.pods)
            self.poll()
            self.raise_failure()
            if alive:
                return
            time.sleep(1)


def _is_removed(pod: Object) -> bool:
    disrupted = health.condition(pod, "DisruptionTarget").get("status") == "True"
    return is_terminating(pod) or disrupted or pod["status"]["phase"] == "Failed"
