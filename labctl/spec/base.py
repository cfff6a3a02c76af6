"""How an option is declared, and how a spec is parsed, changed and written out."""

import contextlib
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import Enum
from pathlib import PurePath
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform

from labctl.core import notation, validation
from labctl.core.errors import InputError, suggestion
from labctl.core.notation import flag


class Section(Enum):
    """The headings of a command's help, in order."""

    MODEL = "Model and engine"
    CLUSTER = "On the cluster"
    SEARCH = "Search"
    LOAD = "Load"
    LENGTH = "Length of a point (by default, at least 60s and until its figures are steady)"
    REQUESTS = "Requests"
    ANSWERS = "Answers"
    CLIENT = "Endpoint and client"
    RESULTS = "Targets, prices and results"


class Option(NamedTuple):
    """How a field is offered on the command line, and which other options it can be combined with."""

    section: Section
    # Empty for a flag that takes no value.
    metavar: str
    help: str
    repeatable: bool = False
    # For shell completion.
    choices: Sequence[str] = ()
    # At least one of these must be given with it.
    needs: Sequence[str] = ()
    # None of these may be given with it.
    excludes: Sequence[str] = ()
    # Exactly one option of a group must be given. One on the command line replaces the spec file's choice.
    one_of: str = ""
    cluster_only: bool = False
    # Whether an error must not repeat its value.
    sensitive: bool = False


class Field(NamedTuple):
    default: Any
    # None for an internal field.
    option: Option | None = None
    type: Any = None


def option(section: Section, metavar: str, text: str, *, default: Any = None, **details: Any) -> Any:
    """Declares a field that the user can set. `details` are the other attributes of `Option`."""
    return Field(default, Option(section, metavar, text, **details))


def internal(default: Any) -> Any:
    """Declares a field that the user cannot set, unless a study declares it again as an option."""
    return Field(default)


def _copy(default: Any) -> Any:
    return default.copy() if isinstance(default, list | dict) else default


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Spec:
    """A set of options. Each subclass adds the fields that it declares; times are in seconds.

    A spec cannot be modified. It is made by `parse` or `changed`, and both check it.
    """

    # The study's name, as in the command and in the key `study`.
    name: ClassVar[str]
    fields: ClassVar[dict[str, Field]] = {}

    _declared: ClassVar[dict[str, Field]]
    # The fields that were set, even if to their default.
    explicit: frozenset[str]

    def __init_subclass__(cls) -> None:
        # A dataclass would do this too, but building one for each part would slow down every command's start.
        declared = {name: each for name, each in vars(cls).items() if isinstance(each, Field)}
        cls._declared = {name: field._replace(type=cls.__annotations__[name]) for name, field in declared.items()}
        cls.fields = {}
        for part in reversed(cls.__mro__):
            own = vars(part).get("_declared", {})  # A field that is declared again takes its new place in the help.
            cls.fields = {name: field for name, field in cls.fields.items() if name not in own} | own

    def __init__(self, **values: Any) -> None:
        self._fill(values).check()

    def _fill(self, values: dict[str, Any]) -> Self:
        vars(self).update(self.defaults() | values, explicit=frozenset(values))
        return self

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a spec cannot be modified; use changed({name}=...)")

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and all(getattr(self, n) == getattr(other, n) for n in self.fields)

    @classmethod
    def options(cls) -> dict[str, Option]:
        return {name: field.option for name, field in cls.fields.items() if field.option}

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return {name: _copy(field.default) for name, field in cls.fields.items()}

    @classmethod
    def parse(cls, options: Mapping[str, Any], file: Mapping[str, Any] | None = None) -> Self:
        """The spec file's fields, overridden by the command's options."""
        known = cls.options()
        chosen = {known[name].one_of for name in options.keys() & known.keys()} - {""}
        kept = {k: v for k, v in (file or {}).items() if k not in known or known[k].one_of not in chosen}
        values = {}
        for name, value in (kept | dict(options)).items():
            if name not in known:
                raise InputError(f"the spec file has an unknown field {name!r}{suggestion(name, known)}")
            source = flag(name) if name in options else f"{name} in the spec file"
            values[name] = cls.validated(name, value, source)
        return cls(**values)

    @classmethod
    def validated(cls, name: str, value: Any, source: str) -> Any:
        """An option's value as the spec holds it. An error names `source` as the place to correct."""
        describe = functools.partial(_describe, source, cls.options()[name].sensitive)
        return validation.validate(cls.fields[name].type, value, describe)

    @classmethod
    def restore(cls, stored: Mapping[str, Any]) -> Self:
        """A spec that labctl wrote itself, into a run or a workflow. It was checked then, and is not checked again."""
        values = {k: v for k, v in stored.items() if k in cls.fields and v not in (None, cls.fields[k].default)}
        for name, value in values.items():
            if isinstance(value, str | dict):  # A path, an SLO or a search space is converted. The rest is plain JSON.
                with contextlib.suppress(InputError):  # A redacted secret, or a value from another tool's results.
                    values[name] = validation.validate(cls.fields[name].type, value, str)
        return cls.__new__(cls)._fill(values)

    def changed(self, **changes: Any) -> Self:
        return type(self)(**{name: getattr(self, name) for name in self.explicit} | changes)

    @property
    def given(self) -> set[str]:
        """The fields that do not have their default value."""
        return {name for name, default in self.defaults().items() if getattr(self, name) != default}

    def check(self) -> None:
        """Raises InputError if the options do not fit together. A subclass adds its own checks."""
        options = self.options()
        given = self.given & options.keys()
        for group in dict.fromkeys(each.one_of for each in options.values() if each.one_of):
            members = [name for name, each in options.items() if each.one_of == group]
            if len(given & set(members)) != 1:
                needed = f"give exactly one of {_flags(members, ', ')}"
                raise InputError(needed if len(members) > 1 else f"{flag(members[0])} is required")
        for name in sorted(given):
            if clash := sorted(given & set(options[name].excludes)):
                raise InputError(f"{flag(clash[0])} does not apply with {flag(name)}")
        for name in sorted(given):
            if options[name].needs and not self.given & set(options[name].needs):
                raise InputError(f"{flag(name)} needs {_flags(options[name].needs, ' or ')}")

    def as_file(self, names: Collection[str] | None = None) -> dict[str, Any]:
        """The options, or the fields that are named, as a spec file holds them."""
        names = self.options().keys() - {"results"} if names is None else names
        values = {name: _as_json(getattr(self, name)) for name in self.fields if name in names}
        if "slo" in values:  # A limit is always written with its unit.
            values["slo"] = {name: notation.milliseconds(limit_s) for name, limit_s in values["slo"].items()}
        return values

    def public(self) -> dict[str, Any]:
        """The study and its options, with secrets hidden."""
        from labctl.core import redaction

        return {"study": self.name} | redaction.public_fields(self.as_file())

    @classmethod
    def json_schema(cls, name: str) -> dict[str, Any]:
        return validation.adapter_for(cls.fields[name].type).json_schema()


def _as_json(value: Any) -> Any:
    import dataclasses

    if dataclasses.is_dataclass(value):
        return {
            f.name: getattr(value, f.name) for f in dataclasses.fields(value) if getattr(value, f.name) is not f.default
        }
    if isinstance(value, dict):
        return {key: _as_json(each) for key, each in value.items()}
    return str(value) if isinstance(value, PurePath) else _copy(value)


def _flags(names: Iterable[str], separator: str) -> str:
    return separator.join(map(flag, names))


def _describe(source: str, sensitive: bool, problem: validation.Problem) -> str:
    if problem.kind == "value_error" or sensitive:
        # A position in a list means nothing to the user, but the name of a setting does.
        keys = [key for key in problem.location[:1] if not key.isdecimal() and key not in problem.message]
        return f"{', '.join([source, *keys])}: {problem.message}"
    return f"{source}: {problem.message}, not {str(problem.value)[:80]!r}"
