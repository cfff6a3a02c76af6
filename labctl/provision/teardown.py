"""`labctl down`: free the GPUs, bring the results home, and only then remove the lab."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from labctl.core.errors import LabError
from labctl.kube import health, helm
from labctl.kube.client import Kube, Object, is_leaving, name_of
from labctl.kube.share import OWN
from labctl.lab.cluster import RESULTS_ARE_HOME, Cluster, Say
from labctl.lab.config import ROLE_LABEL, Lab
from labctl.lab.download import copy_home
from labctl.provision import cloud, installation, preexisting
from labctl.system import processes

_NAMESPACED = (
    "WorkflowTemplate", "Deployment", "Job", "Pod", "Service", "PersistentVolumeClaim", "NetworkPolicy",
    "PodMonitor", "ResourceQuota", "RoleBinding", "Role", "ServiceAccount", "Secret", "ConfigMap",
)  # fmt: skip
_CLUSTER_WIDE = ("PersistentVolume", "ClusterRoleBinding", "ClusterRole")
_SIGNS_OF_USE = (*health.WORKLOADS, "CronJob", "Job", "Pod", "Service", "PersistentVolumeClaim", "Secret", "ConfigMap")


def outline(lab: Lab, store: Path | None) -> list[str]:
    lines = [f"Lab {lab.name}: stop its benchmarks"]
    lines += [f"Copy its results to {store}" if store else "ABANDON the results on its share"]
    if lab.in_cloud:
        return [*lines, f"Destroy its cluster and its share at {lab.provider}"]
    return [*lines, f"Remove what `labctl up` made in context {lab.context}"]


def down(lab: Lab, lab_file: Path, store: Path | None, confirm: installation.Confirm, say: Say) -> None:
    """With no `store`, the results are abandoned."""
    with installation.locked(lab_file) as folder:
        cloud.refuse_other_providers(lab, folder)
        if not lab.in_cloud:
            cluster = Cluster.of(lab, lab_file, say)
            cluster.kube.get("Namespace", lab.name)  # Fails before the question, if the cluster is out of reach.
            confirm(outline(lab, store))
            _save(cluster, store)
            _remove(cluster)
        elif cloud.providers_in_use(folder):
            _destroy(lab, lab_file, folder, store, confirm, say)
        else:
            say(f"{folder} holds no state, so there is nothing to destroy from here")
        if lab.in_cloud and (doubt := cloud.doubt(folder / lab.provider)):
            say(doubt)


def _destroy(
    lab: Lab, lab_file: Path, folder: Path, store: Path | None, confirm: installation.Confirm, say: Say
) -> None:
    provider = cloud.Cloud(lab, folder, say)
    provider.renew_login()
    changes = provider.plan_destruction()
    confirm([*outline(lab, store), *(f"  {change.action:<8}{change.address}" for change in changes)])
    if store and (folder / "kubeconfig").exists():  # Without one, `up` never got as far as the cluster.
        marker = folder / RESULTS_ARE_HOME
        try:
            with _stopping_short():
                cluster = installation.with_share_of(provider, Cluster.of(lab, lab_file, say))
                if not cluster.kube.get("PersistentVolumeClaim", "labctl-work"):  # The share outlives its claim.
                    installation.run_stages(cluster, ["base", "storage"])
            _save(cluster, store)
        except LabError:
            if not marker.exists():
                raise
            say("The cluster is partly destroyed; its results were copied before that began")
        marker.touch()
    provider.apply()


@contextlib.contextmanager
def _stopping_short() -> Iterator[None]:
    try:
        yield
    except (LabError, OSError) as error:
        raise LabError(
            f"the results are not home, so the lab still stands: {error}\n"
            "Mend that and run `labctl down` again, or pass --abandon-results."
        ) from error


def _save(cluster: Cluster, store: Path | None) -> None:
    with _stopping_short():
        _stop_writers(cluster)
        claim = cluster.kube.get("PersistentVolumeClaim", "labctl-work")
        usable = claim and claim["status"]["phase"] != "Pending" and not is_leaving(claim)
        if store and usable:
            with cluster.as_installed().share() as share:
                cluster.say(f"Copied {copy_home(share, store)} files to {store}")
                if not cluster.lab.in_cloud:  # The user's export outlives the lab; its weights and libraries need not.
                    share.shell("tidy the share", 'rm -rf "$1"', OWN)


def _stop_writers(cluster: Cluster) -> None:
    kube = cluster.kube
    for kind, labels in (("Benchmark", ""), ("Workflow", "workflows.argoproj.io/controller-instanceid=labctl")):
        for found in kube.find(kind, labels):
            kube.delete(kind, name_of(found))
    for found in kube.find("Deployment", cluster.ours):
        kube.delete("Deployment", name_of(found))

    def look() -> health.Trouble | None:
        pods = kube.find("Pod", ROLE_LABEL)
        for pod in pods:
            kube.delete("Pod", name_of(pod))
        return health.Trouble("waiting for pods to end") if pods else None

    health.wait("stopping the lab's work", look, cluster.say, timeout_s=300)


def _remove(cluster: Cluster) -> None:
    kube = cluster.kube
    with ThreadPoolExecutor() as pool:
        try:
            list(pool.map(lambda namespace: _clear(cluster, namespace), cluster.namespaces))
        except KeyboardInterrupt:
            processes.interrupt()
            raise
    for kind in _CLUSTER_WIDE:
        for found in kube.find(kind, cluster.ours):
            health.remove(kube, kind, name_of(found))
    another_lab = kube.within("").find("ConfigMap", fields="metadata.name=labctl-lab")
    for crd in kube.find("CustomResourceDefinition", cluster.ours):
        if another_lab or _has_objects(kube, crd):
            cluster.say(f"Kept the CRD {name_of(crd)}: others use it")
        else:
            health.remove(kube, crd["kind"], name_of(crd))


def _clear(cluster: Cluster, kube: Kube) -> None:
    if not (namespace := kube.get("Namespace", kube.namespace)):
        return
    for release in helm.releases(kube, cluster.ours):
        cluster.helm.uninstall(kube, release)
        cluster.say(f"Removed {release}")
    if kube.namespace == cluster.gpu_operator.namespace:
        preexisting.restore_runtime_class(cluster)
    for kind in _NAMESPACED:
        for found in kube.find(kind, cluster.ours):
            health.remove(kube, kind, name_of(found))
    if not cluster.made(namespace):
        return
    if left := [found for kind in _SIGNS_OF_USE for found in kube.find(kind) if _is_the_users(found)]:
        cluster.say(f"Kept the namespace {kube.namespace}: it holds {left[0]['kind']} {name_of(left[0])}")
    else:
        health.remove(kube, "Namespace", kube.namespace)


def _is_the_users(found: Object) -> bool:
    passing = found["metadata"].get("ownerReferences") or is_leaving(found)
    # Kubernetes and service meshes put their certificates in every namespace.
    return not passing and not name_of(found).endswith(("root-ca.crt", "ca-root-cert", "service-ca.crt"))


def _has_objects(kube: Kube, crd: Object) -> bool:
    spec = crd["spec"]
    version = next(version["name"] for version in spec["versions"] if version["served"])
    listing = kube.read(f"/apis/{spec['group']}/{version}/{spec['names']['plural']}", limit=1)
    return bool(listing and listing["items"])
