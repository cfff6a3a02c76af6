"""Validates values with pydantic, and turns its errors into messages for users.

pydantic is imported only when a value is validated, because `--help` reads the same types and must start quickly.
"""

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from labctl.core.errors import InputError

if TYPE_CHECKING:
    import pydantic

T = TypeVar("T")


class Check:
    """Marks a type, as in `Annotated[int, Check(gt=0)]`. `limits` are the arguments of pydantic's `Field`.

    `before` converts the value as it was typed, and `after` checks the result. Both raise ValueError.
    """

    # With this, pydantic applies each annotation that iterating over it gives.
    __is_annotated_types_grouped_metadata__ = True

    def __init__(
        self, before: Callable[[Any], Any] | None = None, after: Callable[[Any], Any] | None = None, **limits: Any
    ) -> None:
        self._before, self._after, self._limits = before, after, limits

    def __iter__(self) -> Iterator[object]:
        from pydantic import AfterValidator, BeforeValidator, Field

        yield from Field(**self._limits).metadata
        if self._before:
            yield BeforeValidator(self._before)
        if self._after:
            yield AfterValidator(self._after)


class Problem(NamedTuple):
    """The first thing that is wrong with a value."""

    # The keys and indexes that lead to the wrong part.
    location: tuple[str, ...]
    message: str
    # pydantic's name for the kind of error, such as `extra_forbidden`.
    kind: str
    value: Any


def validate(kind: type[T], value: Any, describe: Callable[[Problem], str]) -> T:
    """`value` as a `kind`. Raises InputError with the message that `describe` gives."""
    from pydantic import ValidationError

    try:
        return cast(T, adapter_for(cast(Any, kind)).validate_python(value))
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
