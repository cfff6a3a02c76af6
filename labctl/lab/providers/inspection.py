"""Inspects an existing cluster, to write the first lab.yaml for it."""

import re
from collections import defaultdict
from collections.abc import Callable

from labctl.core import gpus
from labctl.core.errors import InputError
from labctl.kube import health
from labctl.kube.client import Kube, Object, contexts, labels_of, name_of
from labctl.kube.labels import GPU_LABEL
from labctl.lab.providers.interface import InitOptions

# Labels that name a node's GPU. A pool's own labels come first, because NVIDIA's are missing while it has no node.
_GPU_LABELS = (GPU_LABEL, "cloud.google.com/gke-accelerator", "k8s.amazonaws.com/accelerator", "nvidia.com/gpu.product")
_INSTANCE_TYPE = "node.kubernetes.io/instance-type"
_TEMPORARY_TAINTS = re.compile(r"node\.kubernetes\.io/|.*ClusterAutoscaler")
# The provisioners that offer ReadWriteMany.
_SHARED_STORAGE = re.compile(r"nfs|efs|filestore|azure-?file|file\.csi|cephfs|manila|juicefs|gluster|lustre|weka")


def inspect_cluster(options: InitOptions, say: Callable[[str], None]) -> Object:
    if not options.context:
        known = ", ".join(contexts(options.kubeconfig)) or "none"
        raise InputError(f"name the cluster with --context; the kubeconfig has {known}")
    kube = Kube("", options.context, options.kubeconfig)
    nodes = kube.find("Node")
    pools = _gpu_pools([node for node in nodes if health.gpus_of(node) or labels_of(node).keys() & _GPU_LABELS], say)
    if not pools:
        say("No node has a GPU at the moment. List your GPUs under `gpus`, each with a node_selector.")
    fields: Object = {"context": options.context}
    if options.kubeconfig:
        fields["kubeconfig"] = str(options.kubeconfig.absolute())
    fields["storage"] = _storage(kube, options)
    # GKE installs its driver where the GPU operator does not look for it.
    on_gke = any("cloud.google.com/gke-nodepool" in labels_of(node) for node in nodes)
    fields["gpu_operator"] = "none" if on_gke else "metrics"
    if kube.get("RuntimeClass", "nvidia"):
        fields["runtime_class"] = "nvidia"
    return fields | {"gpus": pools}


def _storage(kube: Kube, options: InitOptions) -> Object:
    given = {"nfs": options.nfs, "storage_class": options.storage_class}
    if any(given.values()):
        return {name: value for name, value in given.items() if value}
    shared = [name_of(each) for each in kube.find("StorageClass") if _SHARED_STORAGE.search(each["provisioner"])]
    return {"storage_class": shared[0]} if shared else {"nfs": None}


def _gpu_pools(nodes: list[Object], say: Callable[[str], None]) -> Object:
    groups = defaultdict(list)
    for node in nodes:
        labels = labels_of(node)
        key = next((key for key in (*_GPU_LABELS, _INSTANCE_TYPE) if key in labels), "kubernetes.io/hostname")
        groups[key, labels.get(key, name_of(node))].append(node)
    pools: Object = {}
    for (key, value), members in sorted(groups.items()):
        product = labels_of(members[0]).get("nvidia.com/gpu.product", value)
        name = stem = value if key == GPU_LABEL else gpus.of_product(product)
        while name in pools:  # Two variants of a card differ in speed, so each needs its own name.
            name = f"{stem[:32]}-{len(pools) + 1}"
        if key not in _GPU_LABELS:
            say(f"No label says which GPU {value} has. Rename {name} under `gpus` to that GPU.")
        taints = [taint for node in members for taint in node["spec"].get("taints", [])]
        keys = sorted({(t["key"], t["effect"]) for t in taints if not _TEMPORARY_TAINTS.match(t["key"])})
        counts = [health.gpus_of(node) or 1 for node in members]
        pools[name] = {
            "node_selector": {key: value},
            "tolerations": [{"key": key, "operator": "Exists", "effect": effect} for key, effect in keys],
            "per_node": max(counts),
            "max_count": sum(counts),
            "price": None,
        }
    return pools
