"""Validates values with pydantic, and turns its errors into messages for users.

pydantic is imported only when a value is validated, because `--help` reads the same types and must start quickly.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeVar

from labctl.core.errors import InputError

if TYPE_CHECKING:
    import pydantic


class Check:
    """Marks a type, as in `Annotated[int, Check(gt=0)]`. `limits` are the arguments of pydantic's `Field`.

    `before` converts the value as it was typed, and `after` checks the result. Both raise ValueError.
    """

    def __init__(
        self, before: Callable[[Any], Any] | None = None, after: Callable[[Any], Any] | None = None, **limits: Any
    ) -> None:
        self._before, self._after, self._limits = before, after, limits

    def __get_pydantic_core_schema__(self, source: Any, handler: "pydantic.GetCoreSchemaHandler") -> Any:
        from pydantic import Field
        from pydantic_core import core_schema

        schema = handler.generate_schema(Annotated[source, Field(**self._limits)]) if self._limits else handler(source)
        if self._before:
            schema = core_schema.no_info_before_validator_function(self._before, schema)
        return core_schema.no_info_after_validator_function(self._after, schema) if self._after else schema


class Problem(NamedTuple):
    """The first thing that is wrong with a value."""

    # The keys and indexes that lead to the wrong part.
    location: tuple[str, ...]
    message: str
    # pydantic's name for the kind of error, such as `extra_forbidden`.
    kind: str
    value: Any


def validate(kind: Any, value: Any, describe: Callable[[Problem], str]) -> Any:
    """`value` as a `kind`. Raises InputError with the message that `describe` gives."""
    from pydantic import ValidationError

    try:
        return adapter_for(kind).validate_python(value)
    except ValidationError as invalid:
        error = min(invalid.errors(), key=lambda each: each["type"] != "extra_forbidden")
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
    raise InputError(describe(Problem(tuple(map(str, error["loc"])), message, error["type"], error["input"])))


@functools.cache
def adapter_for(kind: Any) -> "pydantic.TypeAdapter[Any]":
    from pydantic import BaseModel, ConfigDict, TypeAdapter

    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return TypeAdapter(kind)
    return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True))
