import shutil
from types import SimpleNamespace

import pytest

from labctl.lab.lab_file import parse_lab
from labctl.provision import terraform
from tests.testbed.controlplane import ControlPlane
from tests.testbed.tools import STANDINS

EXISTING = {
    "provider": "existing",
    "context": "test",
    "storage": {"nfs": "192.0.2.9:/exports/lab"},
    "gpus": {"L4": {"node_selector": {"pool": "l4"}, "max_count": 4, "price": 0.5}},
}
SELECTEL = {
    "provider": "selectel",
    "region": "ru-7",
    "project": "project",
    "gpus": {"RTX 4090": {"flavor": 3800, "zone": "ru-7b", "max_count": 3, "per_node": 2, "preemptible": True}},
}
GKE = {
    "provider": "gke",
    "region": "us-central1",
    "project": "my-project",
    "gpus": {"l4": {"flavor": "g2-standard-8", "accelerator": "nvidia-l4", "zone": "us-central1-a"}},
}


def lab_of(fields, **more):
    return parse_lab(fields | more, "lab.yaml")


def stand_in_cloud(plane, tmp_path, monkeypatch, provider="selectel"):
    """Replaces the provider's module with one whose cluster is `plane`. Returns a path for the lab.yaml."""
    shutil.copytree(STANDINS / "cloud", tmp_path / "terraform" / provider)
    (tmp_path / "terraform" / provider / "variables.tf").touch()
    monkeypatch.setattr(terraform, "bundle", SimpleNamespace(ROOT=tmp_path))
    monkeypatch.setenv("TF_VAR_kubeconfig", str(plane.kubeconfig))
    monkeypatch.setenv("CHECKPOINT_DISABLE", "1")
    for name in ("OS_AUTH_URL", "OS_DOMAIN_NAME", "OS_USERNAME", "OS_PASSWORD"):
        monkeypatch.setenv(name, "a-secret")
    (tmp_path / "user").mkdir()
    return tmp_path / "user" / "lab.yaml"


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    """A real API server, scheduler and controllers, with no node."""
    with ControlPlane(tmp_path_factory.mktemp("plane")) as plane:
        yield plane.boot()
