"""What this package needs to know about a study, to run it as a workflow."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from labctl.core.errors import InputError
from labctl.core.validation import Check
from labctl.engines import ENGINES, engine_of, engines_for, managed_engines
from labctl.spec.base import Section, option
from labctl.spec.matrix import LENGTHS, MatrixOptions
from labctl.spec.target import EngineOptions
from labctl.spec.value_types import Values, one_of
from labctl.spec.variants import variants_of

if TYPE_CHECKING:
    from labctl.lab.config import Lab

_ENGINES = tuple(managed_engines())
_DEFAULTS = f"{engines_for(on_cluster=True)[0].name} on the cluster, {engines_for(on_cluster=False)[0].name} locally"
_ENGINE_HELP = f"{', '.join(_ENGINES[:-1])} or {_ENGINES[-1]}. [{_DEFAULTS}]"
_EngineName = Annotated[str, one_of(*_ENGINES)]


class WorkflowSpec(EngineOptions, ABC):
    engine: _EngineName | None = option(Section.MODEL, "NAME", _ENGINE_HELP, choices=_ENGINES)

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


class MatrixSpec(WorkflowSpec, MatrixOptions):
    """The part that gives a study --vary, --engine A,B and --url NAME=URL. List it just after the study's base class.

    The study's `run` gets the narrowed spec of one variant, and its `conclude` gets the whole matrix.
    """

    engine: Annotated[Values[_EngineName], Check(after=lambda names: [*dict.fromkeys(names)] or None)] | None = option(  # type: ignore[assignment]
        Section.MODEL, "NAME,NAME", _ENGINE_HELP, repeatable=True, choices=_ENGINES
    )

    @property
    def speaks_openai(self) -> bool:
        """One tool sends the load to all the variants, so that their figures can be compared."""
        return all(each.spec.speaks_openai for each in variants_of(self)) if self.is_matrix else super().speaks_openai

    def check_matrix(self) -> None:
        super().check_matrix()
        if self.gpu and not self.on_cluster:  # On the cluster it is checked once the lab is known.
            self.check_varied_settings(None)

    def check_varied_settings(self, lab: "Lab | None") -> None:
        """Refuses a value that no engine accepts. If some accept it, the variants of the others are skipped later."""
        engines = list(dict.fromkeys(engine_of(each.spec) for each in variants_of(self)))
        values = [(name, value) for name in self.vary if name not in LENGTHS for value in self.vary[name]]
        for name, value in values:
            errors = []
            for engine in engines:
                try:
                    engine.check_values(engine.parse_settings({} if value is None else {name: value}), lab)
                except InputError as error:
                    errors.append(error)
            if len(errors) == len(engines):
                shown = self.name_of(name, value).removeprefix(f"{name}=")
                raise InputError(f"--vary {name}={shown} is not a valid setting ({errors[0]})")
