"""What this package needs to know about a study, to run it as a workflow."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Annotated

from labctl.core.errors import InputError
from labctl.engines import ENGINES, engine_of, engines_for, managed_engines
from labctl.spec.base import Section, option
from labctl.spec.target import EngineOptions
from labctl.spec.value_types import one_of

_ENGINES = tuple(managed_engines())
_DEFAULTS = f"{engines_for(on_cluster=True)[0].name} on the cluster, {engines_for(on_cluster=False)[0].name} locally"


class WorkflowSpec(EngineOptions, ABC):
    engine: Annotated[str, one_of(*_ENGINES)] | None = option(
        Section.MODEL, "NAME", f"{', '.join(_ENGINES[:-1])} or {_ENGINES[-1]}. [{_DEFAULTS}]", choices=_ENGINES
    )

    def check(self) -> None:
        super().check()
        if self.gpu:
            engine_of(self)
        if not self.speaks_openai and self.load_tool != "builtin":
            raise InputError(
                f"{self.load_tool} needs OpenAI's API, which {self.engine} does not have; pass --tool builtin"
            )

    @property
    def speaks_openai(self) -> bool:
        """Whether the server has OpenAI's API, as far as that is known before it runs."""
        engine = engine_of(self) if self.gpu else ENGINES.get(self.engine or "")
        return engine.speaks_openai if engine else True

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
