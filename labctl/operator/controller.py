"""The operator's process. It adds no finalizers, so no deletion is blocked while it is down."""

import contextlib
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

import kopf

from labctl.core.errors import LabError
from labctl.lab.cluster import Cluster
from labctl.operator import benchmarks, cleanup, locks


def run(
    cluster: Cluster, health_url: str | None = None, stop: threading.Event | None = None, round_s: float = 3
) -> None:
    """Checks the cluster every `round_s`, and whenever a Benchmark changes."""
    changed, stopping = threading.Event(), stop or threading.Event()
    registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
    # The operator's role may not list namespaces and CRDs, or post events.
    settings.scanning.disabled = True
    settings.posting.enabled = False

    @kopf.on.login(registry=registry)
    def log_in(**context: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_with_service_account(**context) or kopf.login_with_kubeconfig(**context)

    @kopf.on.event("labctl.dev", "v1alpha1", "benchmarks", registry=registry)
    def on_benchmark_event(**_: Any) -> None:
        changed.set()

    def reconcile_forever() -> None:
        while not stopping.is_set():
            changed.clear()
            _reconcile_once(cluster)
            changed.wait(round_s)
            time.sleep(0.1)

    threading.Thread(target=reconcile_forever, daemon=True).start()
    kopf.run(
        registry=registry,
        settings=settings,
        standalone=True,
        namespaces=[cluster.kube.namespace],
        liveness_endpoint=health_url,
        stop_flag=stop,
    )


def _reconcile_once(cluster: Cluster) -> None:
    """Errors are only logged, because a fault in one object must not keep GPUs from being freed."""
    with _logging_errors(cluster):
        cleanup.clean_up(cluster)
    with _logging_errors(cluster):
        locks.recover(cluster)
    with _logging_errors(cluster):
        for benchmark in cluster.kube.find("Benchmark"):
            with _logging_errors(cluster):
                benchmarks.reconcile(cluster, benchmark)


@contextlib.contextmanager
def _logging_errors(cluster: Cluster) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cluster.say(str(error) if isinstance(error, LabError) else traceback.format_exc())
