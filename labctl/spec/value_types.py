"""The kinds of value that a spec and a lab have in common."""

import re
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

from labctl.core import notation


def _checked_url(text: str) -> str:
    url = text if "://" in text else f"http://{text}"
    parts = urlsplit(url)
    if parts.username is not None:
        raise ValueError("must not hold a login; use --api-key-env, or --header 'Authorization: ${NAME}'")
    if parts.scheme not in ("http", "https") or not parts.hostname or not re.fullmatch(r"[!-~]+", url):
        raise ValueError("is not an HTTP address such as localhost:8000 or https://example.org/v1")
    if parts.port == 0:  # Reading the port also checks it.
        raise ValueError("port 0 is not a port to connect to")
    return url


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):  # YAML reads `yes` as true, and Python reads true as 1.
        raise ValueError("must be a number")
    return value


def _folded(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


T = TypeVar("T")
Number = Annotated[T, BeforeValidator(_not_a_switch)]
Choice = Annotated[T, BeforeValidator(_folded)]
Values = Annotated[list[T], BeforeValidator(notation.comma_listed), Field(max_length=1000)]
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1000)]
Url = Annotated[Name, AfterValidator(_checked_url)]
Quantity = Annotated[Name, StringConstraints(pattern=r"^\d+(\.\d+)?(m|[kMGT]|[KMGT]i)?$")]
