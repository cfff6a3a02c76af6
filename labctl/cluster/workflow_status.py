"""Finds the lab's workflows, reads their state, and stops them."""

import base64
import gzip
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from labctl.cluster import workflow as workflows
from labctl.core.errors import InputError
from labctl.kube.client import Kube, Object, annotations_of, name_of
from labctl.kube.labels import BENCHMARK_LABEL, LAB_LABEL
from labctl.spec.target import EngineOptions

# Annotations of a step's pod: what it is doing, and the address of the engine of `serve` once that is ready.
ACTIVITY = "labctl.dev/progress"
ACTIVITY_DETAIL = "labctl.dev/progress-detail"
SERVING_URL = "labctl.dev/serving-url"
# Annotations of a workflow: its figures, and why it was stopped from outside.
FIGURES = "labctl.dev/figures"
STOPPED = "labctl.dev/stopped-because"
# Selects the pods that run a branch.
MEASURING_LABEL = ("labctl.dev/step", "measure")


class Task(NamedTuple):
    phase: str
    message: str = ""
    # Whether it is waiting for a semaphore or a mutex.
    queued: bool = False


def annotate(kube: Kube, resource: Object, annotations: dict[str, str]) -> None:
    kube.patch(resource["kind"], name_of(resource), {"metadata": {"annotations": annotations}})


def find(kube: Kube) -> list[Object]:
    """Oldest first."""
    found = [each for each in kube.find("Workflow", LAB_LABEL) if workflows.SPEC in annotations_of(each)]
    return sorted(found, key=lambda each: each["metadata"]["creationTimestamp"])


def named(kube: Kube, part: str | None) -> Object:
    """The one whose name contains `part`, or the latest. A workflow is preferred to those that it started."""
    everything = find(kube)
    uids = {each["metadata"]["uid"] for each in everything}
    matches = [each for each in everything if (part or "") in name_of(each)]
    parents = [each for each in matches if not uids & {o["uid"] for o in each["metadata"].get("ownerReferences", [])}]
    matches = [each for each in matches if name_of(each) == part] or parents or matches
    if not matches or (part and len(matches) > 1):
        raise InputError(
            f"{len(matches) or 'no'} benchmarks match {part}; `labctl jobs list` shows their names"
            if part
            else "this lab has no benchmarks; `labctl bench --gpu NAME` starts one"
        )
    return matches[-1]


def phase(workflow: Object) -> str:
    found = str(workflow.get("status", {}).get("phase") or "Pending")
    # Argo counts one that was ended while it waited as a success.
    return "Failed" if found == "Succeeded" and workflow["spec"].get("shutdown") == "Terminate" else found


def has_ended(workflow: Object) -> bool:
    return phase(workflow) in ("Succeeded", "Failed", "Error")


def stop(kube: Kube, name: str, reason: str, how: str = "Stop") -> None:
    """After Stop the exit step still runs; after Terminate it does not. Only that ends a wait for a mutex."""
    how = "Terminate" if phase(kube.get("Workflow", name) or {}) == "Pending" else how
    kube.patch("Workflow", name, {"metadata": {"annotations": {STOPPED: reason}}, "spec": {"shutdown": how}})


def nodes(workflow: Object) -> dict[str, Object]:
    status = workflow.get("status", {})
    packed = status.get("compressedNodes")
    return dict(json.loads(gzip.decompress(base64.b64decode(packed))) if packed else status.get("nodes", {}))


def tasks(workflow: Object) -> dict[str, Task]:
    """Each task of the matrix that has begun, with the message of its latest and innermost node that has one."""
    found: dict[str, Task] = {}
    for node in sorted(nodes(workflow).values(), key=lambda node: (len(node["name"]), node["name"])):
        name = task_of(node["name"])
        outer = found.get(name, Task(node.get("phase", "Pending")))
        waits = node.get("phase") in ("Pending", "Running") and (node.get("synchronizationStatus") or {}).get("waiting")
        found[name] = Task(outer.phase, node.get("message") or outer.message, outer.queued or bool(waits))
    return {task["name"]: found[task["name"]] for task in _matrix(workflow) if task["name"] in found}


def task_of(node: str) -> str:
    """A node is named like `workflow.task[0].step(1)`."""
    return re.split(r"[(\[]", node.partition(".")[2])[0]


def logs(kube: Kube, workflow: Object) -> Iterator[tuple[str, str]]:
    pods = kube.find("Pod", f"{BENCHMARK_LABEL}={name_of(workflow)}")
    for pod in sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"]):
        step = annotations_of(pod).get("workflows.argoproj.io/node-name")
        yield step or name_of(pod), kube.log(name_of(pod), pod["spec"]["containers"][-1]["name"], 2000)


def unfinished(workflow: Object, spec: EngineOptions) -> list[workflows.Branch]:
    """The branches that did not succeed."""
    succeeded = {name for name, task in tasks(workflow).items() if task.phase == "Succeeded"}
    left = {task["name"] for task in _matrix(workflow)} - succeeded
    return [branch for branch in workflows.branches(spec) if branch.task(spec) in left]


def failures(workflow: Object | None) -> dict[str | None, str]:
    """Why it did not succeed, by the name of the task that failed. The key None is for the whole workflow."""
    if not workflow:
        return {None: "its workflow was deleted"}
    if stopped := annotations_of(workflow).get(STOPPED):
        return {None: stopped}
    failed: dict[str | None, str] = {
        name: _cause(task.message) for name, task in tasks(workflow).items() if task.phase in ("Failed", "Error")
    }
    if failed or phase(workflow) == "Succeeded" or not has_ended(workflow):
        return failed
    return {None: workflow.get("status", {}).get("message") or phase(workflow)}


def reasons(workflow: Object | None) -> list[str]:
    return [f"{task}: {cause}" if task else cause for task, cause in failures(workflow).items()]


def _cause(message: str) -> str:
    """The message without Argo's "main: Error (exit code 1): "."""
    return (message.partition("): ")[2] if "(exit code" in message[:40] else "") or message


def _matrix(workflow: Object) -> list[Object]:
    return list(workflow["spec"]["templates"][0]["dag"]["tasks"])
