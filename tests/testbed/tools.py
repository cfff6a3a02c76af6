"""The real programs and charts that the tests of the lab run on."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from labctl.kube.helm import archive_name, pinned
from labctl.measure.tools.genaiperf import GenAiPerf
from labctl.system import programs

STANDINS = Path(__file__).parents[1] / "standins"
COMPONENTS = ("monitoring", "gpu-operator", "argo", "vllm")
_PACKAGES = {
    "argo": "argo-cli==4.0.4",
    "coredns": "coredns==1.8.4",
    "etcd": "etcd==3.4.16",
    "kube-apiserver": "kubernetes-server==1.34.3",
    "kube-controller-manager": "kubernetes-server==1.34.3",
    "kube-scheduler": "kubernetes-server==1.34.3",
    "kube-proxy": "kubernetes-node==1.34.3",
    "kubelet": "kubernetes-node==1.34.3",
    "prometheus": "prometheus==2.34.0",
    "shellcheck": "shellcheck==0.11.0",
    "terraform-provider-google": "terraform-provider-google==7.33.0",
    "tflint": "tflint==0.62.1",
}


@functools.cache
def tool(name):
    if name == "genai-perf":
        return GenAiPerf(print).program
    if name not in _PACKAGES:
        return programs.find(name, print)
    return programs.from_conda(_PACKAGES[name].replace("==", "-"), [_PACKAGES[name]], name, print) / "bin" / name


def upstream(path):
    """Something that no package provides, if it is in LABCTL_TEST_UPSTREAM: docs/architecture.md lists them."""
    folder = os.environ.get("LABCTL_TEST_UPSTREAM")
    return Path(folder, path) if folder and Path(folder, path).exists() else None


def real_chart(component):
    return upstream(f"charts/{archive_name(component)}") or pytest.skip(f"the real {archive_name(component)} is absent")


def chart_mirror(folder, real=()):
    """A folder of the pinned charts: the real one for each of `real` that is present, else a stand-in."""
    folder.mkdir()
    for component in COMPONENTS:
        if component in real and (chart := upstream(f"charts/{archive_name(component)}")):
            shutil.copy(chart, folder)
        else:
            source, version = STANDINS / "charts" / component, pinned(component)["version"]
            command = [tool("helm"), "package", source, f"--version={version}", f"--destination={folder}"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return folder
