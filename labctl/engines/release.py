"""One start of an engine on the cluster."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labctl.engines.engine import ManagedEngine, Settings
from labctl.kube.labels import GPU_RESOURCE
from labctl.lab.cluster import Cluster, render
from labctl.models import lora
from labctl.spec.target import EngineOptions

# Every engine and every router listens here in its pod.
POD_PORT = 8000
# A run stores these among its engine settings, but no engine has them.
STORED_BY_LABCTL = ("replicas", "adapter")
# The smallest common nodes have 4 vCPUs for each GPU, and the node's own pods take part of one.
_MAX_CORES_PER_GPU = 3


@dataclass(frozen=True)
class Release:
    """All that an engine needs to create its pods. `spec` names one model and one GPU."""

    engine: ManagedEngine
    cluster: Cluster
    spec: EngineOptions
    folders: lora.ModelFolders
    settings: Settings
    name: str
    # These must be on the Deployment and its pods, so that labctl can find and remove them.
    labels: dict[str, str]
    # A folder on the share for this release alone.
    scratch: Path

    def template_values(self) -> dict[str, Any]:
        """What every engine's template can use, besides `lab` and `pod`."""
        engine = {
            "release": self.name,
            "labels": self.labels,
            "resources": pod_resources(self.engine, self.spec, self.folders, self.settings),
            "model": self.spec.model[0],
            "weights": escaped(self.folders.base),
            "settings": dict(self.settings),
            "port": POD_PORT,
            "ready_path": self.engine.ready_path,
        }
        return {"engine": engine, "placement": self.cluster.lab.placement(self.spec.site)}

    def create(self, template: str, **values: Any) -> None:
        for each in render(self.cluster.lab, template, **self.template_values(), **values):
            self.cluster.kube.create(each)


def escaped(argument: str) -> str:
    """For a container's command, where Kubernetes expands $(NAME) and reads $$ as $."""
    return argument.replace("$", "$$")


def pod_resources(
    engine: ManagedEngine, spec: EngineOptions, folders: lora.ModelFolders, settings: Settings
) -> dict[str, Any]:
    """Requests only, with no limits: they must fit the smallest node of each GPU, and must never throttle."""
    gpus = engine.gpus_per_replica(spec, settings)
    # The weights pass through memory one shard at a time.
    weights_bytes = sum(file.stat().st_size for file in Path(folders.base).iterdir() if file.is_file())
    memory_gib = math.ceil(min(4 + weights_bytes / 2**31, 10 * gpus))
    cores = min(engine.busy_processes(settings), _MAX_CORES_PER_GPU * gpus)
    return {"cpu": str(cores), "memory": f"{memory_gib}Gi", GPU_RESOURCE: gpus} | {
        name: amount for name, amount in spec.resources.items() if name != "gpu"
    }
