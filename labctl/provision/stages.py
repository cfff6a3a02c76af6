"""The stages that `up` installs into a cluster. Each can run again at any time, and restores what is missing."""

import json
import os
from collections.abc import Callable
from typing import NamedTuple

from labctl.core.errors import LabError
from labctl.files.atomic import checksum
from labctl.kube import health, helm
from labctl.kube.client import Kube, is_terminating, name_of
from labctl.kube.labels import GPU_RESOURCE, ROLE_LABEL
from labctl.lab import charts, runtime
from labctl.lab.cluster import Cluster, render
from labctl.lab.config import GPU_TOLERATION
from labctl.provision import preexisting
from labctl.studies.study_table import resource_schema

_DEFAULT_DCGM_INTERVAL_S = 30


def base(cluster: Cluster) -> None:
    _namespace(cluster, cluster.kube, "baseline")
    cluster.apply_template("kubernetes/1-base/rbac")
    lab = cluster.lab
    # Pods cannot list other namespaces, so Prometheus's address is stored for them.
    if lab.monitoring and not lab.prometheus_url:
        existing = preexisting.prometheus(cluster)
        namespace = existing["metadata"]["namespace"] if existing else cluster.monitoring.namespace
        lab = lab.model_copy(update={"prometheus_url": f"http://prometheus-operated.{namespace}.svc:9090"})
    if lab.dcgm_interval is None and preexisting.why_no_gpu_operator(cluster):
        lab = lab.model_copy(update={"dcgm_interval": _DEFAULT_DCGM_INTERVAL_S})
    cluster.apply(*render(lab, "kubernetes/1-base/lab"))


def storage(cluster: Cluster) -> None:
    kube = cluster.kube
    _free_volume(cluster)
    cluster.apply_template("kubernetes/2-storage/volume", nfs=cluster.lab.storage.nfs)
    health.remove(kube, "Job", "labctl-handover")
    cluster.apply_template("kubernetes/2-storage/handover")

    def check_job() -> health.NotReady | None:
        job = kube.get("Job", "labctl-handover") or {}
        if job["status"].get("succeeded"):
            return None
        if refusal := health.events(kube, job).get("FailedCreate"):
            return health.NotReady(refusal, final=True)
        problems = (health.of_pod(kube, pod) for pod in health.pods_of(kube, job))
        return next(filter(None, problems), health.STARTING)

    health.wait("setting the share's owner", check_job, cluster.say)
    kube.delete("Job", "labctl-handover")


def _free_volume(cluster: Cluster) -> None:
    """A volume whose claim was deleted binds to a new claim only after the old claim's uid is removed."""
    for volume in cluster.kube.find("PersistentVolume", cluster.selector):
        if volume["status"]["phase"] == "Released":
            cluster.kube.patch("PersistentVolume", name_of(volume), {"spec": {"claimRef": {"uid": None}}})


def labctl(cluster: Cluster) -> None:
    with cluster.share() as share:
        runtime.install(cluster, share)


def monitoring(cluster: Cluster) -> None:
    lab, kube = cluster.lab, cluster.monitoring
    (dashboard,) = render(lab, "kubernetes/3-monitoring/dashboard")
    metadata = {"name": "labctl-dashboard", "labels": {"grafana_dashboard": "1"}}
    data = {"labctl.json": json.dumps(dashboard)}
    configmap = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}
    if preexisting.why_no_monitoring(cluster):
        cluster.apply(configmap)  # For a Grafana that watches every namespace, as the stack's does by default.
        if lab.monitoring and preexisting.prometheus(cluster):
            labels = preexisting.monitor_labels(cluster, "pod")
            cluster.apply_template("kubernetes/3-monitoring/monitors", labels=labels, exporters=[])
        return
    _namespace(cluster, kube, "baseline")
    cluster.apply(configmap, kube=kube)
    cluster.apply_template("kubernetes/3-monitoring/policy", kube)
    cluster.make_login("labctl-grafana-login", "admin-password", kube, {"admin-user": "admin"})
    charts.install(cluster, "monitoring", kube)
    exporters = preexisting.daemon_sets(cluster, "dcgm-exporter") if preexisting.why_no_gpu_operator(cluster) else []
    cluster.apply_template("kubernetes/3-monitoring/monitors", labels={}, exporters=exporters)


def gpu_operator(cluster: Cluster) -> None:
    if preexisting.why_no_gpu_operator(cluster):
        return
    lab, kube = cluster.lab, cluster.gpu_operator
    _namespace(cluster, kube, "privileged")
    cluster.apply_template("kubernetes/4-gpu-operator/quota", kube)
    of_pools = [each for gpu in lab.gpus for each in lab.placement(gpu).tolerations]
    tolerations = [GPU_TOLERATION, *(each for each in of_pools if each.get("key") != GPU_RESOURCE)]
    has_nfd = bool(preexisting.daemon_sets(cluster, "node-feature-discovery"))
    labels = preexisting.monitor_labels(cluster, "service")
    preexisting.back_up_runtime_class(cluster)
    charts.install(cluster, "gpu-operator", kube, tolerations=tolerations, has_nfd=has_nfd, monitor_labels=labels)


def argo(cluster: Cluster) -> None:
    cluster.apply_template("kubernetes/5-argo/login")
    charts.install(cluster, "argo", cluster.kube)


def vllm(cluster: Cluster) -> None:
    """This starts no engine. Each benchmark installs the chart from the share."""
    if token := os.environ.get("HF_TOKEN", "").strip():
        cluster.store_secret("labctl-hf-token", {"token": token})
    chart = cluster.helm.fetch("vllm", cluster.lab.mirrors.charts)
    folder = charts.SHARE_FOLDER / str(checksum(chart))[:12]
    with cluster.share() as share:
        share.put(folder, {"chart.tgz": chart})
        script = 'mkdir -p "$HF_HUB_CACHE" && ln -sf "$1/chart.tgz" "$2"'
        share.shell("prepare the weights cache", script, folder, charts.SHARE_FOLDER / helm.archive_name("vllm"))


def jupyter(cluster: Cluster) -> None:
    cluster.make_login("labctl-jupyter", "token")
    cluster.apply_template("kubernetes/7-jupyter/jupyter")
    health.wait_for_workloads(cluster.kube, f"{cluster.selector},{ROLE_LABEL}=jupyter", cluster.say)


def operator(cluster: Cluster) -> None:
    crd = render(cluster.lab, "kubernetes/8-operator/crd", fields=resource_schema())
    charts.install_crds(cluster, crd)
    cluster.apply_template("kubernetes/8-operator/operator")
    cluster.apply_template("workflows/templates")
    health.wait_for_workloads(cluster.kube, f"{cluster.selector},{ROLE_LABEL}=operator", cluster.say)


def check(cluster: Cluster) -> None:
    script = 'f=$(mktemp -p /work .check.XXXXXX) && echo ok > "$f" && sync "$f" && rm "$f"'
    with cluster.share() as share:
        share.shell("write to the share as user 1000", script)
        if not share.exists(runtime.ready_marker(cluster)):
            raise LabError("this version of labctl is not on the share; run `labctl up --stage labctl`")


def _namespace(cluster: Cluster, kube: Kube, security: str) -> None:
    existing = kube.get("Namespace", kube.namespace)
    if existing and is_terminating(existing):
        health.remove(kube, "Namespace", kube.namespace)
    elif existing and not cluster.owns(existing):
        return
    labels = {"pod-security.kubernetes.io/enforce": security}
    cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": kube.namespace, "labels": labels}})
    # No pod can be created until the namespace has its default service account.
    health.wait(
        f"namespace {kube.namespace}",
        lambda: None if kube.get("ServiceAccount", "default") else health.STARTING,
        cluster.say,
    )


class Stage(NamedTuple):
    run: Callable[[Cluster], None]
    after: tuple[str, ...]
    summary: str
    # Why the stage would install nothing in this cluster, or None.
    skip_reason: Callable[[Cluster], str | None] = lambda cluster: None


STAGES = {
    "base": Stage(base, (), "the namespace, accounts and roles"),
    "storage": Stage(storage, ("base",), "the share's volume and claim"),
    "labctl": Stage(labctl, ("storage",), "labctl and its libraries, on the share"),
    "monitoring": Stage(monitoring, ("base",), "Prometheus and Grafana", preexisting.why_no_monitoring),
    "gpu-operator": Stage(gpu_operator, ("monitoring",), "NVIDIA's GPU operator", preexisting.why_no_gpu_operator),
    "argo": Stage(argo, ("base",), "Argo Workflows"),
    "vllm": Stage(vllm, ("storage",), "the vLLM stack's chart, the hub token and the weights cache"),
    "jupyter": Stage(jupyter, ("labctl",), "JupyterLab"),
    "operator": Stage(operator, ("labctl", "argo"), "the operator, the Benchmark CRD and the UI's templates"),
    "check": Stage(check, ("gpu-operator", "operator", "vllm", "jupyter"), "a check that a pod can write to the share"),
}
