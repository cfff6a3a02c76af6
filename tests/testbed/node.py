"""A real one-node cluster. It must run inside `tests.testbed.sandbox`."""

import functools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import yaml

from labctl.engines.triton import triton_install
from labctl.kube import health
from labctl.lab.config import Images
from labctl.models import hub
from labctl.system import programs
from tests.small_models import MODEL
from tests.testbed import images, sglang, vllm
from tests.testbed.controlplane import ControlPlane
from tests.testbed.tools import STANDINS, tool, upstream

ADDRESS = "10.244.0.1"
GPUS = 2
_IN_PODS = ("genai-perf", "helm", "argo", "prometheus")
_DAEMONS = ("etcd", "kube-apiserver", "kubelet", "coredns", "kubectl")

_CONTAINERD = """
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
restrict_oom_score_adj = true
disable_hugetlb_controller = true
cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni"}}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "{folder}/spec.json"
[plugins."io.containerd.internal.v1.opt"]
path = "{folder}/opt"
"""


def fetch_all(for_slow_tests):
    """All that the cluster's tests run. Each install mostly waits or uses one core, so they go side by side."""
    installs = [vllm.warm_up, *(functools.partial(tool, name) for name in (*_IN_PODS, *_DAEMONS))]
    if for_slow_tests:
        installs += [
            lambda: triton_install.on_this_machine(False, print),
            lambda: hub.find(MODEL).fetch(["*.json", "*.safetensors"]),
        ]
        installs.append(functools.partial(tool, "tofu"))
    with ThreadPoolExecutor(4) as pool:
        for install in [pool.submit(each) for each in installs]:
            install.result()


def has_real_argo():
    return bool(upstream("bin/workflow-controller") and upstream("bin/argoexec"))


class Node(ControlPlane):
    def __init__(self, folder):
        assert os.environ.get("LABCTL_TEST_SANDBOX"), "run this through `make test-cluster`"
        super().__init__(folder, ADDRESS)
        self.exports = folder / "exports"
        # Every container can write here, as /opt/exchange. The real vLLM leaves its simulated GPU's step log in it.
        self.exchange = folder / "exchange"

    def boot(self):
        self._start_runtime()
        super().boot()
        folder = self.folder
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "cgroupDriver": "cgroupfs",
            "failCgroupV1": False,
            "failSwapOn": False,
            "oomScoreAdj": 0,
            "resolvConf": "",
            "clusterDNS": [ADDRESS],
            "clusterDomain": "cluster.local",
            "evictionHard": {"memory.available": "10Mi"},
            "imageGCHighThresholdPercent": 100,
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "volumePluginDir": f"{folder}/flex",
        }
        (folder / "kubelet.yaml").write_text(yaml.safe_dump(kubelet))
        nfs = {"PATH": f"{STANDINS / 'node'}:{os.environ['PATH']}", "STANDIN_EXPORTS": str(self.exports)}
        self.start("kubelet", self.as_daemon, f"--config={folder}/kubelet.yaml", f"--node-ip={ADDRESS}", **nfs)
        self.start("kube-proxy", self.as_daemon, "--conntrack-max-per-core=0", "--oom-score-adj=0", "--masquerade-all")
        (folder / "Corefile").write_text(
            f".:53 {{\nbind {ADDRESS}\nkubernetes cluster.local {{\nkubeconfig {self.kubeconfig} test\n}}\n}}\n"
        )
        self.start("coredns", "-conf", folder / "Corefile")

        self.wait(lambda: health.is_ready(self.kube.get("Node", "node") or {}))
        taint = {"key": "nvidia.com/gpu", "value": "present", "effect": "PreferNoSchedule"}
        labels = {"nvidia.com/gpu.product": "NVIDIA-L4"}
        self.kube.patch("Node", "node", {"metadata": {"labels": labels}, "spec": {"taints": [taint]}})
        offered = {"nvidia.com/gpu": str(GPUS)}
        self.kube.patch("Node", "node", {"status": {"capacity": offered, "allocatable": offered}}, "status")
        return self

    def _start_runtime(self):
        folder = self.folder
        (folder / "cni").mkdir()
        addresses = {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}
        bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True, "hairpinMode": True, "ipam": addresses}
        (folder / "cni" / "pods.conflist").write_text(
            json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]})
        )

        (tools := folder / "tools").mkdir()
        for name in _IN_PODS:
            (tools / name).symlink_to(tool(name))
        lent = {path: path for path in ("/usr", "/etc/alternatives", sys.base_prefix, programs.cache_folder())}
        lent |= {sys.prefix: "/opt/libraries", tools: "/opt/tools", STANDINS: "/opt/standins"}
        lent |= {upstream("bin"): "/opt/upstream"} if has_real_argo() else {}
        lent |= {sglang.PROGRAM.parents[1]: sglang.PROGRAM.parents[1]} if sglang.PROGRAM else {}
        spec = json.loads(subprocess.check_output(["ctr", "oci", "spec"]))
        del spec["process"]["rlimits"]
        spec["mounts"] += [
            {"type": "bind", "source": str(source), "destination": str(place), "options": ["rbind", "ro"]}
            for source, place in lent.items()
        ]
        self.exchange.mkdir()
        self.exchange.chmod(0o1777)
        writable = {"source": str(self.exchange), "destination": "/opt/exchange", "options": ["rbind", "rw"]}
        spec["mounts"].append(writable | {"type": "bind"})
        (folder / "spec.json").write_text(json.dumps(spec))
        (folder / "containerd.toml").write_text(_CONTAINERD.format(folder=folder))
        self.start("/usr/bin/containerd", f"--config={folder}/containerd.toml")
        self.wait(Path("/run/containerd/containerd.sock").exists)

        path = f"/opt/standins/bin:/opt/tools:/opt/upstream:{sys.base_prefix}/bin:/usr/bin"
        environment = [f"PATH={path}", "PYTHONUSERBASE=/opt/libraries", "OPENBLAS_NUM_THREADS=1"]
        real_vllm = [str(vllm.python().with_name("vllm")), vllm.variables() | {"PYTHONPATH": "/opt/standins/gpu"}]
        environment.append(f"STANDIN_VLLM={json.dumps(real_vllm)}")
        environment.append(f"STANDIN_SGLANG={sglang.PROGRAM}")
        argo = [f"quay.io/argoproj/{name}:v4.0.6" for name in ("workflow-controller", "argoexec", "argocli")]
        for archive in (
            images.archive_of(["localhost/pause:1"], images.pause, Entrypoint=["/usr/bin/sleep", "infinity"]),
            images.archive_of(list(dict(Images()).values()), images.skeleton, Env=environment, Entrypoint=["router"]),
            images.archive_of(argo, images.skeleton, Env=environment, User="8737", Entrypoint=["argo"]),
        ):
            command = ["ctr", "--namespace=k8s.io", "images", "import", "-"]
            subprocess.run(command, input=archive, check=True, stdout=subprocess.DEVNULL)

    def lend_triton(self):
        """From now on, NVIDIA's image runs the real Triton from NVIDIA's wheel."""
        command, environment = triton_install.on_this_machine(False, print)
        variables = {name: environment[name] for name in ("PATH", "LD_LIBRARY_PATH", "PYTHONNOUSERSITE")}
        (self.exchange / "triton.json").write_text(json.dumps([command, variables]))

    def signal_step(self, number):
        """To the process of the step that is measuring. The sandbox holds no process but the tests' own."""
        for process in psutil.process_iter(["cmdline", "name"]):
            if process.info["name"].startswith("python") and "measure" in (process.info["cmdline"] or []):
                process.send_signal(number)

    def add_share(self, name):
        """A volume of the class `shared`. Like a new NFS share it belongs to root."""
        (folder := self.folder / name).mkdir(mode=0o755)
        kind = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "shared"}}
        self.kube.apply(kind | {"provisioner": "nfs.example.org"})
        spec = {"capacity": {"storage": "1Ti"}, "accessModes": ["ReadWriteMany"], "storageClassName": "shared"}
        volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}}
        self.kube.apply(volume | {"spec": spec | {"hostPath": {"path": str(folder)}}})
        return folder
