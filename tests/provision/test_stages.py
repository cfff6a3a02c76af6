"""The stages that need no node, on a real API server."""

import pytest
import yaml

from labctl.core.errors import LabError
from labctl.kube import health
from labctl.kube.client import Kube
from labctl.kube.helm import Helm
from labctl.lab import charts
from labctl.lab.cluster import Cluster, render
from labctl.provision import preexisting, stages
from tests.labs import EXISTING, GKE, lab_of
from tests.testbed.tools import real_chart


def cluster_of(plane, name, **fields):
    return Cluster(lab_of(EXISTING, name=name, **fields), Kube(name, "test", plane.kubeconfig), print)


def add_node(kube, name, labels, gpus, taints=()):
    node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}}
    status = {"allocatable": {"nvidia.com/gpu": str(gpus)}, "conditions": [{"type": "Ready", "status": "True"}]}
    kube.create(node | {"spec": {"taints": list(taints)}, "status": status})


@pytest.fixture(scope="module")
def cluster(plane):
    stages.base(cluster := cluster_of(plane, "api"))
    return cluster


def test_the_nfs_claim_binds_to_its_own_volume(cluster, plane):
    cluster.apply_template("kubernetes/2-storage/volume", nfs=cluster.lab.storage.nfs)
    plane.wait(lambda: cluster.kube.get("PersistentVolumeClaim", "labctl-work")["status"]["phase"] == "Bound")
    volume = cluster.kube.get("PersistentVolume", "api-labctl-work")["spec"]
    assert volume["nfs"] == {"server": "192.0.2.9", "path": "/exports/lab"}


@pytest.mark.parametrize(
    ("verb", "resource", "namespace", "allowed"),
    [
        ("list", "nodes", "", True),
        ("create", "secrets", "api", True),
        ("get", "secrets", "kube-system", False),
        ("create", "pods", "default", False),
        ("patch", "nodes", "", False),
        ("create", "namespaces", "", False),
    ],
)
def test_a_workflow_keeps_to_its_namespace(cluster, plane, tmp_path, verb, resource, namespace, allowed):
    kubeconfig = plane.write_kubeconfig(tmp_path / "config", cluster.kube.token("labctl-workflow", 600))
    asked = {"resourceAttributes": {"verb": verb, "resource": resource, "namespace": namespace}}
    review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview", "spec": asked}
    assert Kube("api", "test", kubeconfig).create(review)["status"]["allowed"] == allowed


def test_our_pods_pass_the_restricted_standard(plane):
    cluster = cluster_of(plane, "strict")
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.kube.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "strict", "labels": labels}})
    plane.wait(lambda: cluster.kube.get("ServiceAccount", "default"))
    stages.base(cluster)
    assert not cluster.owns(cluster.kube.get("Namespace", "strict")), "a namespace that was there is left alone"
    (files,), (jupyter, _) = (
        render(cluster.lab, f"kubernetes/{name}") for name in ("2-storage/files", "7-jupyter/jupyter")
    )
    for spec in (files["spec"], jupyter["spec"]["template"]["spec"]):
        assert cluster.kube.create(files | {"spec": spec})["spec"]["securityContext"]["runAsUser"] == 1000
    with pytest.raises(LabError, match=r"setting the share's owner: .* violates PodSecurity"):
        stages.storage(cluster)


def test_an_object_of_someone_elses_is_not_taken_over(cluster):
    theirs = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "taken"}}
    cluster.kube.create(theirs)
    with pytest.raises(LabError, match="does not belong to this lab"):
        cluster.apply(theirs)


def test_a_dcgm_exporter_that_is_there_keeps_the_gpu_operator_out(cluster):
    pod = {"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [{"name": "a", "image": "x/dcgm-exporter:1"}]}}
    spec = {"selector": {"matchLabels": {"a": "b"}}, "template": pod}
    cluster.kube.create({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "theirs"}, "spec": spec})
    stages.gpu_operator(cluster)
    assert not cluster.kube.get("Namespace", "api-gpu")
    stages.base(cluster)
    assert cluster.as_installed().lab.dcgm_interval == 30
    assert not preexisting.why_no_gpu_operator(Cluster(lab_of(GKE), cluster.kube, print)), "it must bring the drivers"
    health.remove(cluster.kube, "DaemonSet", "theirs")


def test_init_groups_the_nodes_and_status_prices_them(plane, labctl, tmp_path):
    taints = [{"key": "team", "value": "ml", "effect": "NoSchedule"}]
    for name in ("a", "b"):
        add_node(plane.kube, name, {"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-80GB"}, 4, taints)
    add_node(plane.kube, "c", {"cloud.google.com/gke-accelerator": "nvidia-l4"}, 0)
    labctl.environment["KUBECONFIG"] = str(plane.kubeconfig)
    assert "the kubeconfig has test, production" in labctl.refusal("init")
    assert "did you mean test?" in labctl.refusal("init --context tests")
    labctl("init --context test --nfs host:/path")

    text = (tmp_path / "lab.yaml").read_text()
    found = yaml.safe_load(text)["gpus"]
    assert {name: (gpu["max_count"], gpu["per_node"]) for name, gpu in found.items()} == {
        "a100-80-sxm": (8, 4),
        "l4": (1, 1),
    }
    assert found["a100-80-sxm"]["tolerations"] == [{"key": "team", "operator": "Exists", "effect": "NoSchedule"}]
    assert "unknown: add each GPU's price" in labctl("status", status=1).stdout
    (tmp_path / "lab.yaml").write_text(text.replace("price:", "price: 2"))
    output = labctl("status", status=1).stdout
    assert "hourly cost of the GPU nodes is 18.00" in output
    assert "offers no nvidia.com/gpu" in output
    assert "argo          not installed" in output
    for name in "abc":
        plane.kube.delete("Node", name)


def test_up_checks_the_cluster_before_it_makes_anything(plane, labctl, tmp_path, cluster):
    weak = plane.write_kubeconfig(tmp_path / "weak", cluster.kube.token("labctl-workflow", 600))
    for fields, message in (
        ({"storage": {"storage_class": "nope"}}, "has no StorageClass nope"),
        ({"mirrors": {"charts": "nowhere"}}, ".tgz does not exist"),
        ({"kubeconfig": str(weak)}, "may not create namespaces"),
    ):
        (tmp_path / "lab.yaml").write_text(yaml.safe_dump(EXISTING | {"kubeconfig": str(plane.kubeconfig)} | fields))
        assert message in labctl.refusal("up --yes")
    assert not plane.kube.get("Namespace", "labctl")


def test_monitors_suit_a_prometheus_that_is_there_and_the_real_schema(cluster):
    found = Helm(print).render(real_chart("monitoring"), "theirs", "default", {"fullnameOverride": "theirs"}, "1.34.3")
    kinds = ("Prometheus", "PodMonitor")
    crds = [each for each in found if each.get("spec", {}).get("names", {}).get("kind") in kinds]
    charts.install_crds(cluster, crds)
    cluster.kube.within("default").create(next(each for each in found if each["kind"] == "Prometheus"))
    stages.monitoring(cluster)
    assert cluster.kube.get("PodMonitor", "labctl-engines")["metadata"]["labels"]["release"] == "theirs"
    assert preexisting.monitor_labels(cluster, "service") == {"release": "theirs"}

    exporter = {"metadata": {"namespace": "gpus"}, "spec": {"selector": {"matchLabels": {"a": "b"}}}}
    cluster.apply_template("kubernetes/3-monitoring/monitors", labels={}, exporters=[exporter])
    assert cluster.kube.get("PodMonitor", "labctl-dcgm-1")["spec"]["namespaceSelector"] == {"matchNames": ["gpus"]}
    for crd in crds:
        health.remove(cluster.kube, crd["kind"], crd["metadata"]["name"])
