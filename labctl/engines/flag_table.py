"""The flags of one release of an engine's argument parser, and the values that each takes."""

import operator
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from labctl.core import notation
from labctl.core.errors import InputError, suggestion

_KINDS = {"number": "a number", "integer": "a whole number", "object": "a JSON object"}
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


class Flag(msgspec.Struct, forbid_unknown_fields=True):
    """A flag, or one key of a flag that takes JSON."""

    # A switch takes no value. `off` is its negative form, if it has one.
    switch: bool = False
    off: str | None = None
    # For a negative form, such as disable_prefix_caching: the switch that it turns off.
    opposite_of: str | None = None
    # For an alias: the main name of the flag.
    same_as: str | None = None
    # The kinds of value that it takes, as `_kind_of` names them. Empty if it takes any.
    kinds: list[str] = []
    choices: list[str] = []
    any_case: bool = False
    # As in argparse.
    nargs: str | int | None = None
    bounds: dict[str, float] = {}
    keys: dict[str, "Flag"] = {}


class FlagTable(msgspec.Struct):
    version: str
    flags: dict[str, Flag]
    # For messages: the engine's name, and the command that lists its flags.
    title: str = ""
    help_command: str = ""

    @classmethod
    def read(cls, file: Path, title: str, help_command: str) -> "FlagTable":
        table = msgspec.json.decode(file.read_bytes(), type=cls)
        return cls(table.version, table.flags, title, help_command)

    def words(self, name: str, value: Any) -> list[str]:
        """One setting on the command line."""
        known, option = self.flags.get(self.full_name(name) or ""), f"--{name.replace('_', '-')}"
        if value is False and known and known.switch:
            # A switch with no negative form is off unless it is given.
            off = known.off or (known.opposite_of and notation.flag(known.opposite_of))
            return [off] if off else []
        if isinstance(value, bool):
            return [option if value else f"--no-{option[2:]}"]
        if isinstance(value, list) and not (known and known.nargs is None):
            return [option, *map(notation.text_of, value)]
        return [] if value is None else [f"{option}={notation.text_of(value)}"]

    def full_name(self, name: str) -> str | None:
        """The parser also accepts a prefix of a flag's name, if only one flag has that prefix."""
        matches = [name] if name in self.flags else [each for each in self.flags if each.startswith(name)]
        return matches[0] if len(matches) == 1 else None

    def known_name(self, name: str) -> str:
        if not (full := self.full_name(name)):
            hint = suggestion(name, self.flags) or f"; `{self.help_command}` lists its settings"
            raise InputError(f"{self.title} {self.version} has no setting {name}{hint}")
        return full

    def check(self, settings: Mapping[str, Any]) -> None:
        """Raises InputError for a setting that the parser refuses. No name may have a dot."""
        for name, value in settings.items():
            flag = self.flags[self.known_name(name)]
            if value is not None:
                self._check_flag(name, flag, value)

    def _check_flag(self, name: str, flag: Flag, value: Any) -> None:
        if flag.switch:
            if not isinstance(value, bool):
                raise InputError(f"{name} should be true or false, not {notation.text_of(value)}")
            return
        if flag.nargs == "?" and value is True:
            return
        if isinstance(value, bool):
            raise InputError(f"{name} is not a switch: give it a value instead of {notation.text_of(value)}")
        values = value if isinstance(value, list) and flag.nargs not in (None, "?") else [value]
        if (isinstance(flag.nargs, int) and len(values) != flag.nargs) or (flag.nargs == "+" and not values):
            raise InputError(f"{name} should be a list of {'one or more' if flag.nargs == '+' else flag.nargs} values")
        for each in values:
            self._check_value(name, flag, each)

    def _check_value(self, name: str, flag: Flag, value: Any) -> None:
        text = notation.text_of(value)
        kind, value = _kind_of(text)
        normalised: Callable[[str], str] = str.lower if flag.any_case and text.lower() != "none" else str
        if flag.choices and normalised(text) not in map(normalised, flag.choices):
            choices = ", ".join(each for each in flag.choices if each != "None")
            raise InputError(f"{name} cannot be {text} in {self.title} {self.version}; it can be {choices}")
        if flag.kinds and not flag.choices and kind not in flag.kinds:
            wanted = next((words for each, words in _KINDS.items() if each in flag.kinds), "another kind of value")
            raise InputError(f"{name} should be {'JSON' if 'json' in flag.kinds else wanted}, not {text}")
        for bound, limit in flag.bounds.items():
            if kind in ("integer", "number", "size") and not getattr(operator, bound)(value, limit):
                raise InputError(f"{name} should be {_BOUNDS[bound]} {limit:g}, not {text}")
        if flag.keys and kind == "object":
            for typed, inner in value.items():
                if (key := typed.replace("-", "_")) not in flag.keys:
                    raise InputError(
                        f"{name} has no key {typed} in {self.title} {self.version}{suggestion(key, flag.keys)}"
                    )
                if inner is not None:
                    self._check_value(f"{name}.{key}", flag.keys[key], inner)


def size_of(value: Any) -> int | None:
    """A count with a suffix, as vLLM reads it: 2k is 2,000 and 2K is 2,048."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgt])|(\d+)([KMGT])", str(value)):
        number, suffix = match[1] or match[3], match[2] or match[4]
        base = 1000 if suffix.islower() else 1024
        return int(float(number) * base ** ("kmgt".index(suffix.lower()) + 1))
    return None


def _kind_of(text: str) -> tuple[str, Any]:
    """The kind of value that a word on the command line is, and that value."""
    if text in ("", "None"):
        return "none", None
    if (size := size_of(text)) is not None:
        return "size", size
    for kind, convert in (("integer", int), ("number", float), ("json", msgspec.json.decode)):
        try:
            value = convert(text)
        except ValueError:
            continue
        return "object" if isinstance(value, dict) else kind, value
    return "text", text
