"""What a cluster had before the lab came: what makes a stage needless, and what `down` must leave as it was."""

import json

from labctl.kube import health, helm
from labctl.kube.client import Object
from labctl.lab.cluster import Cluster

_KEPT = "labctl-runtime-class"


def prometheus(cluster: Cluster) -> Object | None:
    """Another's, unless the lab has its own."""
    found = cluster.kube.within("").find("Prometheus")
    is_ours = any(each["metadata"]["namespace"] == cluster.monitoring.namespace for each in found)
    return None if is_ours else next(iter(found), None)


def monitor_labels(cluster: Cluster, kind: str) -> Object:
    """Those without which their Prometheus would pass over a `kind` of monitor: pod or service."""
    selector = (prometheus(cluster) or {}).get("spec", {}).get(f"{kind}MonitorSelector") or {}
    return dict(selector.get("matchLabels", {}))


def daemons(cluster: Cluster, image: str) -> list[Object]:
    return [
        each
        for each in cluster.kube.within("").find("DaemonSet")
        if each["metadata"]["namespace"] != cluster.gpu_operator.namespace
        and any(image in container["image"] for container in each["spec"]["template"]["spec"]["containers"])
    ]


def why_no_monitoring(cluster: Cluster) -> str | None:
    if not cluster.lab.monitoring or cluster.lab.prometheus_url:
        return "lab.yaml asks for none"
    return f"namespace {theirs['metadata']['namespace']} has a Prometheus" if (theirs := prometheus(cluster)) else None


def why_no_gpu_operator(cluster: Cluster) -> str | None:
    if cluster.lab.operator_mode == "none":
        return "lab.yaml asks for none"
    if helm.releases(cluster.gpu_operator, cluster.ours):
        return None
    if cluster.kube.find("ClusterPolicy"):
        return "the cluster has a GPU operator"
    # GKE may run an exporter, and yet its nodes have no driver.
    needless = cluster.lab.operator_mode == "metrics" and daemons(cluster, "dcgm-exporter")
    return "the cluster has a DCGM exporter" if needless else None


def keep_runtime_class(cluster: Cluster) -> None:
    """The GPU operator takes over the class `nvidia`, which then goes when the operator does."""
    kube = cluster.gpu_operator
    if not helm.releases(kube, cluster.ours) and (theirs := kube.get("RuntimeClass", "nvidia")):
        theirs["metadata"] = {k: v for k, v in theirs["metadata"].items() if k in ("name", "labels", "annotations")}
        holder = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": _KEPT}}
        cluster.apply(holder | {"data": {"nvidia.json": json.dumps(theirs)}}, kube=kube)


def restore_runtime_class(cluster: Cluster) -> None:
    """Once the GPU operator has been removed."""
    kube = cluster.gpu_operator
    if kept := kube.get("ConfigMap", _KEPT):
        health.remove(kube, "RuntimeClass", "nvidia")
        kube.create(json.loads(kept["data"]["nvidia.json"]))
