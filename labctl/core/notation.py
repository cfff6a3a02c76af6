"""How values are written in options and spec files: `500ms`, `1,2,4`, `KEY=VALUE`.

Each function takes the typed text, or the value that YAML has already parsed. Anything else
passes through untouched, for the spec to refuse. The help imports this module, so json is imported only when needed.
"""

import re
from collections.abc import Callable
from typing import Any

from labctl.core.gpus import slug

_UNITS_S = {"ms": 0.001, "s": 1.0, "sec": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}


def seconds(value: Any) -> Any:
    """`90`, `1.5m` or `500ms`, in seconds."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(-?\d*\.?\d+)\s*([a-z]*)", value.strip().lower())
    if not match or (match[2] and match[2] not in _UNITS_S):
        raise ValueError(f"{value!r} is not a time; write it like 500ms, 30s, 5m or 1h")
    return float(match[1]) * _UNITS_S[match[2] or "s"]


def limit_seconds(value: Any) -> Any:
    """A latency limit. It must have a unit, because `500` could mean seconds or milliseconds."""
    if value is None or (isinstance(value, str) and value.strip()[-1:].isalpha()):
        return seconds(value)
    raise ValueError(f"{value} needs a unit, such as {value}ms or {value}s")


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def comma_listed(value: Any) -> list[Any]:
    """One value, `a,b`, or a list of either, as a flat list."""
    items: list[Any] = []
    for item in listed(value):
        items += [part.strip() for part in item.split(",") if part.strip()] if isinstance(item, str) else [item]
    return items


def pairs(value: Any, read: Callable[[str], Any] = str) -> dict[Any, Any]:
    """A mapping, or `KEY=VALUE` texts, as a mapping. `read` converts a typed value."""
    found: list[tuple[Any, Any]] = []
    for item in listed(value):
        if isinstance(item, dict):
            found += item.items()
        elif isinstance(item, str) and "=" in item:
            key, _, text = item.partition("=")
            found.append((key.strip(), read(text.strip())))
        else:  # What follows the name may be a secret.
            raise ValueError(f"write {re.split(r'[: ]', str(item))[0][:40]!r} in the form KEY=VALUE")
    return _without_repeats(found)


def json_pairs(value: Any) -> dict[Any, Any]:
    """Like `pairs`, but a typed value is read as JSON if it is JSON; so is a whole `{…}` object."""
    import json

    items = [json.loads(each) if isinstance(each, str) and each.lstrip()[:1] == "{" else each for each in listed(value)]
    return pairs(items, _json_or_text)


def json_values(text: str) -> list[Any]:
    """`a,b` as a list of values, each read as in `json_pairs`. A comma inside a JSON value does not divide it."""
    import json

    try:
        return list(json.loads(f"[{text}]"))
    except ValueError:
        return [_json_or_text(each) for each in comma_listed(text)]


def _without_repeats(items: list[tuple[Any, Any]]) -> dict[Any, Any]:
    seen = set()
    for name, _ in items:
        if (plain := key(name).replace("_", "")) in seen:
            raise ValueError(f"{name} is given more than once; keep one value")
        seen.add(plain)
    return dict(items)


def _json_or_text(text: str) -> Any:
    import json

    if text.lower() in ("true", "false", "null"):
        return json.loads(text.lower())
    try:
        return json.loads(text)
    except ValueError as error:
        if text.startswith(("{", "[")):
            raise ValueError(f"a value is not valid JSON: {error}") from None
        return text


def headers(value: Any) -> dict[str, str]:
    """`Name: value` or `Name=value` texts, or a mapping. No error repeats a value: it may be a secret."""
    found = []
    for item in listed(value):
        for line in [f"{k}:{v}" for k, v in item.items()] if isinstance(item, dict) else [str(item)]:
            match = re.fullmatch(r"\s*([\w!#$%&'*+.^`|~-]+)\s*[:=]([\t -~]*)", line, re.ASCII)
            if not match:
                raise ValueError("write a header as 'Name: value', on one line, in ASCII")
            found.append((match[1], match[2].strip()))
    return _without_repeats(found)


def milliseconds(limit_s: float) -> str:
    """A latency limit, as `limit_seconds` reads it back."""
    return f"{limit_s * 1000:.10g}ms"


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def key(name: object) -> str:
    """A field's name however it was typed: `Input-Tokens` is `input_tokens`."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lstrip("-").lower())


def short_name(model: str) -> str:
    """The last part of a hub id or a path."""
    return model.rstrip("/").rpartition("/")[2]


def text_of(value: Any) -> str:
    """A value as the user would type it, and as `json_pairs` reads it back."""
    import json

    return value if isinstance(value, str) else json.dumps(value)


def model_slug(model: str) -> str:
    """A short form of the model's name that Kubernetes accepts inside an object's name."""
    return slug(short_name(model))[:20].strip("-")
