"""The step of a workflow that this process runs."""

import functools
from dataclasses import dataclass
from pathlib import Path

from labctl.cluster import releases, shared_state
from labctl.cluster.gpu_meter import GpuMeter
from labctl.cluster.workflow import Branch
from labctl.core.errors import LabError
from labctl.kube import health
from labctl.kube.client import Object, name_of
from labctl.kube.labels import BENCHMARK_LABEL
from labctl.lab.cluster import Cluster


@dataclass(frozen=True)
class Step:
    """The pod that this process runs in, and its workflow."""

    cluster: Cluster
    pod: Object
    workflow: Object

    @property
    def benchmark(self) -> str:
        return name_of(self.workflow)

    @property
    def left_s(self) -> float:
        """The time until the workflow's deadline."""
        elapsed_s = health.age_s(self.workflow["status"]["startedAt"])
        return float(self.workflow["spec"]["activeDeadlineSeconds"]) - elapsed_s

    @property
    def folder(self) -> Path:
        return shared_state.folder_of(self.benchmark)

    @functools.cached_property
    def meter(self) -> GpuMeter:
        return GpuMeter(self.cluster.kube, self.benchmark)

    def remove_leftovers(self, branch: Branch | None = None) -> None:
        """Removes the engines that lost pods left behind, and counts their GPU time until now."""
        selector = f"{BENCHMARK_LABEL}={self.benchmark}" + (f",{releases.BRANCH_LABEL}={branch.key}" if branch else "")
        for release in releases.find(self.cluster.kube, selector):
            has_gpus = bool(releases.parts(self.cluster.kube, "Pod", release))
            try:
                releases.free_gpus(self.cluster.kube, release)
                self.cluster.helm.uninstall(self.cluster.kube, release)
            except LabError:
                if branch:  # The branch's next engine must not start beside this one. Otherwise the operator cleans up.
                    raise
            if has_gpus:
                self.meter.close(release)
