"""Why a pod or a workload is not ready, and whether waiting can still help."""

import time
from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

from labctl.core.errors import LabError
from labctl.kube.client import ApiError, Kube, Object, is_leaving, labels_of, name_of
from labctl.lab.config import GPU_LABEL, GPU_RESOURCE
from labctl.system import crash_logs, processes

WORKLOADS = ("Deployment", "StatefulSet", "DaemonSet")
_HOPELESS = ("ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "CrashLoopBackOff")
# When vLLM's engine dies, each request in flight logs a traceback after the cause.
LOG_LINES = 20_000
# An autoscaler looks every 10 s, and a pod that is being deleted keeps its place for up to 30.
_SCHEDULING_S = 45
_SETTING_UP_S = 120
# How long the autoscaler itself gives a new node.
_NEW_NODE_S = 900


class Trouble(NamedTuple):
    cause: str
    final: bool = False


def age_s(timestamp: str) -> float:
    return time.time() - datetime.fromisoformat(timestamp).timestamp()


def condition(found: Object, name: str) -> Object:
    return next((each for each in found.get("status", {}).get("conditions") or [] if each["type"] == name), {})


def is_ready(found: Object) -> bool:
    """Of a pod or a node."""
    return condition(found, "Ready").get("status") == "True"


def gpus_of(node: Object) -> int:
    return int(node["status"].get("allocatable", {}).get(GPU_RESOURCE, 0))


def containers(pod: Object) -> list[Object]:
    return [*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", [])]


def last_end(container: Object) -> Object | None:
    ended: Object | None = container["state"].get("terminated") or container.get("lastState", {}).get("terminated")
    return ended


def events(kube: Kube, found: Object) -> dict[str, str]:
    """The latest message under each reason."""
    listed = kube.find("Event", fields=f"involvedObject.uid={found['metadata']['uid']}")
    listed.sort(key=lambda event: event.get("lastTimestamp") or event["metadata"]["creationTimestamp"])
    return {event["reason"]: event.get("message", "") for event in listed}


def of_pod(kube: Kube, pod: Object) -> Trouble | None:
    if is_ready(pod) or pod["status"].get("phase") == "Succeeded":
        return None
    waited_s = age_s(pod["metadata"]["creationTimestamp"])
    for container in containers(pod):
        waiting = container["state"].get("waiting", {})
        ended = last_end(container)
        if ended and (ended["exitCode"] or container["restartCount"]):
            final = waiting.get("reason") in _HOPELESS or pod["status"]["phase"] == "Failed"
            return Trouble(death(kube, pod, container, ended), final)
        if (reason := waiting.get("reason")) not in (None, "ContainerCreating", "PodInitializing"):
            cause = f"{reason} ({container['image']}): {waiting.get('message', '')}"
            return Trouble(cause, reason in _HOPELESS or waited_s > _SETTING_UP_S)
    if pod["status"].get("phase") == "Failed":
        return Trouble(f"{pod['status'].get('reason')}: {pod['status'].get('message')}", final=True)
    said = events(kube, pod)
    if (scheduled := condition(pod, "PodScheduled")).get("status") == "False":
        return _unscheduled(kube, pod, scheduled.get("message", ""), said)
    if "FailedMount" in said and not said.keys() & {"Pulling", "Pulled"}:
        return Trouble(said["FailedMount"], age_s(scheduled["lastTransitionTime"]) > _SETTING_UP_S)
    return Trouble("pulling its image" if "Pulling" in said and "Pulled" not in said else "starting")


def death(kube: Kube, pod: Object, container: Object, ended: Object) -> str:
    log = kube.log(name_of(pod), container["name"], LOG_LINES, previous="running" in container["state"])
    how = "ran out of memory" if ended.get("reason") == "OOMKilled" else f"exited with status {ended['exitCode']}"
    return crash_logs.explained(f"{container['name']} {how}", log or ended.get("message", ""))


def _unscheduled(kube: Kube, pod: Object, message: str, said: dict[str, str]) -> Trouble:
    if "FailedScaleUp" in said:
        return Trouble(f"the cloud gave no node: {said['FailedScaleUp']}", final=True)
    waited_s = age_s(pod["metadata"]["creationTimestamp"])
    if "TriggeredScaleUp" in said or any(map(_is_coming_up, kube.find("Node"))):
        return Trouble("waiting for a new node", waited_s > 2 * _NEW_NODE_S)
    for volume in pod["spec"].get("volumes", []):
        claim = "persistentVolumeClaim" in volume and volume["persistentVolumeClaim"]["claimName"]
        if claim and (found := kube.get("PersistentVolumeClaim", claim)) and found["status"]["phase"] == "Pending":
            about = events(kube, found)
            # A cloud takes many minutes to make a share.
            cause = f"the claim {claim} has no volume: {next(reversed(about.values()), 'none fits it')}"
            return Trouble(cause, waited_s > (_SCHEDULING_S if "ProvisioningFailed" in about else _NEW_NODE_S))
    cause = f"no node can take it: {message.partition(' preemption:')[0]} {said.get('NotTriggerScaleUp', '')}"
    return Trouble(cause.strip(), waited_s > _SCHEDULING_S)


def _is_coming_up(node: Object) -> bool:
    unusable = not is_ready(node) or (GPU_LABEL in labels_of(node) and not gpus_of(node))
    return unusable and age_s(node["metadata"]["creationTimestamp"]) < _NEW_NODE_S


def pods_of(kube: Kube, workload: Object) -> list[Object]:
    selector = ",".join(map("=".join, workload["spec"]["selector"].get("matchLabels", {}).items()))
    return [pod for pod in kube.find("Pod", selector) if not is_leaving(pod)]


def of_workload(kube: Kube, workload: Object) -> Trouble | None:
    status = workload.get("status", {})
    wanted = status.get("desiredNumberScheduled", workload["spec"].get("replicas", 0))
    counts = [
        status.get(names[workload["kind"] == "DaemonSet"], 0)
        for names in (("readyReplicas", "numberReady"), ("updatedReplicas", "updatedNumberScheduled"))
    ]
    if status.get("observedGeneration", 0) < workload["metadata"]["generation"]:
        return Trouble("starting")
    if counts == [wanted, wanted] and status.get("replicas", wanted) == wanted:
        return None
    if refused := condition(workload, "ReplicaFailure"):  # A quota, or Pod Security.
        return Trouble(refused["message"], age_s(refused["lastTransitionTime"]) > 15)
    pods = sorted(pods_of(kube, workload), key=lambda pod: pod["metadata"]["creationTimestamp"])
    if workload["kind"] == "Deployment":  # Those of an older revision are about to go, whatever ails them.
        pods = pods[-wanted:] if counts[1] == wanted else []
    troubles = [trouble for pod in pods if (trouble := of_pod(kube, pod))]
    return max(troubles, key=lambda trouble: trouble.final, default=Trouble("starting"))


def wait(what: str, look: Callable[[], Trouble | None], say: Callable[[str], None], timeout_s: float = 1200) -> None:
    """Until `look` finds no trouble. An API server that drops out for a while is waited for too."""
    deadline_s, last, delay_s = time.monotonic() + timeout_s, "", 0.1
    while True:
        try:
            trouble = look()
        except ApiError as error:
            trouble = Trouble(str(error), not error.passing)
        if not trouble:
            return
        if trouble.final:
            raise LabError(f"{what}: {trouble.cause}")
        if time.monotonic() > deadline_s:
            raise LabError(f"{what} was not done after {timeout_s:.0f} s: {trouble.cause}")
        if (brief := trouble.cause.partition("\n")[0]) != last and not brief.endswith("starting"):
            say(f"{what}: {(last := brief)}")
        processes.pause(delay_s := min(1.0, delay_s * 1.3))


def wait_for_workloads(kube: Kube, labels: str, say: Callable[[str], None], kinds: tuple[str, ...] = WORKLOADS) -> None:
    def look() -> Trouble | None:
        found = [(name_of(each), of_workload(kube, each)) for kind in kinds for each in kube.find(kind, labels)]
        troubles = [Trouble(f"{name}: {trouble.cause}", trouble.final) for name, trouble in found if trouble]
        return max(troubles, key=lambda trouble: trouble.final, default=None)

    wait(f"namespace {kube.namespace}", look, say)


def remove(kube: Kube, kind: str, name: str) -> None:
    """Delete the object, and wait until it is gone."""

    def look() -> Trouble | None:
        found = kube.get(kind, name)
        return Trouble(f"it is held by {found['metadata'].get('finalizers', 'what it holds')}") if found else None

    kube.delete(kind, name)
    wait(f"deleting {kind} {name}", look, lambda _: None, timeout_s=600)
