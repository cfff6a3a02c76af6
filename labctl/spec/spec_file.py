"""Reads a spec file. `Spec.parse` validates its fields."""

from pathlib import Path
from typing import Any

from labctl.core import notation
from labctl.core.errors import InputError
from labctl.files.yaml_file import read_mapping

_PATHS = ("trace", "prompts", "ca_cert", "results")
_NAMES_OR_PATHS = ("model", "adapter", "tokenizer")


def read_spec_file(path: Path) -> dict[str, Any]:
    """Paths in the file are relative to the file's folder."""
    fields = {notation.key(key): value for key, value in read_mapping(path).items() if value is not None}
    for name in fields.keys() & _PATHS:
        fields[name] = path.parent / Path(str(fields[name])).expanduser()
    for name in fields.keys() & _NAMES_OR_PATHS:
        values = [
            str(path.parent.resolve() / value) if str(value).startswith(("./", "../")) else value
            for value in notation.listed(fields[name])
        ]
        fields[name] = values if isinstance(fields[name], list) else values[0]
    if isinstance(fields.get("space"), str):
        fields["space"] = read_space(str(path.parent / fields["space"]))
    return fields


def read_space(given: str) -> dict[str, Any]:
    """A file, or the mapping itself in JSON. A file may hold it under `space`."""
    try:
        space = notation.json_pairs(given) if given.lstrip().startswith("{") else read_mapping(Path(given).expanduser())
    except ValueError as error:
        raise InputError(f"--space is neither a file nor JSON: {error}") from None
    inner = space.get("space") if len(space) == 1 else None
    return inner if isinstance(inner, dict) else space
