"""What this package needs to know about a study, to run it as a workflow."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from labctl.core.errors import InputError
from labctl.core.validation import Check
from labctl.engines import ENGINES, engine_of, engines_for, managed_engines
from labctl.engines.engine import ManagedEngine
from labctl.spec.base import Section, option
from labctl.spec.matrix import LENGTHS, MatrixOptions
from labctl.spec.target import EngineOptions
from labctl.spec.value_types import Values, one_of
from labctl.spec.variants import variants_of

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
        self.check_varied_settings(lambda engine, settings: engine.parse_settings(settings))

    def check_varied_settings(self, check: Callable[[ManagedEngine, dict[str, Any]], object]) -> None:
        """Refuses a value that fails `check` with every engine. If some accept it, the others' variants are skipped."""
        if not self.gpu:
            return
        firsts = {each.engine: each for each in reversed(self.combinations)}
        engines = [engine_of(self.changed(**self.changes_for(each, self.site))) for each in firsts.values()]
        for name, values in self.vary.items():
            for value in values if name not in LENGTHS else ():
                errors = []
                for engine in engines:
                    try:
                        check(engine, {} if value is None else {name: value})
                    except InputError as error:
                        errors.append(error)
                if len(errors) == len(engines):
                    typed = f"{name}={self.name_of(name, value).removeprefix(f'{name}=')}"
                    raise InputError(f"--vary {typed} is not a valid setting ({errors[0]})")
