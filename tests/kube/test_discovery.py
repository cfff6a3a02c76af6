"""The client learns each kind's path and scope from a real API server."""

from unittest import mock

import pytest

from labctl.kube import health
from labctl.kube.client import ApiError, Kube, name_of
from labctl.lab import charts
from labctl.lab.cluster import Cluster
from tests.labs import EXISTING, lab_of

# Neither the plural nor the scope can be guessed from the kind.
CRD = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "gpurules.nvidia.com"},
    "spec": {
        "group": "nvidia.com",
        "scope": "Namespaced",
        "names": {"kind": "ClusterPolicy", "plural": "gpurules"},
        "versions": [
            {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": {"type": "object"}}}
        ],
    },
}
POLICY = {"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "metadata": {"name": "p"}}


def test_a_kind_is_absent_until_its_crd_is_installed_and_after_it_is_removed(plane):
    kube, installer = (Kube("default", "test", plane.kubeconfig) for _ in range(2))
    assert (kube.find("ClusterPolicy"), kube.get("ClusterPolicy", "p")) == ([], None)
    kube.delete("ClusterPolicy", "p")
    with pytest.raises(ApiError, match="has no resource type ClusterPolicy"):
        kube.create(POLICY)

    charts.install_crds(Cluster(lab_of(EXISTING), installer, print), [CRD])
    assert kube.create(POLICY)["metadata"]["namespace"] == "default"
    assert list(map(name_of, kube.find("ClusterPolicy"))) == ["p"]

    health.remove(kube, CRD["kind"], name_of(CRD))
    plane.wait(lambda: kube.find("ClusterPolicy") == [])


def test_discovery_is_read_once_for_each_group_in_use(plane):
    kube = Kube("default", "test", plane.kubeconfig)
    with mock.patch.object(kube._client, "call_api", wraps=kube._client.call_api) as requests:
        kube.find("Pod")
        kube.within("other").find("Secret")
        kube.find("Node")
    paths = [call.args[1].partition(str(plane.port))[2] for call in requests.call_args_list]
    assert paths == ["/api/v1", "/api/v1/namespaces/default/pods", "/api/v1/namespaces/other/secrets", "/api/v1/nodes"]


def test_an_account_without_roles_can_use_discovery(plane, tmp_path):
    plane.kube.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "no-roles"}})
    kube = Kube("default", "test", plane.write_kubeconfig(tmp_path / "config", plane.kube.token("no-roles", 600)))
    assert kube.discover("networking.k8s.io/v1", "NetworkPolicy")["name"] == "networkpolicies"
    with pytest.raises(ApiError, match="403"):
        kube.find("NetworkPolicy")
