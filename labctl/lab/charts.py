"""Installs one of the pinned charts with the lab's values."""

from typing import Any

from labctl.kube import health
from labctl.kube.client import Kube, Object, name_of
from labctl.kube.labels import LAB_LABEL
from labctl.kube.share import INTERNAL_FOLDER
from labctl.lab.cluster import Cluster, render
from labctl.lab.config import Lab
from labctl.system import templates

# Where `up` puts the charts that pods install.
SHARE_FOLDER = INTERNAL_FOLDER / "charts"
_FOLDERS = {"monitoring": "3-monitoring", "gpu-operator": "4-gpu-operator", "argo": "5-argo", "vllm": "6-vllm"}


def values(lab: Lab, component: str, **variables: Any) -> Object:
    (defaults,) = render(lab, f"kubernetes/{_FOLDERS[component]}/values", **variables)
    overrides: dict[Any, Any] = lab.values
    return dict(templates.merged(defaults, overrides.get(component, {})))


def install(cluster: Cluster, component: str, kube: Kube, **variables: Any) -> None:
    """labctl applies the chart's CRDs itself, so that it can leave alone any that someone else installed."""
    lab, helm, release = cluster.lab, cluster.helm, f"{cluster.lab.name}-{component}"
    chart = helm.fetch(component, lab.mirrors.charts)
    version = (kube.read("/version") or {})["gitVersion"]
    rendered = helm.render(chart, release, kube.namespace, values(lab, component, with_crds=True, **variables), version)
    install_crds(cluster, [each for each in rendered if each["kind"] == "CustomResourceDefinition"])
    helm.install(kube, release, chart, values(lab, component, with_crds=False, **variables), {LAB_LABEL: lab.name})
    # DaemonSets are not waited for: the GPU operator's have pods only while there are GPU nodes.
    kinds = ("Deployment", "StatefulSet")
    health.wait_for_workloads(kube, f"app.kubernetes.io/instance={release}", cluster.say, kinds)


def install_crds(cluster: Cluster, crds: list[Object]) -> None:
    kube = cluster.kube
    for crd in crds:
        if not (existing := kube.get(crd["kind"], name_of(crd))) or cluster.owns(existing):
            kube.apply(cluster.labelled(crd))

    health.wait(
        "the CRDs", lambda: None if all(_is_served(kube, crd) for crd in crds) else health.STARTING, cluster.say
    )


def api_version_of(crd: Object) -> str:
    version = next(version["name"] for version in crd["spec"]["versions"] if version["served"])
    return f"{crd['spec']['group']}/{version}"


def _is_served(kube: Kube, crd: Object) -> bool:
    """Discovery lists a kind shortly after its CRD is established."""
    installed = kube.get(crd["kind"], name_of(crd))
    if not installed or health.condition(installed, "Established").get("status") != "True":
        return False
    return bool(kube.discover(api_version_of(installed), installed["spec"]["names"]["kind"]))
