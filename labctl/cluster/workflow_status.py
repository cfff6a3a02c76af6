"""Benchmarks on the cluster, as their Workflows tell of them."""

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

# Annotations: what a step's pod is doing; a workflow's figures; why it was stopped from outside.
PROGRESS = "labctl.dev/progress"
FIGURES = "labctl.dev/figures"
STOPPED = "labctl.dev/stopped-because"
# How the progress of `serve` begins, once its engine is ready.
SERVING = "Serving at "


class Task(NamedTuple):
    phase: str
    message: str


def find(kube: Kube) -> list[Object]:
    """Oldest first."""
    found = [each for each in kube.find("Workflow", LAB_LABEL) if workflows.SPEC in annotations_of(each)]
    return sorted(found, key=lambda each: each["metadata"]["creationTimestamp"])


def named(kube: Kube, part: str | None) -> Object:
    """The one whose name holds `part`; with none, the latest."""
    matches = [each for each in find(kube) if (part or "") in name_of(each)]
    whole = [each for each in matches if "-confirm-" not in name_of(each)]
    matches = [each for each in matches if name_of(each) == part] or whole or matches
    if not matches or (part and len(matches) > 1):
        raise InputError(
            f"{len(matches) or 'no'} benchmarks match {part or 'in this lab'}; `labctl jobs list` shows them"
        )
    return matches[-1]


def phase(workflow: Object) -> str:
    found = str(workflow.get("status", {}).get("phase") or "Pending")
    # Argo counts one that was ended while it waited as a success.
    return "Failed" if found == "Succeeded" and workflow["spec"].get("shutdown") == "Terminate" else found


def is_over(workflow: Object) -> bool:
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
        outer = found.get(name, Task(node.get("phase", "Pending"), ""))
        found[name] = outer._replace(message=node.get("message") or outer.message)
    return {task["name"]: found[task["name"]] for task in _matrix(workflow) if task["name"] in found}


def task_of(node: str) -> str:
    """A node is named like `workflow.task[0].step(1)`."""
    return re.split(r"[(\[]", node.partition(".")[2])[0]


def logs(kube: Kube, workflow: Object) -> Iterator[tuple[str, str]]:
    pods = kube.find("Pod", f"{BENCHMARK_LABEL}={name_of(workflow)}")
    for pod in sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"]):
        step = annotations_of(pod).get("workflows.argoproj.io/node-name")
        yield step or name_of(pod), kube.log(name_of(pod), pod["spec"]["containers"][-1]["name"], 2000)


def unfinished(workflow: Object) -> list[workflows.Branch]:
    """The branches that did not succeed."""
    spec, done = workflows.spec_of(workflow), tasks(workflow)
    left = {task["name"] for task in _matrix(workflow)} - {name for name in done if done[name].phase == "Succeeded"}
    failed = {
        branch[:2]
        for branch in workflows.branches(spec)
        if branch.task(spec) in left and (spec.study != "tune" or not branch.part)
    }
    return [branch for branch in workflows.branches(spec) if branch[:2] in failed]


def reasons(workflow: Object | None) -> list[str]:
    """Why it did not succeed."""
    if not workflow:
        return ["its workflow was deleted"]
    stopped = annotations_of(workflow).get(STOPPED)
    failed = [
        f"{name}: {_cause(task.message)}" for name, task in tasks(workflow).items() if task.phase in ("Failed", "Error")
    ]
    if stopped or failed or phase(workflow) == "Succeeded":
        return [stopped] if stopped else failed
    return [workflow.get("status", {}).get("message") or phase(workflow)] * is_over(workflow)


def _cause(message: str) -> str:
    """Less Argo's "main: Error (exit code 1): "."""
    return (message.partition("): ")[2] if "(exit code" in message[:40] else "") or message


def _matrix(workflow: Object) -> list[Object]:
    return list(workflow["spec"]["templates"][0]["dag"]["tasks"])
