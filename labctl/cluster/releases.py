"""Finds and removes engines on the cluster. A release is one start of an engine, with or without Helm."""

from labctl.kube import helm
from labctl.kube.client import Kube, Object, labels_of, name_of

# The uid of the pod that measures the engine, and the Unix time by which the engine must be removed.
OWNER_LABEL = "labctl.dev/owner"
DEADLINE_LABEL = "labctl.dev/deadline"
BRANCH_LABEL = "labctl.dev/branch"
_INSTANCE = "app.kubernetes.io/instance"


def find(kube: Kube, labels: str = "") -> dict[str, dict[str, str]]:
    """Each engine's labels, by its release. Either Helm's record or the Deployment may exist without the other."""
    selector = ",".join(filter(None, (OWNER_LABEL, labels)))
    deployed = {labels_of(each)[_INSTANCE]: labels_of(each) for each in kube.find("Deployment", selector)}
    return deployed | helm.releases(kube, selector)


def parts(kube: Kube, kind: str, release: str) -> list[Object]:
    return kube.find(kind, f"{_INSTANCE}={release}")


def free_gpus(kube: Kube, release: str) -> None:
    """It needs only the API, not Helm. The engine gets no time to drain, because nobody waits for its answers."""
    deployments = parts(kube, "Deployment", release)
    # The pods are deleted first. Deleting the Deployment would give them 30 s, which cannot be shortened later.
    for pod in parts(kube, "Pod", release):
        kube.delete("Pod", name_of(pod), grace_s=1)
    for deployment in deployments:
        kube.delete("Deployment", name_of(deployment))
