"""`labctl status`: what runs, what it costs, and why anything is unhealthy."""

from collections.abc import Iterator

from msgspec import Struct

from labctl.kube import health, helm
from labctl.kube.client import Kube, Object, labels_of, name_of
from labctl.kube.labels import BENCHMARK_LABEL, GPU_LABEL, GPU_RESOURCE, ROLE_LABEL
from labctl.lab.cluster import Cluster
from labctl.lab.config import Lab
from labctl.provision.stages import STAGES


class ComponentStatus(Struct):
    name: str
    healthy: bool
    state: str


class NodeStatus(Struct):
    name: str
    gpu: str
    count: int
    cost_per_hour: float | None
    healthy: bool
    state: str


class EngineStatus(Struct):
    name: str
    gpu: str | None
    count: int
    benchmark: str | None
    age_s: float
    state: str


class LabStatus(Struct):
    components: list[ComponentStatus]
    gpu_nodes: list[NodeStatus]
    engines: list[EngineStatus]
    # The total of the running GPU nodes. None if one has no price.
    cost_per_hour: float | None
    healthy: bool


def read_status(cluster: Cluster) -> LabStatus:
    components = list(_components(cluster))
    nodes = [node for each in cluster.kube.find("Node") if (node := _node(cluster.lab, each))]
    engines = [_engine(cluster.kube, pod) for pod in cluster.kube.find("Pod", f"{ROLE_LABEL}=engine")]
    costs = [node.cost_per_hour for node in nodes]
    healthy = all(each.healthy for each in components) and all(node.healthy for node in nodes)
    return LabStatus(components, nodes, engines, None if None in costs else sum(filter(None, costs)), healthy)


def _components(cluster: Cluster) -> Iterator[ComponentStatus]:
    kube = cluster.kube
    claim = kube.get("PersistentVolumeClaim", "labctl-work")
    if not claim or claim["status"]["phase"] == "Bound":
        yield ComponentStatus("storage", bool(claim), "ready" if claim else "not installed")
    else:
        yield ComponentStatus(
            "storage", False, ": ".join([claim["status"]["phase"], *health.events(kube, claim).values()])
        )
    for name, namespace, labels in (
        ("monitoring", cluster.monitoring, ""),
        ("gpu-operator", cluster.gpu_operator, ""),
        ("argo", kube, f"app.kubernetes.io/instance={cluster.lab.name}-argo"),
        ("jupyter", kube, f"{cluster.selector},{ROLE_LABEL}=jupyter"),
        ("operator", kube, f"{cluster.selector},{ROLE_LABEL}=operator"),
    ):
        workloads = [each for kind in health.WORKLOADS for each in namespace.find(kind, labels)]
        if not workloads:
            reason = None if helm.releases(namespace, cluster.selector) else STAGES[name].skip_reason(cluster)
            yield ComponentStatus(name, bool(reason), f"left out: {reason}" if reason else "not installed")
            continue
        problems = [f"{name_of(each)}: {cause}" for each in workloads if (cause := _cause(namespace, each))]
        yield ComponentStatus(name, not problems, "\n".join(problems) or "ready")


def _cause(kube: Kube, workload: Object) -> str | None:
    if workload["spec"].get("replicas") == 0:
        return "scaled to zero"
    return problem.cause if (problem := health.of_workload(kube, workload)) else None


def _node(lab: Lab, node: Object) -> NodeStatus | None:
    name = next((name for name in lab.gpus if lab.placement(name).selects(node)), None)
    if not name:
        return None
    gpu, offered = lab.gpus[name], health.gpus_of(node)
    state = "ready" if offered else f"offers no {GPU_RESOURCE}: its driver or device plugin is not running"
    if not health.is_ready(node):
        state = health.condition(node, "Ready").get("message", "not ready")
    count, healthy = offered or gpu.per_node, bool(offered) and health.is_ready(node)
    return NodeStatus(name_of(node), name, count, gpu.price and gpu.price * count, healthy, state)


def _engine(kube: Kube, pod: Object) -> EngineStatus:
    labels, problem = labels_of(pod), health.of_pod(kube, pod)
    limits = pod["spec"]["containers"][0]["resources"].get("limits", {})
    return EngineStatus(
        name=labels.get("helm-release-name", name_of(pod)),
        gpu=labels.get(GPU_LABEL),
        count=int(limits.get(GPU_RESOURCE, 0)),
        benchmark=labels.get(BENCHMARK_LABEL),
        age_s=round(health.age_s(pod["metadata"]["creationTimestamp"])),
        state=problem.cause if problem else "ready",
    )
