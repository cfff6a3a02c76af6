"""A lab in a Kubernetes cluster that the user already has."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from labctl.lab.config import GPU_TOLERATION, Gpu, Gpus, Interval, LoadPods, NodeSelector, Placement, Toleration
from labctl.lab.providers.interface import InitOptions, ProviderLab
from labctl.spec.value_types import Name


class ExistingGpu(Gpu):
    node_selector: NodeSelector = Field(min_length=1)
    tolerations: list[Toleration] = Field(default=[])


class ExistingLoadPods(LoadPods):
    node_selector: NodeSelector = Field(default={})
    tolerations: list[Toleration] = Field(default=[])


class ExistingLab(ProviderLab):
    context: Name
    kubeconfig: Path | None = Field(default=None, exclude=True)
    gpus: Gpus[ExistingGpu] = Field(default={})
    load: ExistingLoadPods = ExistingLoadPods()
    scale_down: Interval = 0

    @classmethod
    def initial_fields(cls, options: InitOptions, say: Callable[[str], None]) -> dict[str, Any]:
        from labctl.lab.providers.inspection import inspect_cluster  # The Kubernetes client is slow to import.

        return inspect_cluster(options, say)

    @model_validator(mode="after")
    def _check_storage(self) -> Self:
        if bool(self.storage.nfs) == bool(self.storage.storage_class):
            raise ValueError("give exactly one of storage.nfs (host:/path) and storage.storage_class (ReadWriteMany)")
        return self

    @property
    def location(self) -> str:
        return f"in context {self.context}"

    def kube_context(self, lab_file: Path) -> tuple[str, Path | None]:
        return self.context, self.kubeconfig and lab_file.absolute().parent / self.kubeconfig.expanduser()

    def placement(self, gpu: str) -> Placement:
        if not (pool := self.gpus.get(gpu)):
            return super().placement(gpu)
        return Placement(node_selector=pool.node_selector, tolerations=pool.tolerations or [GPU_TOLERATION])

    @property
    def load_placement(self) -> Placement:
        return Placement(node_selector=self.load.node_selector, tolerations=self.load.tolerations)

    @property
    def router_cpu(self) -> str:
        """A router can use one core, and here it need not share one node with the others."""
        return "1000m"
