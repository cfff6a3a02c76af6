"""Engines, as releases of the vLLM stack: what marks their owner, and their removal."""

from labctl.kube import helm
from labctl.kube.client import Kube, Object, labels_of, name_of
from labctl.lab.cluster import Cluster

# The uid of the pod that measures the engine, and the second of Unix time by which it must be gone.
OWNER_LABEL = "labctl.dev/owner"
DEADLINE_LABEL = "labctl.dev/deadline"
BRANCH_LABEL = "labctl.dev/branch"
_INSTANCE = "app.kubernetes.io/instance"


def find(kube: Kube, labels: str = "") -> dict[str, dict[str, str]]:
    """Each engine's labels, by its release. Helm's record comes before the Deployment and may be lost before it."""
    selector = ",".join(filter(None, (OWNER_LABEL, labels)))
    deployed = {labels_of(each)[_INSTANCE]: labels_of(each) for each in kube.find("Deployment", selector)}
    return deployed | helm.releases(kube, selector)


def release_of(part: Object) -> str:
    return labels_of(part)[_INSTANCE]


def parts(kube: Kube, kind: str, release: str) -> list[Object]:
    return kube.find(kind, f"{_INSTANCE}={release}")


def free_gpus(kube: Kube, release: str) -> None:
    """It needs only the API, and leaves an engine no time to drain: nobody waits for its answers."""
    deployments = parts(kube, "Deployment", release)
    # The pods go first. With their Deployment they would get 30 s, which a kubelet does not shorten afterwards.
    for pod in parts(kube, "Pod", release):
        kube.delete("Pod", name_of(pod), grace_s=1)
    for deployment in deployments:
        kube.delete("Deployment", name_of(deployment))


def remove(cluster: Cluster, release: str) -> None:
    free_gpus(cluster.kube, release)
    cluster.helm.uninstall(cluster.kube, release)
