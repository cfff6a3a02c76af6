"""Releases GPU semaphore slots that Argo leaked.

When a stopped workflow holds several slots of one semaphore, Argo's controller frees only every second slot
(`ReleaseAll` in v4.0.6). The rest stay taken until that workflow is deleted, a week later. The controller keeps slots
only in memory, and at startup it counts only those of running workflows. So a restart releases the leaked slots.
"""

from labctl.cluster import workflow_status
from labctl.kube.client import Object, is_terminating, name_of
from labctl.lab.cluster import Cluster


def recover(cluster: Cluster) -> None:
    """Restarts the controller if a workflow waits for a slot whose holder ended after the controller started."""
    kube = cluster.kube
    waiting = kube.find("Workflow", f"{cluster.selector},workflows.argoproj.io/phase=Running")
    for name, node in {holder for workflow in waiting for holder in _slot_holders(workflow)}:
        if not (holder := kube.get("Workflow", name)) or not workflow_status.has_ended(holder):
            continue
        if workflow_status.nodes(holder).get(node, {}).get("phase") != "Running":
            continue  # It ended normally, and released its slots.
        controller_selector = (
            f"app.kubernetes.io/instance={cluster.lab.name}-argo,app.kubernetes.io/component=workflow-controller"
        )
        for pod in kube.find("Pod", controller_selector):
            if pod["metadata"]["creationTimestamp"] < holder["status"]["finishedAt"] and not is_terminating(pod):
                cluster.say(f"Restarting Argo's controller, which still holds a GPU slot for {name}")
                # It must stop before the new one starts, which ignores any workflow that both have updated.
                kube.delete("Pod", name_of(pod), grace_s=1)


def _slot_holders(workflow: Object) -> list[tuple[str, str]]:
    """The workflow name and node id of each holder of a slot that this workflow waits for."""
    if not any(
        node.get("synchronizationStatus", {}).get("waiting") for node in workflow_status.nodes(workflow).values()
    ):
        return []
    semaphores = workflow["status"].get("synchronization", {}).get("semaphore", {}).get("waiting", [])
    keys = (key.split("/") for each in semaphores for key in each.get("holders", []))
    return [(key[1], key[-1]) for key in keys]
