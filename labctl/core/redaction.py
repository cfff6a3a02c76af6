"""Removes secrets and terminal escapes from text that labctl shows or stores."""

import base64
import contextlib
import functools
import html
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

HIDDEN = "<hidden>"

# A value shorter than the first limit is not treated as a secret, because hiding it would garble messages. A part of a
# secret is hidden too if it reaches the second limit.
_MIN_SECRET_LENGTH = 6
_MIN_PART_LENGTH = 8
_SECRET_NAME = re.compile(
    r"(?i:(^|[_.-])(api-?key|key|token|secret|passw(or)?d|auth|authorization|credentials?|cookie|signature))$"
    r"|[a-z](Key|Token|Secret|Password)$"
)
# API keys that can be recognised by their form alone.
_KEY = re.compile(
    r"(?:(?<=Bearer )|(?<=Basic ))(?=[\w.~+/%-]*\d|[\w.~+/%-]{20})[\w.~+/=%-]{6,}"
    r"|\b(?:sk-|hf_|nvapi-|gsk_|AIza)(?=[\w-]*[A-Z\d])[\w-]{16,}"
)
_HARMLESS_HEADERS = ("accept", "accept-language", "content-type", "user-agent")
_HEADER_FLAGS = ("-H", "--header")
_ESCAPE = re.compile(r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# Matches one character, which may be encoded for a URL, JSON or HTML.
_CHARACTER = re.compile(r"%(?:25)?([\da-fA-F]{2})|\\+u([\da-fA-F]{4})|\\+([/\"'])|(&#?\w{2,6};)|.", re.DOTALL)


def without_escapes(text: str) -> str:
    """Removes control characters, so that text from a file or a server cannot control the user's terminal."""
    return _CONTROL.sub("\ufffd", _ESCAPE.sub("", text))


def clean(text: str, secrets: Sequence[str] = ()) -> str:
    """Removes terminal escapes, `secrets` in any common encoding, and anything else that looks like an API key."""
    text = without_escapes(text)
    return _KEY.sub(HIDDEN, _hide_secret_parts(text, tuple(secrets)) if secrets else text)


def secrets_in(url: str, headers: Mapping[str, str], body: Mapping[str, Any]) -> list[str]:
    """Returns the values in a request that must be hidden if a server repeats them in an error message."""
    candidates = [*re.findall(r"(?:^|&)(?:[^&=]*=)?([^&]+)", urlsplit(url).query), *_secret_values(body)]
    for name, value in headers.items():
        if name.lower() in _HARMLESS_HEADERS:
            continue
        if value.startswith("Basic "):
            with contextlib.suppress(ValueError):
                candidates.append(base64.b64decode(value[6:]).decode().partition(":")[2])
        # A cookie is a list of name=value, and an authorization begins with its scheme.
        for word in re.split(r'[\s;,"]+', re.sub(r"^(?i:bearer|basic|token) ", "", value)):
            candidates += [word, word.partition("=")[2]]
    return [each for each in candidates if len(each) >= _MIN_SECRET_LENGTH]


def public_fields(spec: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of a spec's fields, in the form of a spec file, with every possible secret hidden."""
    fields = dict(spec)
    if headers := spec.get("header"):
        is_variable = re.compile(r"(Bearer |Basic )?\$\{\w+\}").fullmatch
        fields["header"] = {name: value if is_variable(value) else HIDDEN for name, value in headers.items()}
    for name in spec.keys() & {"body", "set", "vary"}:
        fields[name] = _hide_secret_fields(spec[name])
    for name in spec.keys() & {"url", "metrics_url"}:
        fields[name] = spec[name] and _hide_queries(spec[name])
    if spec.get("tool_arg") and arguments_hold_a_secret(spec["tool_arg"]):
        fields["tool_arg"] = [HIDDEN]
    return fields


def arguments_hold_a_secret(arguments: Sequence[str]) -> bool:
    """Whether the flags for a load tool hold a key, a header, or a URL with a login or a query."""
    text = " ".join(arguments)
    try:
        words = shlex.split(text)
    except ValueError:
        words = text.split()
    for word, following in zip(words, [*words[1:], ""], strict=False):
        flag, _, value = word.partition("=")
        if word.startswith("-H") and len(flag) > 2:
            flag, value = "-H", word[2:]
        if flag in _HEADER_FLAGS and (value or following).partition(":")[0].strip().lower() not in _HARMLESS_HEADERS:
            return True
        names = [flag] if word.startswith("-") else []
        if any(map(_SECRET_NAME.search, names + re.findall(r"([\w.-]+)[\"']?\s*[:=]", word))):
            return True
    return bool(_KEY.search(text) or re.search(r"://\S*[@?]|(?i:authorization\s*:)", text))


def _hide_queries(urls: str | Mapping[str, str]) -> Any:
    """`urls` is one URL, or several by their names."""
    if isinstance(urls, Mapping):
        return {name: _hide_queries(url) for name, url in urls.items()}
    return re.sub(r"\?.+", f"?{HIDDEN}", urls)


def _hide_secret_fields(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            name: HIDDEN if _SECRET_NAME.search(name) else _hide_secret_fields(each) for name, each in value.items()
        }
    if isinstance(value, list):
        return [_hide_secret_fields(item) for item in value]
    return _KEY.sub(HIDDEN, value) if isinstance(value, str) else value


def _secret_values(value: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, each in value.items():
            yield from _secret_values(each, is_secret or bool(_SECRET_NAME.search(name)))
    elif isinstance(value, list):
        for item in value:
            yield from _secret_values(item, is_secret)
    elif is_secret and value is not None:
        yield str(value)


@functools.lru_cache(maxsize=64)  # A failing server sends the same message for every request.
def _hide_secret_parts(text: str, secrets: tuple[str, ...]) -> str:
    """Hides every long enough part of each secret, because servers may echo a secret truncated or encoded."""
    characters = list(_CHARACTER.finditer(text))
    decoded = [_decoded(each) for each in characters]
    plain, owner = b"".join(decoded), [index for index, each in enumerate(decoded) for _ in each]
    hidden = set()
    for secret in (b"".join(map(_decoded, _CHARACTER.finditer(each))) for each in secrets):
        size = min(len(secret), _MIN_PART_LENGTH)
        parts = {secret[start : start + size] for start in range(len(secret) - size + 1)}
        for start in range(len(plain) - size + 1):
            if plain[start : start + size] in parts:
                hidden.update(owner[start : start + size])
    return "".join(
        each[0] if index not in hidden else "" if index - 1 in hidden else HIDDEN
        for index, each in enumerate(characters)
    )


def _decoded(character: re.Match[str]) -> bytes:
    byte, code, escaped, entity = character.groups()
    text = chr(int(code, 16)) if code else escaped or (html.unescape(entity) if entity else character[0])
    # Form encoding writes a space as a plus sign.
    return (unquote_to_bytes(f"%{byte}") if byte else text.encode(errors="replace")).replace(b"+", b" ")
