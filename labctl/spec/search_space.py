"""The engine settings that `tune` may try."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from labctl.core import notation

USUAL_TRIALS = 20
# Long enough for every parallel size.
_SHORT = 32
Value = bool | int | float | str | None


class Dimension(BaseModel):
    """Choices, or a range. A range is of whole numbers if its ends and its step are."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    choices: Annotated[list[Value], Field(min_length=1, max_length=1000)] | None = None
    low: int | float | None = None
    high: int | float | None = None
    step: Annotated[int | float, Field(gt=0)] | None = None
    log: bool = False

    @model_validator(mode="before")
    @classmethod
    def _as_typed(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return {"choices": notation.listed(given)}
        names = {"min": "low", "max": "high", "values": "choices", "options": "choices"}
        return {names.get(notation.key(name), notation.key(name)): value for name, value in given.items()}

    @model_validator(mode="after")
    def _is_one_or_the_other(self) -> Self:
        if self.choices and self.low is self.high is self.step is None and not self.log:
            return self
        if self.choices or self.low is None or self.high is None or self.low >= self.high:
            raise ValueError("give a list of choices, or `low` and a greater `high`")
        if self.log and (self.low <= 0 or self.step):
            raise ValueError("a log range must lie above 0, and takes no step")
        if self.step and not math.isclose(steps := (self.high - self.low) / self.step, round(steps)):
            raise ValueError("the step must divide the range")
        return self

    @property
    def ends(self) -> list[Any]:
        return self.choices or [self.low, self.high]

    @property
    def examples(self) -> list[Any]:
        """Every value of a short range of whole numbers, and else the ends."""
        low, high, step = self.low, self.high, self.step or 1
        if isinstance(low, int) and isinstance(high, int) and isinstance(step, int) and high - low <= _SHORT * step:
            return list(range(low, high + 1, step))
        return self.ends


def _named(given: Any) -> Any:
    return {notation.key(name): each for name, each in given.items()} if isinstance(given, dict) else given


Space = Annotated[dict[str, Dimension], BeforeValidator(_named), Field(max_length=50)]


def without(space: Mapping[str, Dimension], fixed: Iterable[str]) -> dict[str, Dimension]:
    names = set(map(notation.key, fixed))
    return {name: each for name, each in space.items() if name not in names}


def combinations(space: Mapping[str, Dimension], most: int) -> list[dict[str, Any]]:
    """Of the dimensions' examples. Empty if there are more than `most`."""
    examples = [each.examples for each in space.values()]
    if math.prod(map(len, examples)) > most:
        return []
    return [dict(zip(space, values, strict=True)) for values in itertools.product(*examples)]


def doubling(low: int, high: int) -> Dimension:
    return Dimension(low=low, high=high, log=True)
