"""Why a pod or a workload is not ready, and whether waiting can still help."""

import time
from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

from labctl.core.errors import LabError
from labctl.kube.client import ApiError, Kube, Object, is_terminating, labels_of, name_of
from labctl.kube.labels import GPU_LABEL, GPU_RESOURCE
from labctl.system import crash_logs, processes
from labctl.system.crash_patterns import CrashPatterns

WORKLOADS = ("Deployment", "StatefulSet", "DaemonSet")
_FATAL_REASONS = ("ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "CrashLoopBackOff")
# When vLLM's engine dies, each request in flight logs a traceback after the cause.
LOG_LINES = 20_000
# The autoscaler checks every 10 s, and a terminating pod keeps its resources for up to 30 s.
_SCHEDULING_S = 45
_CONTAINER_SETUP_S = 120
# How long the autoscaler itself waits for a new node.
_NEW_NODE_S = 900


class NotReady(NamedTuple):
    cause: str
    # Whether waiting longer cannot help.
    final: bool = False
    # Whether it is too ordinary to report while waiting.
    quiet: bool = False


STARTING = NotReady("starting", quiet=True)


def age_s(timestamp: str) -> float:
    return time.time() - datetime.fromisoformat(timestamp).timestamp()


def condition(obj: Object, name: str) -> Object:
    return next((each for each in obj.get("status", {}).get("conditions") or [] if each["type"] == name), {})


def is_ready(obj: Object) -> bool:
    """Whether a pod or a node has the condition Ready."""
    return condition(obj, "Ready").get("status") == "True"


def gpus_of(node: Object) -> int:
    return int(node["status"].get("allocatable", {}).get(GPU_RESOURCE, 0))


def containers(pod: Object) -> list[Object]:
    return [*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", [])]


def last_termination(container: Object) -> Object | None:
    ended: Object | None = container["state"].get("terminated") or container.get("lastState", {}).get("terminated")
    return ended


def events(kube: Kube, obj: Object) -> dict[str, str]:
    """The latest message of the object's events, for each reason."""
    listed = kube.find("Event", fields=f"involvedObject.uid={obj['metadata']['uid']}")
    listed.sort(key=lambda event: event.get("lastTimestamp") or event["metadata"]["creationTimestamp"])
    return {event["reason"]: event.get("message", "") for event in listed}


def of_pod(kube: Kube, pod: Object) -> NotReady | None:
    if is_ready(pod) or pod["status"].get("phase") == "Succeeded":
        return None
    waited_s = age_s(pod["metadata"]["creationTimestamp"])
    for container in containers(pod):
        waiting = container["state"].get("waiting", {})
        ended = last_termination(container)
        if ended and (ended["exitCode"] or container["restartCount"]):
            final = waiting.get("reason") in _FATAL_REASONS or pod["status"]["phase"] == "Failed"
            return NotReady(exit_report(kube, pod, container, ended), final)
        if (reason := waiting.get("reason")) not in (None, "ContainerCreating", "PodInitializing"):
            cause = f"{reason} ({container['image']}): {waiting.get('message', '')}"
            return NotReady(cause, reason in _FATAL_REASONS or waited_s > _CONTAINER_SETUP_S)
    if pod["status"].get("phase") == "Failed":
        return NotReady(f"{pod['status'].get('reason')}: {pod['status'].get('message')}", final=True)
    reported = events(kube, pod)
    if (scheduled := condition(pod, "PodScheduled")).get("status") == "False":
        return _unscheduled(kube, pod, scheduled.get("message", ""), reported)
    if "FailedMount" in reported and not reported.keys() & {"Pulling", "Pulled"}:
        return NotReady(reported["FailedMount"], age_s(scheduled["lastTransitionTime"]) > _CONTAINER_SETUP_S)
    return NotReady("pulling its image") if "Pulling" in reported and "Pulled" not in reported else STARTING


def exit_report(
    kube: Kube, pod: Object, container: Object, ended: Object, patterns: CrashPatterns = crash_logs.ANY_PROGRAM
) -> str:
    log = kube.log(name_of(pod), container["name"], LOG_LINES, previous="running" in container["state"])
    how = "ran out of memory" if ended.get("reason") == "OOMKilled" else f"exited with status {ended['exitCode']}"
    return crash_logs.explained(f"{container['name']} {how}", log or ended.get("message", ""), patterns)


def _unscheduled(kube: Kube, pod: Object, message: str, reported: dict[str, str]) -> NotReady:
    if "FailedScaleUp" in reported:
        return NotReady(f"the cloud could not add a node: {reported['FailedScaleUp']}", final=True)
    waited_s = age_s(pod["metadata"]["creationTimestamp"])
    if "TriggeredScaleUp" in reported or any(map(_is_starting, kube.find("Node"))):
        return NotReady("waiting for a new node", waited_s > 2 * _NEW_NODE_S)
    for volume in pod["spec"].get("volumes", []):
        claim = "persistentVolumeClaim" in volume and volume["persistentVolumeClaim"]["claimName"]
        if claim and (pvc := kube.get("PersistentVolumeClaim", claim)) and pvc["status"]["phase"] == "Pending":
            claim_events = events(kube, pvc)
            # A cloud takes many minutes to create a file share.
            cause = f"the claim {claim} has no volume: {next(reversed(claim_events.values()), 'no volume matches it')}"
            return NotReady(cause, waited_s > (_SCHEDULING_S if "ProvisioningFailed" in claim_events else _NEW_NODE_S))
    cause = f"no node can run it: {message.partition(' preemption:')[0]} {reported.get('NotTriggerScaleUp', '')}"
    return NotReady(cause.strip(), waited_s > _SCHEDULING_S)


def _is_starting(node: Object) -> bool:
    unusable = not is_ready(node) or (GPU_LABEL in labels_of(node) and not gpus_of(node))
    return unusable and age_s(node["metadata"]["creationTimestamp"]) < _NEW_NODE_S


def pods_of(kube: Kube, workload: Object) -> list[Object]:
    selector = ",".join(map("=".join, workload["spec"]["selector"].get("matchLabels", {}).items()))
    return [pod for pod in kube.find("Pod", selector) if not is_terminating(pod)]


def of_workload(kube: Kube, workload: Object) -> NotReady | None:
    status = workload.get("status", {})
    wanted = status.get("desiredNumberScheduled", workload["spec"].get("replicas", 0))
    ready = status.get("numberReady", status.get("readyReplicas", 0))
    updated = status.get("updatedNumberScheduled", status.get("updatedReplicas", 0))
    if status.get("observedGeneration", 0) < workload["metadata"]["generation"]:
        return STARTING
    if ready == updated == status.get("replicas", wanted) == wanted:
        return None
    if refused := condition(workload, "ReplicaFailure"):  # A quota or Pod Security rejects its pods.
        return NotReady(refused["message"], age_s(refused["lastTransitionTime"]) > 15)
    pods = sorted(pods_of(kube, workload), key=lambda pod: pod["metadata"]["creationTimestamp"])
    if workload["kind"] == "Deployment":  # Ignore the pods of an older revision, which are being replaced.
        pods = pods[-wanted:] if updated == wanted else []
    problems = [problem for pod in pods if (problem := of_pod(kube, pod))]
    return max(problems, key=lambda problem: problem.final, default=STARTING)


def wait(what: str, check: Callable[[], NotReady | None], say: Callable[[str], None], timeout_s: float = 1200) -> None:
    """Waits until `check` returns None. It keeps waiting while the API server is temporarily unreachable."""
    deadline_s, last, delay_s = time.monotonic() + timeout_s, "", 0.1
    while True:
        try:
            problem = check()
        except ApiError as error:
            problem = NotReady(str(error), not error.transient)
        if not problem:
            return
        if problem.final:
            raise LabError(f"{what}: {problem.cause}")
        if time.monotonic() > deadline_s:
            raise LabError(f"{what} timed out after {timeout_s:.0f} s: {problem.cause}")
        if (brief := problem.cause.partition("\n")[0]) != last and not problem.quiet:
            say(f"{what}: {(last := brief)}")
        processes.pause(delay_s := min(1.0, delay_s * 1.3))


def wait_for_workloads(kube: Kube, labels: str, say: Callable[[str], None], kinds: tuple[str, ...] = WORKLOADS) -> None:
    def check() -> NotReady | None:
        states = [(name_of(each), of_workload(kube, each)) for kind in kinds for each in kube.find(kind, labels)]
        problems = [problem._replace(cause=f"{name}: {problem.cause}") for name, problem in states if problem]
        return max(problems, key=lambda problem: problem.final, default=None)

    wait(f"namespace {kube.namespace}", check, say)


def remove(kube: Kube, kind: str, name: str) -> None:
    """Deletes the object, and waits until it is gone."""

    def check() -> NotReady | None:
        if not (obj := kube.get(kind, name)):
            return None
        return NotReady(f"waiting for {', '.join(obj['metadata'].get('finalizers', ['its contents to be deleted']))}")

    kube.delete(kind, name)
    wait(f"deleting {kind} {name}", check, lambda _: None, timeout_s=600)
