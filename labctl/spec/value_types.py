"""The types of the values in a spec or a lab file, with the ways in which users may write them."""

import re
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

from labctl.core import gpus, notation
from labctl.core.validation import Check, adapter_for

MAX_TOKENS = 4_000_000
MAX_SECONDS = 7 * 24 * 3600
# The most requests in one point.
MAX_REQUESTS = 10_000_000
# The largest whole number that JSON readers keep exactly.
MAX_SEED = 2**53 - 1
# The most GPUs of one kind that one model may use.
MAX_GPUS = 32
# The limit on a point that has no length, unless its requests are long.
DEFAULT_MAX_DURATION_S = 120.0


def checked_url(text: str) -> str:
    url = text if "://" in text else f"http://{text}"
    parts = urlsplit(url)
    if parts.username is not None:
        raise ValueError("must not contain a login; use --api-key-env, or --header 'Authorization: ${NAME}'")
    if parts.scheme not in ("http", "https") or not parts.hostname or not re.fullmatch(r"[!-~]+", url):
        raise ValueError("is not an HTTP address such as localhost:8000 or https://example.org/v1")
    if parts.port == 0:  # Reading the port also checks it.
        raise ValueError("port 0 is not a port to connect to")
    return url


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):  # YAML reads `yes` as true, and Python reads true as 1.
        raise ValueError("must be a number")
    return value


def _seconds(value: Any) -> Any:
    return _not_a_boolean(notation.seconds(value))


def _stripped(value: Any) -> Any:
    return value.strip() if isinstance(value, str) else value


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _comma_pairs(value: Any) -> Any:
    return notation.pairs(notation.comma_listed(value))


def _json_values(value: Any) -> Any:
    """YAML can also hold sets and bytes, which a request or a manifest cannot."""
    from pydantic import JsonValue

    return adapter_for(dict[str, JsonValue]).validate_python(value)


K = TypeVar("K")
T = TypeVar("T")
Number = Annotated[T, Check(_not_a_boolean)]
Choice = Annotated[T, Check(_lower_case)]
# One value, a list, or text with commas.
Values = Annotated[list[T], Check(notation.comma_listed, max_length=1000)]
# A mapping, or KEY=VALUE texts with commas.
Pairs = Annotated[dict[K, T], Check(_comma_pairs)]
# The same without commas, where each value is read as JSON.
JsonFields = Annotated[dict[str, Any], Check(notation.json_pairs, _json_values)]
Name = Annotated[str, Check(_stripped, min_length=1, max_length=1000)]
Url = Annotated[Name, Check(after=checked_url)]
Quantity = Annotated[str, Check(_stripped, pattern=r"^\d+(\.\d+)?(m|[kMGT]|[KMGT]i)?$")]
Positive = Annotated[float, Check(_not_a_boolean, gt=0)]
Tokens = Annotated[int, Check(_not_a_boolean, gt=0, le=MAX_TOKENS)]
Seconds = Annotated[float, Check(_seconds, gt=0, le=MAX_SECONDS)]
SecondsOrZero = Annotated[float, Check(_seconds, ge=0, le=MAX_SECONDS)]


def whole_number(least: int, most: int) -> Check:
    return Check(_not_a_boolean, ge=least, le=most)


def number(**limits: float) -> Check:
    return Check(_not_a_boolean, None, **limits)


def one_of(*choices: str) -> Check:
    """One of these words, whatever its letter case and punctuation."""

    def find(typed: Any) -> str:
        if not (found := gpus.named(str(typed), choices)):
            raise ValueError(f"{str(typed)[:80]!r} is not one of {', '.join(choices[:-1])} and {choices[-1]}")
        return found

    return Check(find)
