import json
import subprocess
import sys
import zipfile

import pytest

from labctl.core import gpus
from labctl.core.errors import InputError
from labctl.lab.lab_file import parse_lab, read_lab
from labctl.system import bundle
from tests.labs import EXISTING, GKE, SELECTEL, lab_of
from tests.testbed.tools import tool


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (EXISTING | {"context": None}, "provider existing needs context"),
        (EXISTING | {"contxt": "a"}, "no field 'contxt'; did you mean context"),
        (EXISTING | {"storage": {}}, "exactly one of storage.nfs"),
        (EXISTING | {"storage": {"nfs": "host"}}, "storage.nfs: should be host:/path"),
        (EXISTING | {"gpus": {"l4": None}}, "needs gpus.l4.node_selector"),
        (EXISTING | {"gpus": {"l4": {}, "L-4": {}}}, "L-4 cannot name a GPU"),
        (EXISTING | {"name": "My Lab"}, "name: should be at most 24 lower-case"),
        (SELECTEL | {"region": "ru-9"}, "ru-7b is not a zone of ru-9"),
        (SELECTEL | {"context": "a"}, "no field 'context'; the fields here are .*region"),
        (SELECTEL | {"storage": {"nfs": "host:/path"}}, "remove storage.nfs"),
        (SELECTEL | {"gpus": {}}, "provider selectel needs gpus"),
        (SELECTEL | {"load": {"node_selector": {"a": "b"}}}, "load: there is no field 'node_selector'"),
        (EXISTING | {"scale_down": True}, "scale_down: must be a number"),
        (EXISTING | {"scale_down": -1}, "scale_down: should be greater than or equal to 0"),
        (GKE | {"gpus": {"l4": {"price": True}}}, "gpus.l4.price: must be a number"),
        (GKE | {"gpus": {"l4": {"max_count": True}}}, "gpus.l4.max_count: must be a number"),
        (GKE | {"gpus": {"l4": {"price": float("inf")}}}, "gpus.l4.price: should be a finite number"),
        (EXISTING | {"load": {"cpu": "two"}}, "load.cpu: should be a quantity"),
        (EXISTING | {"gpus": {"l4": {"node_selector": {}}}}, "needs gpus.l4.node_selector"),
        (EXISTING | {"provider": "selctel"}, "one of existing, selectel, gke; did you mean selectel"),
        (GKE | {"gpus": {"l4": {"flavor": "a", "zone": "us-central1-a"}}}, "needs gpus.l4.accelerator"),
        (GKE | {"gpus": {"l4": {"price": "cheap"}}}, "gpus.l4.price: should be a valid number"),
    ],
)
def test_a_wrong_lab_says_what_to_change(fields, message):
    with pytest.raises(InputError, match=message):
        lab_of(fields)


@pytest.mark.parametrize("fields", [EXISTING, SELECTEL, GKE])
def test_pods_read_the_same_lab(fields):
    assert parse_lab(json.loads((lab := lab_of(fields)).for_pods()), "pod") == lab


def test_names_and_keys_are_read_as_typed(tmp_path):
    text = "Provider: Existing\ncontext: a\nstorage: {Storage-Class: s}\ngpus:\n  A100_80: {node-selector: {gpu: true}}"
    (tmp_path / "lab.yaml").write_text(text)
    assert read_lab(tmp_path / "lab.yaml").gpus["a100-80"].node_selector == {"gpu": "true"}


@pytest.mark.parametrize(
    ("product", "name"),
    [
        ("NVIDIA-GeForce-RTX-4090", "rtx4090"),
        ("NVIDIA-A100-SXM4-80GB", "a100-80-sxm"),
        ("NVIDIA-A100-80GB-PCIe", "a100-80"),
        ("NVIDIA-A100-SXM4-40GB", "a100-40-sxm"),
        ("NVIDIA-GH200-480GB", "gh200"),
        ("NVIDIA-RTX-PRO-6000-Blackwell-Server-Edition", "rtx-pro-6000"),
        ("NVIDIA-RTX-PRO-6000-Blackwell-Max-Q-Workstation-Edition", "rtx-pro-6000-workstation"),
        ("NVIDIA-RTX-A6000", "a6000"),
        ("NVIDIA-L40", "l40"),
        ("nvidia-tesla-a100", "a100-40"),
        ("NVIDIA-H100-80GB-HBM3", "h100-sxm"),
        ("NVIDIA-L40S", "l40s"),
        ("NVIDIA-A100-SXM4-40GB-MIG-1g.5gb", "a100-sxm4-40gb-mig-1g-5gb"),
    ],
)
def test_a_product_gets_its_catalog_name(product, name):
    assert gpus.of_product(product) == name


def test_init_and_a_dry_run_need_no_login_and_overwrite_nothing(labctl, tmp_path):
    labctl("init --provider selectel")
    assert (tmp_path / ".envrc").stat().st_mode & 0o077 == 0
    assert 'gpu_az_flavors = {"a": ["3031"]}' in labctl("up --dry-run").stdout
    assert "Destroy its cluster" in labctl("down --dry-run").stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == [".envrc", ".gitignore", "lab.yaml"]
    assert "lab.yaml exists" in labctl.refusal("init --provider gke")
    assert "did you mean jupyter" in labctl.refusal("up --stage jupiter")


def test_the_wrapper_is_clean_and_its_help_needs_nothing(tmp_path):
    script = bundle.ROOT / "infra-install.sh"
    subprocess.run([tool("shellcheck"), script], check=True)
    assert "argoworkflow" in subprocess.check_output([script, "help"], env={"PATH": "/usr/bin:/bin"}, text=True)
    assert subprocess.run([script, "everything"], capture_output=True).returncode == 2


def test_a_wheel_holds_the_same_labctl_as_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], check=True, cwd=bundle.ROOT
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    script = "from labctl.system import bundle; print(bundle.ROOT, bundle.code_digest())"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.split() == [str(tmp_path / "labctl" / "bundled"), bundle.code_digest()]
    assert (tmp_path / "labctl/bundled/terraform/selectel/.envrc.example").exists()


def test_another_providers_field_is_accepted_if_it_asks_for_nothing():
    gpu = {"node_selector": {"pool": "l4"}, "preemptible": False}
    assert lab_of(EXISTING, gpus={"l4": gpu}, terraform={}).gpus["l4"].node_selector == {"pool": "l4"}
    with pytest.raises(InputError, match="preemptible"):
        lab_of(EXISTING, gpus={"l4": gpu | {"preemptible": True}})
