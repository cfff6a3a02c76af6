"""Removes orphaned engines, and stops workflows whose steps can never start.

It looks at the cluster's present state, not at events, so an operator that was down misses nothing.
"""

import time

from labctl.cluster import releases, workflow_status
from labctl.core.errors import LabError
from labctl.kube import health
from labctl.kube.client import Object, is_terminating, labels_of, name_of
from labctl.kube.labels import BENCHMARK_LABEL, ROLE_LABEL
from labctl.lab.cluster import Cluster


def clean_up(cluster: Cluster) -> None:
    kube = cluster.kube
    # Engines are listed before pods. An owner is older than its engine, so a live owner is always in the later list.
    engines = releases.find(kube)
    steps = {pod["metadata"]["uid"]: pod for pod in kube.find("Pod", f"{ROLE_LABEL}=step")}
    names = {labels[BENCHMARK_LABEL] for labels in engines.values()}
    workflows = {name: kube.get("Workflow", name) for name in names}
    orphans = {
        release: reason
        for release, labels in engines.items()
        if (reason := _why_remove(labels, steps.get(labels[releases.OWNER_LABEL]), workflows[labels[BENCHMARK_LABEL]]))
    }
    for release, reason in orphans.items():
        cluster.say(f"Removing the engine {release}: {reason}")
        releases.free_gpus(kube, release)
    for release in orphans:
        try:
            cluster.helm.uninstall(kube, release)
        except LabError as error:
            cluster.say(str(error))
    _stop_stuck_workflows(cluster, list(steps.values()))


def _why_remove(labels: dict[str, str], owner: Object | None, workflow: Object | None) -> str | None:
    if not workflow or is_terminating(workflow) or workflow_status.has_ended(workflow):
        return "its workflow has ended or was deleted"
    if not owner or is_terminating(owner) or owner["status"]["phase"] in ("Succeeded", "Failed"):
        return "the pod that measured it has ended or was deleted"
    return "it is past its deadline" if time.time() > int(labels[releases.DEADLINE_LABEL]) else None


def _stop_stuck_workflows(cluster: Cluster, steps: list[Object]) -> None:
    # A pod that cannot be scheduled while other pods are measuring is only waiting for its turn.
    scheduled = (
        pod for pod in steps if pod["spec"].get("nodeName") and pod["status"]["phase"] in ("Pending", "Running")
    )
    busy = any(workflow_status.MEASURING_LABEL in labels_of(pod).items() for pod in scheduled)
    for pod in steps:
        if pod["status"]["phase"] != "Pending" or is_terminating(pod) or (busy and not pod["spec"].get("nodeName")):
            continue
        if (trouble := health.of_pod(cluster.kube, pod)) and trouble.final:
            reason = f"the pod {name_of(pod)} cannot start: {trouble.cause}"
            cluster.say(reason)
            workflow_status.stop(cluster.kube, labels_of(pod)[BENCHMARK_LABEL], reason, how="Terminate")
