"""What every provider must define, and that a new one needs nothing else."""

import re

import pytest
import yaml

from labctl.core.errors import InputError
from labctl.lab.cluster import Cluster
from labctl.lab.config import Lab
from labctl.lab.lab_file import read_lab
from labctl.lab.providers import PROVIDERS
from labctl.lab.providers.interface import CloudLab, InitOptions, TerraformModule
from labctl.provision import cloud, installation, teardown, terraform
from labctl.provision.first_lab_file import write_lab_file
from labctl.system import bundle
from tests.labs import EXISTING, GKE, lab_of, stand_in_cloud

CLOUDS = [name for name, provider in PROVIDERS.items() if issubclass(provider, CloudLab)]


class NimbusLab(CloudLab):
    account: str

    @classmethod
    def example_fields(cls):
        return {"account": "acme", "region": "north1", "gpus": {"l4": {"flavor": "big", "zone": "north1a"}}}

    @property
    def module(self):
        return TerraformModule("sfs_address", ("terraform_data",), (), "project_id")

    def check_login(self):
        if self.account == "locked":
            raise InputError("log in to Nimbus")

    def terraform_variables(self):
        return {"project_id": self.account, "region": self.region}


def test_a_new_provider_needs_only_its_class_its_module_and_a_line_in_the_table(plane, tmp_path, monkeypatch):
    lab_file = stand_in_cloud(plane, tmp_path, monkeypatch, provider="nimbus")
    monkeypatch.setitem(PROVIDERS, "nimbus", NimbusLab)
    write_lab_file(lab_file, "nimbus", InitOptions(), print)
    lab, plan, folder = read_lab(lab_file).model_copy(update={"name": "nimbus"}), [], tmp_path / "user/.labctl/lab"

    installation.up(lab, lab_file, ["terraform", "base"], plan.extend, print)
    assert {"Lab nimbus at nimbus, north1", "  create  terraform_data.cluster"} <= set(plan)
    assert Cluster.of(lab, lab_file, print).as_installed().lab.account == "acme"
    for change, refusal in (
        ({"account": "locked"}, "log in to Nimbus"),
        ({"account": "other"}, "still has resources in project acme"),
        ({"region": "south1"}, "would destroy the share"),
    ):
        with pytest.raises(InputError, match=refusal):
            installation.up(lab.model_copy(update=change), lab_file, ["terraform"], print, print)

    monkeypatch.delitem(PROVIDERS, "nimbus")  # Its resources are noticed even by a labctl that lacks the provider.
    with pytest.raises(InputError, match="still has resources at nimbus"):
        teardown.down(lab_of(GKE), lab_file, None, print, print)
    teardown.down(lab, lab_file, None, print, print)
    assert cloud.providers_in_use(folder) == []


@pytest.mark.parametrize("forgotten", ["example_fields", "module", "check_login", "terraform_variables"])
def test_a_provider_that_forgets_a_method_cannot_be_used(forgotten, monkeypatch):
    required = {name: vars(NimbusLab)[name] for name in CloudLab.__abstractmethods__ - {forgotten}}
    monkeypatch.setitem(PROVIDERS, "nimbus", type("Incomplete", (CloudLab,), {"__module__": __name__, **required}))
    with pytest.raises(TypeError, match=f"abstract method '?{forgotten}"):
        lab_of({"provider": "nimbus", "region": "north1", "gpus": NimbusLab.example_fields()["gpus"]})


@pytest.mark.parametrize("name", CLOUDS)
def test_a_cloud_names_only_what_its_module_has(name):
    """A misspelt resource type would protect nothing."""
    example = {field: value or "filled-in" for field, value in PROVIDERS[name].example_fields().items()}
    lab = lab_of(example, provider=name)
    source = "".join(path.read_text() for path in (bundle.ROOT / "terraform" / name).glob("*.tf"))
    assert lab.module.share_types
    assert {*lab.module.share_types, *lab.module.slow_types} <= set(re.findall(r'(?m)^resource "(\w+)"', source))
    assert {"kubeconfig", lab.module.share_output} <= set(re.findall(r'(?m)^output "(\w+)"', source))
    assert lab.module.project_variable in lab.terraform_variables()
    assert set(lab.terraform_variables()) <= set(terraform.variables_of(name))


def test_without_a_lab_file_the_lab_is_like_one_in_a_cloud():
    assumed, in_cloud = Lab.with_any_gpu(), lab_of(GKE)
    assert (assumed.gpus, assumed.scale_down_s, lab_of(EXISTING).scale_down_s) == ({}, 600, 0)
    assert (assumed.placement("l4"), assumed.load_placement) == (in_cloud.placement("l4"), in_cloud.load_placement)


def test_a_relative_kubeconfig_is_next_to_the_lab_file(tmp_path):
    (lab_file := tmp_path / "lab.yaml").write_text(yaml.safe_dump(EXISTING | {"kubeconfig": "config"}))
    assert read_lab(lab_file).kube_context(lab_file) == ("test", tmp_path / "config")
    assert "kubeconfig" not in read_lab(lab_file).for_pods()
