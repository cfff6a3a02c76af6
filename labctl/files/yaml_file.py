"""Reads a YAML file of settings."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from labctl.core import notation
from labctl.core.errors import InputError
from labctl.files.text import SETTINGS_LIMITS, TextFile


class _StrictLoader(yaml.SafeLoader):
    """Rejects a repeated key, because one value would be lost, and aliases, which can expand without limit."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := notation.key(key.value)) in seen:
                raise yaml.MarkedYAMLError(problem=f"{name} is given twice; keep one", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)

    def fetch_alias(self) -> None:
        raise yaml.MarkedYAMLError(problem="aliases are not supported; repeat the value", problem_mark=self.get_mark())


# A value that looks like a date, such as a --tag, stays a string.
_StrictLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        document = yaml.load(TextFile(path, SETTINGS_LIMITS).read(), _StrictLoader)
    except yaml.MarkedYAMLError as error:  # PyYAML's message quotes the line, which may hold a secret.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path} is not YAML: {str(error).splitlines()[0]}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold options as `name: value`, one on each line")
    return document
