"""`up` and `down` in a cloud: the real tofu and a real API server, with a module that stands in for the cloud's."""

import subprocess

import pytest

from labctl.core.errors import InputError, LabError
from labctl.lab.cluster import Cluster
from labctl.provision import cloud, installation, teardown
from labctl.system import processes
from tests.labs import GKE, SELECTEL, lab_of, stand_in_cloud

LAB = lab_of(SELECTEL, name="cloud")


@pytest.fixture
def lab_file(plane, tmp_path, monkeypatch):
    return stand_in_cloud(plane, tmp_path, monkeypatch)


def make(lab_file, lab=LAB):
    plan = []
    installation.up(lab, lab_file, ["terraform"], plan.extend, print)
    return plan


def declare(monkeypatch, **resource_types):
    monkeypatch.setattr(type(LAB), "module", LAB.module._replace(**resource_types))


def has_resources(lab_file):
    return bool(cloud.providers_in_use(lab_file.parent / ".labctl" / "lab"))


def test_up_resumes_is_idempotent_and_keeps_its_files_private(lab_file, monkeypatch):
    monkeypatch.setenv("TF_VAR_failure", "1")
    declare(monkeypatch, share_types=("terraform_data",))  # An unfinished share has no results to lose.
    with pytest.raises(LabError, match="Terraform failed"):
        make(lab_file)
    monkeypatch.setenv("TF_VAR_failure", "0")
    assert "  replace terraform_data.cluster" in make(lab_file)
    assert "Terraform has nothing to change." in make(lab_file)

    assert Cluster.of(LAB, lab_file, print).kube.get("Namespace", "default")
    private = lab_file.parent / ".labctl"
    for path in (private, private / "lab" / "kubeconfig", private / "lab" / "selectel" / "terraform.tfstate"):
        assert path.stat().st_mode & 0o077 == 0
    assert not any(b"a-secret" in path.read_bytes() for path in private.rglob("*") if path.is_file())
    subprocess.run(["git", "init", "--quiet"], cwd=lab_file.parent, check=True)
    assert subprocess.check_output(["git", "status", "--porcelain"], cwd=lab_file.parent) == b""


def test_a_change_that_would_lose_the_share_or_the_state_is_refused(lab_file, monkeypatch):
    make(lab_file)
    declare(monkeypatch, share_types=("terraform_data",))
    with pytest.raises(InputError, match="would destroy the share"):
        make(lab_file, LAB.model_copy(update={"region": "ru-9"}))
    with pytest.raises(InputError, match="still has resources in project project"):
        make(lab_file, LAB.model_copy(update={"project": "other"}))
    with pytest.raises(InputError, match="still has resources at selectel"):
        make(lab_file, lab_of(GKE))


def test_down_destroys_nothing_while_the_results_are_out_of_reach(lab_file, plane, monkeypatch):
    make(lab_file)
    kubeconfig, renewed = lab_file.parent / ".labctl" / "lab" / "kubeconfig", lab_file.with_name("renewed")
    renewed.write_text(kubeconfig.read_text().replace(f":{plane.port}", ":1"))
    monkeypatch.setenv("TF_VAR_kubeconfig", str(renewed))
    with pytest.raises(LabError, match=r"nothing was destroyed: cannot reach the cluster at \S+:1:"):
        teardown.down(LAB, lab_file, lab_file.parent / "results", print, print)
    assert has_resources(lab_file)
    teardown.down(LAB, lab_file, None, print, print)
    assert not has_resources(lab_file)
    assert not kubeconfig.exists()


def test_a_wrong_value_does_not_keep_the_lab_from_being_destroyed(lab_file):
    make(lab_file)
    with pytest.raises(LabError, match="no such region"):
        make(lab_file, LAB.model_copy(update={"region": "nowhere"}))
    teardown.down(LAB, lab_file, None, print, print)
    assert not has_resources(lab_file)


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_lets_a_cluster_be_recorded_or_else_it_is_named_until_the_end(lab_file, monkeypatch, presses):
    declare(monkeypatch, slow_types=("terraform_data",))
    said, pause, left = [], processes.pause, [KeyboardInterrupt] * presses

    def pressing(seconds):
        if left and any("Creating" in line for line in said):
            raise left.pop()
        pause(seconds)

    monkeypatch.setattr(processes, "pause", pressing)
    with pytest.raises(KeyboardInterrupt):
        installation.up(LAB, lab_file, ["terraform"], print, said.append)
    assert ("Terraform has nothing to change." in make(lab_file)) == (presses == 1)
    teardown.down(LAB, lab_file, None, print, said.append)
    assert sum("create terraform_data.cluster but did not finish" in line for line in said) == 2 * (presses - 1)


def test_a_missing_login_is_named_before_anything_runs(lab_file, monkeypatch):
    monkeypatch.delenv("OS_PASSWORD")
    with pytest.raises(InputError, match="Selectel needs OS_PASSWORD;"):
        make(lab_file)


def test_only_one_command_works_on_a_lab_at_a_time(lab_file):
    with installation.locked(lab_file), pytest.raises(LabError, match="another `labctl up`"):
        make(lab_file)
