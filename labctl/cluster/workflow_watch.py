"""Follows a workflow until it ends, and downloads its results."""

import json
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from labctl.cluster import shared_state, workflow_status
from labctl.core.errors import LabError, explaining_os_errors
from labctl.kube.client import ApiError, Object, annotations_of, name_of
from labctl.kube.labels import BENCHMARK_LABEL
from labctl.lab.cluster import Cluster
from labctl.lab.download import download_files
from labctl.system import processes

# How many polls in a row may fail before the command stops following.
_MOST_FAILED_POLLS = 300


class TaskState(NamedTuple):
    activity: str
    # What changes often, such as a percentage.
    detail: str = ""
    succeeded: bool = False


ShowStates = Callable[[dict[str, TaskState]], None]


def follow(cluster: Cluster, name: str, show: ShowStates) -> Object | None:
    """Returns the workflow once it has ended, or None if it was deleted."""
    workflow, _ = deque(_poll(cluster, name, show), maxlen=1).pop()
    return workflow


def follow_child(cluster: Cluster, name: str, show: ShowStates) -> Object | None:
    """For a step that has started a workflow, which must not outlive the step."""
    try:
        return follow(cluster, name, show)
    except KeyboardInterrupt:
        workflow_status.stop(cluster.kube, name, "cancelled")
        raise


def has_ended(cluster: Cluster, name: str) -> bool:
    return not (workflow := cluster.kube.get("Workflow", name)) or workflow_status.has_ended(workflow)


def wait_for_server(cluster: Cluster, name: str, show: ShowStates) -> tuple[str, str, str]:
    """Waits for the engine of `serve`. Returns its pod, its address in the cluster, and the path to post to."""
    for workflow, pods in _poll(cluster, name, show):
        running = [annotations_of(pod) for pod in pods if pod["status"]["phase"] == "Running"]
        if address := next(filter(None, (each.get(workflow_status.SERVING_URL) for each in running)), None):
            break
        if not workflow or workflow_status.has_ended(workflow):
            raise LabError(
                "\n".join(workflow_status.reasons(workflow) or ["the engine was not ready in time; raise --deadline"])
            )
    url = urlsplit(str(address))
    engines = cluster.kube.find("Pod", f"{BENCHMARK_LABEL}={name}", f"status.podIP={url.hostname},status.phase=Running")
    if not engines:
        raise LabError(f"the engine has stopped; `labctl jobs logs {name}` shows why")
    return name_of(engines[0]), f"{url.scheme}://{url.netloc}", url.path


def download(cluster: Cluster, name: str, store: Path, kind: str) -> dict[str, str]:
    """Copies the folders that the steps pointed to as a `kind`. Returns their paths in the store, by branch key."""
    with cluster.share() as share:
        script = 'cd "$1" 2>/dev/null || exit 0; for f in *."$2"; do [ ! -e "$f" ] || { echo "$f"; cat "$f"; }; done'
        lines = share.shell("list the results", script, shared_state.folder_of(name), kind).splitlines()
        paths = {Path(file).stem: str(json.loads(path)) for file, path in zip(lines[::2], lines[1::2], strict=True)}
        if paths:
            with explaining_os_errors(f"cannot write {store}", f"`labctl jobs attach {name}` tries again", LabError):
                download_files(share, store, sorted(set(paths.values())))
    return paths


def _poll(cluster: Cluster, name: str, show: ShowStates) -> Iterator[tuple[Object | None, list[Object]]]:
    """The workflow and its unfinished pods, every second. The last one has ended, or is None if it was deleted."""
    failures = 0
    while True:
        try:
            workflow = cluster.kube.get("Workflow", name)
            if not workflow or workflow_status.has_ended(workflow):
                yield workflow, []
                return
            pods = cluster.kube.find("Pod", f"{BENCHMARK_LABEL}={name},workflows.argoproj.io/completed!=true")
        except ApiError as error:
            if not error.transient or (failures := failures + 1) > _MOST_FAILED_POLLS:
                raise LabError(
                    f"{error}. The benchmark continues; follow it with `labctl jobs attach {name}`"
                ) from error
            show({"cluster": TaskState("cannot be reached; trying again")})
        else:
            failures = 0
            show(_states(workflow, pods))
            yield workflow, pods
        processes.pause(1)


def _states(workflow: Object, pods: list[Object]) -> dict[str, TaskState]:
    if not (tasks := workflow_status.tasks(workflow)):
        return {name_of(workflow): TaskState(workflow.get("status", {}).get("message") or "waiting for Argo")}
    states = {
        name: TaskState("waiting for a GPU" if task.queued else task.phase.lower(), succeeded=task.phase == "Succeeded")
        for name, task in tasks.items()
    }
    for pod in pods:
        annotations = annotations_of(pod)
        task = workflow_status.task_of(annotations.get("workflows.argoproj.io/node-name", ""))
        if task in tasks and tasks[task].phase in ("Pending", "Running"):
            starting = "starting" if pod["spec"].get("nodeName") else "waiting for a node"
            activity = annotations.get(workflow_status.ACTIVITY) or starting
            states[task] = TaskState(activity, annotations.get(workflow_status.ACTIVITY_DETAIL, ""))
    return states
