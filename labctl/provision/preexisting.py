"""Finds components that a cluster had before the lab. `up` does not install them again, and `down` keeps them."""

import json

from labctl.kube import health, helm
from labctl.kube.client import Object
from labctl.lab.cluster import Cluster

_BACKUP = "labctl-runtime-class"


def prometheus(cluster: Cluster) -> Object | None:
    """A Prometheus that someone else installed. None if the lab has its own."""
    instances = cluster.kube.within("").find("Prometheus")
    is_ours = any(each["metadata"]["namespace"] == cluster.monitoring.namespace for each in instances)
    return None if is_ours else next(iter(instances), None)


def monitor_labels(cluster: Cluster, kind: str) -> Object:
    """The labels by which the existing Prometheus selects monitors. `kind` is "pod" or "service"."""
    selector = (prometheus(cluster) or {}).get("spec", {}).get(f"{kind}MonitorSelector") or {}
    return dict(selector.get("matchLabels", {}))


def daemon_sets(cluster: Cluster, image: str) -> list[Object]:
    return [
        each
        for each in cluster.kube.within("").find("DaemonSet")
        if each["metadata"]["namespace"] != cluster.gpu_operator.namespace
        and any(image in container["image"] for container in each["spec"]["template"]["spec"]["containers"])
    ]


def why_no_monitoring(cluster: Cluster) -> str | None:
    if not cluster.lab.monitoring or cluster.lab.prometheus_url:
        return "disabled in lab.yaml"
    return (
        f"namespace {existing['metadata']['namespace']} has a Prometheus" if (existing := prometheus(cluster)) else None
    )


def why_no_gpu_operator(cluster: Cluster) -> str | None:
    if cluster.lab.gpu_operator == "none":
        return "disabled in lab.yaml"
    if helm.releases(cluster.gpu_operator, cluster.selector):
        return None
    if cluster.kube.find("ClusterPolicy"):
        return "the cluster has a GPU operator"
    # In mode `full` the operator is still needed for the driver.
    has_exporter = cluster.lab.gpu_operator == "metrics" and daemon_sets(cluster, "dcgm-exporter")
    return "the cluster has a DCGM exporter" if has_exporter else None


def back_up_runtime_class(cluster: Cluster) -> None:
    """The GPU operator takes over the class `nvidia`, which is then deleted with the operator."""
    kube = cluster.gpu_operator
    if not helm.releases(kube, cluster.selector) and (existing := kube.get("RuntimeClass", "nvidia")):
        existing["metadata"] = {k: v for k, v in existing["metadata"].items() if k in ("name", "labels", "annotations")}
        configmap = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": _BACKUP}}
        cluster.apply(configmap | {"data": {"nvidia.json": json.dumps(existing)}}, kube=kube)


def restore_runtime_class(cluster: Cluster) -> None:
    """Call this after the GPU operator has been removed."""
    kube = cluster.gpu_operator
    if backup := kube.get("ConfigMap", _BACKUP):
        health.remove(kube, "RuntimeClass", "nvidia")
        kube.create(json.loads(backup["data"]["nvidia.json"]))
