"""`labctl down`: frees the GPUs, downloads the results, and only then removes the lab."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from labctl.core.errors import LabError
from labctl.kube import health, helm
from labctl.kube.client import Kube, Object, is_terminating, name_of
from labctl.kube.labels import ROLE_LABEL
from labctl.kube.share import INTERNAL_FOLDER
from labctl.lab.charts import api_version_of
from labctl.lab.cluster import RESULTS_DOWNLOADED, Cluster, Say
from labctl.lab.download import download_files
from labctl.lab.providers.interface import CloudLab, ProviderLab
from labctl.provision import cloud, installation, preexisting
from labctl.system import processes

_NAMESPACED = (
    "WorkflowTemplate", "Deployment", "Job", "Pod", "Service", "PersistentVolumeClaim", "NetworkPolicy",
    "PodMonitor", "ResourceQuota", "RoleBinding", "Role", "ServiceAccount", "Secret", "ConfigMap",
)  # fmt: skip
_CLUSTER_WIDE = ("PersistentVolume", "ClusterRoleBinding", "ClusterRole")
_SIGNS_OF_USE = (*health.WORKLOADS, "CronJob", "Job", "Pod", "Service", "PersistentVolumeClaim", "Secret", "ConfigMap")


def outline(lab: ProviderLab, store: Path | None) -> list[str]:
    lines = [f"Lab {lab.name}: stop its benchmarks"]
    lines += [f"Download its results to {store}" if store else "ABANDON the results on its share"]
    if isinstance(lab, CloudLab):
        return [*lines, f"Destroy its cluster and its share at {lab.provider}"]
    return [*lines, f"Remove what `labctl up` created {lab.location}"]


def down(lab: ProviderLab, lab_file: Path, store: Path | None, confirm: installation.Confirm, say: Say) -> None:
    """Without a `store`, the results are abandoned."""
    with installation.locked(lab_file) as folder:
        cloud.refuse_other_providers(lab, folder)
        if not isinstance(lab, CloudLab):
            cluster = Cluster.of(lab, lab_file, say)
            cluster.kube.get("Namespace", lab.name)  # If the cluster is unreachable, fail before asking.
            confirm(outline(lab, store))
            _stop_and_download(cluster, store)
            _remove(cluster)
            return
        if cloud.providers_in_use(folder):
            _destroy(lab, lab_file, folder, store, confirm, say)
        else:
            say(f"{folder} has no Terraform state, so there is nothing to destroy from this machine")
        cloud.warn_of_untracked_resources(lab, folder, say)


def _destroy(
    lab: CloudLab, lab_file: Path, folder: Path, store: Path | None, confirm: installation.Confirm, say: Say
) -> None:
    resources = cloud.CloudResources(lab, folder, say)
    resources.renew_kubeconfig()
    changes = resources.plan_destruction()
    confirm([*outline(lab, store), *map(str, changes)])
    if store and (folder / "kubeconfig").exists():  # Without one, `up` never created the cluster.
        marker = folder / RESULTS_DOWNLOADED
        try:
            with _explaining_download_failure():
                cluster = Cluster.of(resources.lab_with_share(), lab_file, say)
                if not cluster.kube.get("PersistentVolumeClaim", "labctl-work"):  # The share outlives its claim.
                    installation.run_stages(cluster, ["base", "storage"])
            _stop_and_download(cluster, store)
        except LabError:
            if not marker.exists():
                raise
            say("The cluster is partly destroyed; its results were downloaded earlier")
        marker.touch()
    resources.apply()


@contextlib.contextmanager
def _explaining_download_failure() -> Iterator[None]:
    try:
        yield
    except (LabError, OSError) as error:
        raise LabError(
            f"could not download the results, so nothing was destroyed: {error}\n"
            "Fix the problem and run `labctl down` again, or pass --abandon-results."
        ) from error


def _stop_and_download(cluster: Cluster, store: Path | None) -> None:
    with _explaining_download_failure():
        _stop_writers(cluster)
        claim = cluster.kube.get("PersistentVolumeClaim", "labctl-work")
        usable = claim and claim["status"]["phase"] != "Pending" and not is_terminating(claim)
        if store and usable:
            with cluster.as_installed().share() as share:
                cluster.say(f"Downloaded {download_files(share, store)} files to {store}")
                # The user's own share remains after the lab, so remove the cached weights and libraries from it.
                if not isinstance(cluster.lab, CloudLab):
                    share.shell("clean up the share", 'rm -rf "$1"', INTERNAL_FOLDER)


def _stop_writers(cluster: Cluster) -> None:
    kube = cluster.kube
    for kind, labels in (("Benchmark", ""), ("Workflow", "workflows.argoproj.io/controller-instanceid=labctl")):
        for obj in kube.find(kind, labels):
            kube.delete(kind, name_of(obj))
    for obj in kube.find("Deployment", cluster.selector):
        kube.delete("Deployment", name_of(obj))

    def check() -> health.NotReady | None:
        pods = kube.find("Pod", ROLE_LABEL)
        for pod in pods:
            kube.delete("Pod", name_of(pod))
        return health.NotReady("waiting for pods to end") if pods else None

    health.wait("stopping the lab's work", check, cluster.say, timeout_s=300)


def _remove(cluster: Cluster) -> None:
    kube = cluster.kube
    with ThreadPoolExecutor() as pool:
        try:
            list(pool.map(lambda namespace: _clear_namespace(cluster, namespace), cluster.namespaces))
        except KeyboardInterrupt:
            processes.interrupt()
            raise
    for kind in _CLUSTER_WIDE:
        for obj in kube.find(kind, cluster.selector):
            health.remove(kube, kind, name_of(obj))
    another_lab = kube.within("").find("ConfigMap", fields="metadata.name=labctl-lab")
    for crd in kube.find("CustomResourceDefinition", cluster.selector):
        if another_lab or _has_objects(kube, crd):
            cluster.say(f"Kept the CRD {name_of(crd)}: something else uses it")
        else:
            health.remove(kube, crd["kind"], name_of(crd))


def _clear_namespace(cluster: Cluster, kube: Kube) -> None:
    if not (namespace := kube.get("Namespace", kube.namespace)):
        return
    for release in helm.releases(kube, cluster.selector):
        cluster.helm.uninstall(kube, release)
        cluster.say(f"Removed {release}")
    if kube.namespace == cluster.gpu_operator.namespace:
        preexisting.restore_runtime_class(cluster)
    for kind in _NAMESPACED:
        for obj in kube.find(kind, cluster.selector):
            health.remove(kube, kind, name_of(obj))
    if not cluster.owns(namespace):
        return
    if left := [obj for kind in _SIGNS_OF_USE for obj in kube.find(kind) if _belongs_to_user(obj)]:
        cluster.say(f"Kept the namespace {kube.namespace}: it still contains {left[0]['kind']} {name_of(left[0])}")
    else:
        health.remove(kube, "Namespace", kube.namespace)


def _belongs_to_user(obj: Object) -> bool:
    temporary = obj["metadata"].get("ownerReferences") or is_terminating(obj)
    # Kubernetes and service meshes put their certificates in every namespace.
    return not temporary and not name_of(obj).endswith(("root-ca.crt", "ca-root-cert", "service-ca.crt"))


def _has_objects(kube: Kube, crd: Object) -> bool:
    listing = kube.read(f"/apis/{api_version_of(crd)}/{crd['spec']['names']['plural']}", limit=1)
    return bool(listing and listing["items"])
