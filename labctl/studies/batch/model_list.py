"""A list of models, one on each line."""

import re
from pathlib import Path

from labctl.core.errors import InputError
from labctl.files.text import SETTINGS_LIMITS, TextFile


def read_models(path: Path) -> list[str]:
    """Blank lines and what follows a # are left out."""
    lines = TextFile(path, SETTINGS_LIMITS).lines()
    names = (re.sub(r"(^|\s)#.*", "", line).strip().strip("\"',;") for _, line in lines)
    if not (models := list(dict.fromkeys(filter(None, names)))):
        raise InputError(f"{path.name} names no model")
    return models
