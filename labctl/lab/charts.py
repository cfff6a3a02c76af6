"""Installs one of the pinned charts with the lab's values."""

from typing import Any

from labctl.kube import health
from labctl.kube.client import Kube, Object, name_of
from labctl.lab.cluster import Cluster, render
from labctl.lab.config import LAB_LABEL, Lab
from labctl.system import templates

_FOLDERS = {"monitoring": "3-monitoring", "gpu-operator": "4-gpu-operator", "argo": "5-argo", "vllm": "6-vllm"}


def values(lab: Lab, component: str, **known: Any) -> Object:
    (own,) = render(lab, f"kubernetes/{_FOLDERS[component]}/values", **known)
    overrides: dict[Any, Any] = lab.values
    return dict(templates.merged(own, overrides.get(component, {})))


def install(cluster: Cluster, component: str, kube: Kube, **known: Any) -> None:
    """CRDs are the whole cluster's, so they are applied here, where those of others can be left alone."""
    lab, helm, release = cluster.lab, cluster.helm, f"{cluster.lab.name}-{component}"
    chart = helm.fetch(component, lab.mirrors.charts)
    version = (kube.read("/version") or {})["gitVersion"]
    rendered = helm.render(chart, release, kube.namespace, values(lab, component, with_crds=True, **known), version)
    install_crds(cluster, [each for each in rendered if each["kind"] == "CustomResourceDefinition"])
    helm.install(kube, release, chart, values(lab, component, with_crds=False, **known), {LAB_LABEL: lab.name})
    # A GPU operator's DaemonSets come and go with the nodes.
    kinds = ("Deployment", "StatefulSet")
    health.wait_for_workloads(kube, f"app.kubernetes.io/instance={release}", cluster.say, kinds)


def install_crds(cluster: Cluster, crds: list[Object]) -> None:
    kube = cluster.kube
    for crd in crds:
        if not (found := kube.get(crd["kind"], name_of(crd))) or cluster.made(found):
            kube.apply(cluster.labelled(crd))

    def look() -> health.Trouble | None:
        found = (kube.get(crd["kind"], name_of(crd)) or {} for crd in crds)
        served = all(health.condition(crd, "Established").get("status") == "True" for crd in found)
        return None if served else health.Trouble("starting")

    health.wait("the CRDs", look, cluster.say)
