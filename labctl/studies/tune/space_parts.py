"""Divides a search space into the settings that are simulated, and those that need a start of the engine each."""

import itertools
import math
from collections.abc import Collection, Mapping
from typing import Any

from labctl.spec.search_space import Dimension

# Up to this many combinations are all tried. From more, Optuna chooses.
MOST_LISTED = 12


def split(
    space: Mapping[str, Dimension], simulated_settings: Collection[str]
) -> tuple[dict[str, Dimension], dict[str, Dimension]]:
    """The simulator takes only numbers, so a setting with a choice such as "auto" belongs to the second part."""
    simulated = {
        name: each
        for name, each in space.items()
        if name in simulated_settings and all(isinstance(value, int | float) for value in each.ends)
    }
    return simulated, {name: each for name, each in space.items() if name not in simulated}


def listed(space: Mapping[str, Dimension]) -> list[dict[str, Any]]:
    """Every combination of the space's values. Empty if there are too many to try them all."""
    values = [each.values(MOST_LISTED) for each in space.values()]
    if math.prod(map(len, values)) > MOST_LISTED:
        return []
    return [dict(zip(space, each, strict=True)) for each in itertools.product(*values)]
