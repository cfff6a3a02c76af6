import json
import os
import shutil
import subprocess

import pytest

from labctl.provision import cloud
from labctl.system import bundle
from tests.labs import GKE, SELECTEL, lab_of
from tests.testbed.tools import tool, upstream

MODULES = bundle.ROOT / "terraform"


def run(program, *arguments, folder):
    # The Selectel provider's required arguments, which no call here uses.
    login = dict.fromkeys(("OS_AUTH_URL", "OS_DOMAIN_NAME", "OS_USERNAME", "OS_PASSWORD"), "unused")
    environment = os.environ | login | {"CHECKPOINT_DISABLE": "1"}
    result = subprocess.run([tool(program), *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("provider", ["selectel", "gke"])
def test_a_module_is_formatted_and_lints(provider):
    assert run("tofu", "fmt", "-check", "-diff", "-recursive", folder=MODULES / provider) == ""
    assert run("tflint", folder=MODULES / provider) == ""


@pytest.mark.slow
@pytest.mark.parametrize("fields", [SELECTEL, GKE], ids=["selectel", "gke"])
def test_a_module_fits_the_providers_schemas_and_labctls_variables(fields, tmp_path):
    if fields is GKE:
        plugins = tmp_path / "plugins"
        installed = tool("terraform-provider-google").parents[1] / "plugins" / "registry.terraform.io"
        shutil.copytree(installed, plugins / "registry.opentofu.org", copy_function=os.symlink)
    else:
        plugins = upstream("providers") or pytest.skip("the Selectel and OpenStack providers are absent")
    module = shutil.copytree(MODULES / fields["provider"], tmp_path / "module")
    run("tofu", "init", f"-plugin-dir={plugins}", folder=module)
    assert "Warning" not in run("tofu", "validate", folder=module)
    assert "0 failed" in run("tofu", "test", folder=module)

    tests = module / "tests" / "lab.tftest.hcl"
    tests.write_text(tests.read_text().partition("\nvariables {")[0] + '\nrun "applies" {}\n')
    (module / "lab.tfvars.json").write_text(json.dumps(cloud.variables(lab_of(fields))))
    shutil.copy(module / "vars.tfvars.example", module / "vars.tfvars")
    for variables in ("lab.tfvars.json", "vars.tfvars"):
        output = run("tofu", "test", f"-var-file={variables}", "-var=project_id=my-project", folder=module)
        assert "1 passed" in output
        assert "Warning" not in output


def test_selectels_pools_follow_lab_yaml():
    variables = cloud.variables(lab_of(SELECTEL, terraform={"k8s_version": "1.35.1"}))
    assert (variables["gpu_az_flavors"], variables["k8s_version"]) == ({"b": ["3800"]}, "1.35.1")
    assert variables["gpu_pools"] == {"3800": {"name": "rtx4090", "max_nodes": 2, "preemptible": True}}
