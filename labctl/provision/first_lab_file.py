"""`labctl init`: a first lab.yaml, with what an existing cluster can tell about itself."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import yaml

from labctl.core import gpus
from labctl.core.errors import InputError
from labctl.kube import health
from labctl.kube.client import Kube, Object, contexts, labels_of, name_of
from labctl.lab.cluster import Say
from labctl.lab.config import GPU_LABEL
from labctl.system import bundle

# Labels that tell a node's GPU. A pool's own come first: NVIDIA's are missing while it has no node.
_NAMING = (GPU_LABEL, "cloud.google.com/gke-accelerator", "k8s.amazonaws.com/accelerator", "nvidia.com/gpu.product")
_TYPE = "node.kubernetes.io/instance-type"
_PASSING_TAINTS = re.compile(r"node\.kubernetes\.io/|.*ClusterAutoscaler")
_MANY_WRITERS = re.compile(r"nfs|efs|filestore|azure-?file|file\.csi|cephfs|manila|juicefs|gluster|lustre|weka")

_CLOUDS: dict[str, dict[str, Any]] = {
    "selectel": {"region": "ru-7", "gpus": {"t4": {"flavor": "3031", "zone": "ru-7a", "max_count": 1, "price": None}}},
    "gke": {
        "project": None,
        "region": "us-central1",
        "gpus": {
            "l4": {"flavor": "g2-standard-8", "accelerator": "nvidia-l4", "zone": "us-central1-b"}
            | {"max_count": 1, "price": None}
        },
    },
}
_COMMENTS = {
    "price": "Of one GPU for an hour.",
    "max_count": "The most GPUs that benchmarks hold at once.",
    "nfs": "host:/path; or name a storage_class that offers ReadWriteMany.",
    "project": "The project's id.",
    "gpu_operator": "full installs drivers too; metrics only DCGM and node labels; none nothing.",
}


def init(
    lab_file: Path, provider: str, context: str | None, kubeconfig: Path | None, storage: Object, say: Say
) -> None:
    if lab_file.exists():
        raise InputError(f"{lab_file} exists; remove it, or name another with --lab")
    if provider == "existing":
        fields = _discovered(context, kubeconfig, storage, say)
    elif context or kubeconfig or storage:
        raise InputError("--context, --kubeconfig, --nfs and --storage-class are for provider existing")
    else:
        fields = _CLOUDS[provider]
    text = yaml.safe_dump({"provider": provider} | fields, sort_keys=False).replace(": null\n", ":\n")
    for name, comment in _COMMENTS.items():
        text = re.sub(rf"(?m)^( *{name}:.*)$", rf"\1  # {comment}", text)
    try:
        with lab_file.open("x", encoding="utf-8") as file:  # One may have appeared while the cluster was read.
            file.write(text)
        if provider == "selectel":
            _write_envrc(lab_file.parent, say)
    except OSError as error:
        raise InputError(f"cannot write {error.filename}: {error.strerror}") from error


def _write_envrc(folder: Path, say: Say) -> None:
    if (envrc := folder / ".envrc").exists():
        return
    with (folder / ".gitignore").open("a") as ignored:
        ignored.write("\n.envrc\n")
    envrc.touch(0o600)
    lines = (bundle.ROOT / "terraform" / "selectel" / ".envrc.example").read_text().splitlines(keepends=True)
    envrc.write_text("".join(lines[1:]))
    say(f"Wrote {envrc}, which git ignores: fill in the login and `source` it")


def _discovered(context: str | None, kubeconfig: Path | None, storage: Object, say: Say) -> Object:
    if not context:
        raise InputError(
            f"name the cluster with --context; the kubeconfig has {', '.join(contexts(kubeconfig)) or 'none'}"
        )
    kube = Kube("", context, kubeconfig)
    nodes = kube.find("Node")
    found = _gpus([node for node in nodes if health.gpus_of(node) or labels_of(node).keys() & _NAMING], say)
    if not found:
        say("No node shows a GPU: list yours under `gpus`, each with a node_selector")
    shared = [name_of(each) for each in kube.find("StorageClass") if _MANY_WRITERS.search(each["provisioner"])]
    fields: Object = {"context": context} | ({"kubeconfig": str(kubeconfig.absolute())} if kubeconfig else {})
    fields["storage"] = storage or ({"storage_class": shared[0]} if shared else {"nfs": None})
    # GKE's own driver lies where the operator does not look.
    on_gke = any("cloud.google.com/gke-nodepool" in labels_of(node) for node in nodes)
    fields["gpu_operator"] = "none" if on_gke else "metrics"
    if kube.get("RuntimeClass", "nvidia"):
        fields["runtime_class"] = "nvidia"
    return fields | {"gpus": found}


def _gpus(nodes: list[Object], say: Say) -> Object:
    groups = defaultdict(list)
    for node in nodes:
        labels = labels_of(node)
        key = next((key for key in (*_NAMING, _TYPE) if key in labels), "kubernetes.io/hostname")
        groups[key, labels.get(key, name_of(node))].append(node)
    found: Object = {}
    for (key, value), members in sorted(groups.items()):
        product = labels_of(members[0]).get("nvidia.com/gpu.product", value)
        name = stem = value if key == GPU_LABEL else gpus.of_product(product)
        while name in found:  # Two forms of one card differ in speed, and must not be measured as one.
            name = f"{stem[:32]}-{len(found) + 1}"
        if key not in _NAMING:
            say(f"No label says which GPU {value} has: rename {name} in `gpus`")
        taints = [taint for node in members for taint in node["spec"].get("taints", [])]
        keys = sorted({(t["key"], t["effect"]) for t in taints if not _PASSING_TAINTS.match(t["key"])})
        counts = [health.gpus_of(node) or 1 for node in members]
        found[name] = {
            "node_selector": {key: value},
            "tolerations": [{"key": key, "operator": "Exists", "effect": effect} for key, effect in keys],
            "per_node": max(counts),
            "max_count": sum(counts),
            "price": None,
        }
    return found
