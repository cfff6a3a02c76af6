"""The engine settings that `tune` may try."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from labctl.core import notation
from labctl.core.validation import Check

# A range of up to this many steps is listed in full. That is enough for every parallel size.
_SHORT = 32
_SYNONYMS = {"min": "low", "max": "high", "values": "choices", "options": "choices"}


@dataclass(frozen=True)
class Dimension:
    """The values of one setting: choices, or a range. A range has whole numbers if its ends and its step are whole."""

    __pydantic_config__: ClassVar[dict[str, Any]] = {"extra": "forbid", "allow_inf_nan": False}

    choices: Annotated[list[bool | int | float | str | None], Check(min_length=1, max_length=1000)] | None = None
    low: int | float | None = None
    high: int | float | None = None
    step: Annotated[int | float, Check(gt=0)] | None = None
    log: bool = False

    def __post_init__(self) -> None:
        if self.choices and self.low is self.high is self.step is None and not self.log:
            return
        if self.choices or self.low is None or self.high is None or self.low >= self.high:
            raise ValueError("give a list of choices, or `low` and a greater `high`")
        if self.log and (self.low <= 0 or self.step):
            raise ValueError("a log range must lie above 0, and takes no step")
        if self.step and not math.isclose(steps := (self.high - self.low) / self.step, round(steps)):
            raise ValueError("the step must divide the range")

    @property
    def ends(self) -> list[Any]:
        return self.choices or [self.low, self.high]

    @property
    def is_whole(self) -> bool:
        """Whether it is a range of whole numbers."""
        return all(isinstance(each, int) for each in (self.low, self.high, self.step or 1))

    def values(self, most: int) -> list[Any]:
        """The choices, or every value of a range. Empty for a range that has more than `most`."""
        if self.choices or not (step := 1 if self.is_whole and not self.step else self.step):
            return self.choices or []
        low, high = self.ends
        count = round((high - low) / step) + 1
        return [round(low + index * step, 6) for index in range(count)] if count <= most else []

    @property
    def examples(self) -> list[Any]:
        """Every value of a short range of whole numbers, or else the ends."""
        return (self.is_whole and self.values(_SHORT + 1)) or self.ends


def _dimension_fields(typed: Any) -> Any:
    if not isinstance(typed, dict):
        return {"choices": notation.listed(typed)}
    return {_SYNONYMS.get(notation.key(name), notation.key(name)): value for name, value in typed.items()}


def _setting_names(typed: Any) -> Any:
    return {notation.key(name): each for name, each in typed.items()} if isinstance(typed, dict) else typed


Space = Annotated[dict[str, Annotated[Dimension, Check(_dimension_fields)]], Check(_setting_names, max_length=50)]


def without(space: Mapping[str, Dimension], fixed: Iterable[str]) -> dict[str, Dimension]:
    names = set(map(notation.key, fixed))
    return {name: each for name, each in space.items() if name not in names}


def combinations(space: Mapping[str, Dimension], most: int) -> list[dict[str, Any]]:
    """Every combination of the dimensions' examples. Empty if there are more than `most`."""
    examples = [each.examples for each in space.values()]
    if math.prod(map(len, examples)) > most:
        return []
    return [dict(zip(space, values, strict=True)) for values in itertools.product(*examples)]


def doubling(low: int, high: int) -> Dimension:
    return Dimension(low=low, high=high, log=True)
