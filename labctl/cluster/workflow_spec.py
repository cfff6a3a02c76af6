"""What this package needs to know about a study, to run it as a workflow."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Annotated

from labctl.core.errors import InputError
from labctl.spec.base import Section, option
from labctl.spec.target import EngineOptions
from labctl.spec.value_types import one_of

_ENGINES = ("llamacpp", "vllm", "triton")


class WorkflowSpec(EngineOptions, ABC):
    engine: Annotated[str, one_of(*_ENGINES)] | None = option(
        Section.MODEL, "NAME", "llamacpp, vllm or triton. [vllm on the cluster, llamacpp locally]", choices=_ENGINES
    )

    def check(self) -> None:
        super().check()
        if self.gpu and self.engine not in (None, "triton", engine := "vllm" if self.on_cluster else "llamacpp"):
            raise InputError(f"--gpu {self.site} runs {engine} or triton; start {self.engine} yourself and pass --url")
        if self.engine == "triton" and self.replicas > 1:
            raise InputError("the vLLM stack's router does not work with Triton, so it runs as one replica only")

    @property
    @abstractmethod
    def outline(self) -> str:
        """What the study does, in a few words."""

    @property
    def title_prefix(self) -> str:
        """What stands before the models and GPUs in the workflow's title."""
        return f"{self.name}: "

    @property
    def has_final_step(self) -> bool:
        """Whether one more step runs after all the branches, and weighs their runs."""
        return False

    @property
    def input_files(self) -> dict[str, Path]:
        """The files that the pods must be able to read, by the fields that name them."""
        paths = {name: getattr(self, name) for name in self.fields if name != "results"}
        return {name: path for name, path in paths.items() if isinstance(path, Path)}
