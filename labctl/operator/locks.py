"""Releases GPU semaphore slots that Argo leaked.

Of several slots of one semaphore that a stopped workflow holds, Argo's controller frees only every second (`ReleaseAll`
in v4.0.6). The rest stay taken until that workflow is deleted, a week later. The controller keeps them in its memory
alone, and on starting counts only those of workflows that still run.
"""

from labctl.cluster import workflow_status
from labctl.kube.client import Object, is_terminating, name_of
from labctl.lab.cluster import Cluster


def recover(cluster: Cluster) -> None:
    """Restarts the controller, if a workflow waits for one that ended in this controller's time."""
    kube = cluster.kube
    waiting = kube.find("Workflow", f"{cluster.selector},workflows.argoproj.io/phase=Running")
    for name, node in {holder for workflow in waiting for holder in _awaited(workflow)}:
        if not (holder := kube.get("Workflow", name)) or not workflow_status.has_ended(holder):
            continue
        if (
            workflow_status.nodes(holder).get(node, {}).get("phase") != "Running"
        ):  # It ended normally, and released its slots.
            continue
        own = f"app.kubernetes.io/instance={cluster.lab.name}-argo,app.kubernetes.io/component=workflow-controller"
        for pod in kube.find("Pod", own):
            if pod["metadata"]["creationTimestamp"] < holder["status"]["finishedAt"] and not is_terminating(pod):
                cluster.say(f"Restarting Argo's controller, which still holds a GPU slot for {name}")
                kube.delete("Pod", name_of(pod))


def _awaited(workflow: Object) -> list[tuple[str, str]]:
    """The workflow and the node of each that holds what this one waits for."""
    if not any(
        node.get("synchronizationStatus", {}).get("waiting") for node in workflow_status.nodes(workflow).values()
    ):
        return []
    semaphores = workflow["status"].get("synchronization", {}).get("semaphore", {}).get("waiting", [])
    keys = (key.split("/") for each in semaphores for key in each.get("holders", []))
    return [(key[1], key[-1]) for key in keys]
