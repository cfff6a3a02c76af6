"""An HTTP endpoint that serves a model: its address, the API that it speaks, and the bytes of a request to it."""

import http.client
import ssl
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from urllib.parse import SplitResult, urlsplit

import msgspec

from labctl import __version__
from labctl.core import redaction
from labctl.core.messages import Message
from labctl.core.request_kinds import DEFAULT_KIND, RequestKind, without_route
from labctl.core.structured_output import is_structured

_PAGE_LIMIT_BYTES = 32 << 20
_MESSAGE_LIMIT = 500
# The optional fields that labctl adds to a request, each with a note for the user in case the server rejects it.
_OPTIONAL_FIELDS = {
    "ignore_eos": "The server rejects ignore_eos, so answers may end before the requested output length.",
    "skip_special_tokens": "",
    "cache_salt": "",
    "stream_options": "The server rejects stream_options, so it may not report token counts.",
}


class ServerApi(ABC):
    """The protocol that a server speaks: where requests go and which fields they have."""

    name: str
    # Only such a server works with genai-perf and AIPerf, and may accept the field `cache_salt`.
    openai_compatible: bool

    def is_served_at(self, endpoint: "Endpoint") -> bool:
        """For an API without a list of models: whether the server serves the endpoint's model through it."""
        return False

    @abstractmethod
    def path(self, endpoint: "Endpoint") -> str:
        """The path and query to which requests are posted."""

    @abstractmethod
    def request_fields(self, endpoint: "Endpoint", messages: Sequence[Message], output_tokens: int) -> dict[str, Any]:
        """The fields that hold the prompt and the output length of one request."""

    @abstractmethod
    def shared_fields(self, endpoint: "Endpoint") -> dict[str, Any]:
        """The fields that are the same in every request."""


class OpenAiApi(ServerApi):
    name = "OpenAI"
    openai_compatible = True

    def path(self, endpoint: "Endpoint") -> str:
        return endpoint.api_path(endpoint.kind.route)

    def request_fields(self, endpoint: "Endpoint", messages: Sequence[Message], output_tokens: int) -> dict[str, Any]:
        return endpoint.kind.request_fields(messages, endpoint.length_field, output_tokens)

    def shared_fields(self, endpoint: "Endpoint") -> dict[str, Any]:
        return {"model": endpoint.model, **endpoint.kind.shared_fields(endpoint.forces_length)}


@dataclass(frozen=True)
class Endpoint:
    url: str = field(repr=False)
    model: str
    kind: RequestKind = DEFAULT_KIND
    api: ServerApi = OpenAiApi()  # noqa: RUF009 (it has no state)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    # These fields override labctl's own. A value of None removes the field.
    body: Mapping[str, Any] = field(default_factory=dict, repr=False)
    length_field: str = "max_tokens"
    ca_cert: str | None = None
    # The host's IP address, so that no request waits for a DNS lookup.
    ip: str = ""

    @cached_property
    def parts(self) -> SplitResult:
        return urlsplit(self.url)

    @property
    def host(self) -> str:
        return self.parts.hostname or ""

    @property
    def port(self) -> int:
        return self.parts.port or (443 if self.parts.scheme == "https" else 80)

    @property
    def origin(self) -> str:
        """The scheme, host and port. It holds no secret, so it may be shown."""
        return f"{self.parts.scheme}://{self.parts.netloc}"

    @property
    def address(self) -> str:
        """The URL to which requests go, without the query, which may hold a secret."""
        return self.origin + self.path.partition("?")[0]

    def api_path(self, route: str) -> str:
        """`url` is the API's base URL, as in OpenAI's SDK, or the URL of a route. A bare host means its /v1."""
        base = without_route(self.parts.path.rstrip("/") or "/v1")
        return f"{base}/{route}" + (f"?{self.parts.query}" if self.parts.query else "")

    def at_root(self) -> "Endpoint":
        """The same endpoint with its API at the root of the host, instead of under /v1."""
        return replace(self, url=self.parts._replace(path=f"/{self.kind.route}").geturl())

    def tls(self) -> ssl.SSLContext | None:
        return ssl.create_default_context(cafile=self.ca_cert) if self.parts.scheme == "https" else None

    @property
    def path(self) -> str:
        return self.api.path(self)

    def payload(
        self, messages: Sequence[Message], output_tokens: int, prompt_fields: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """The body of one request. `prompt_fields` come with its prompt, and the endpoint's `body` overrides them."""
        extra = {name: value for name, value in (prompt_fields or {}).items() if name not in self.body}
        if not self.sends_salt:
            extra.pop("cache_salt", None)
        shared = self._shared_fields if self.forces_length_of(extra) else self._unforced._shared_fields
        return {**self.api.request_fields(self, messages, output_tokens), **extra, **shared}

    def request(
        self, messages: Sequence[Message], output_tokens: int, prompt_fields: Mapping[str, Any] | None = None
    ) -> bytes:
        """The complete HTTP request."""
        body = msgspec.json.encode(self.payload(messages, output_tokens, prompt_fields))
        return b"%bContent-Length: %d\r\n\r\n%b" % (self._head, len(body), body)

    @property
    def forces_length(self) -> bool:
        return self.forces_length_of({})

    def forces_length_of(self, prompt_fields: Mapping[str, Any]) -> bool:
        """Unless `body` says otherwise, it does, except for an answer that is a tool call or must match a schema."""
        default = not ((prompt_fields or self.body) and is_structured(self.fields_with(prompt_fields)))
        return self.kind.streams_text and bool(self.body.get("ignore_eos", default))

    def fields_with(self, prompt_fields: Mapping[str, Any]) -> dict[str, Any]:
        """The user's fields of one request."""
        return {**prompt_fields, **self.body}

    @cached_property
    def _unforced(self) -> "Endpoint":
        return replace(self, body={**self.body, "ignore_eos": None})

    @property
    def sends_salt(self) -> bool:
        return self.api.openai_compatible and "cache_salt" not in self.body

    @cached_property
    def _shared_fields(self) -> dict[str, Any]:
        # ignore_eos=false is never sent: it is every server's default, and hosted APIs reject the field.
        fields = {**self.api.shared_fields(self), **self.body, "ignore_eos": self.forces_length or None}
        return {name: value for name, value in fields.items() if value is not None}

    @cached_property
    def _head(self) -> bytes:
        headers = {
            "Host": self.parts.netloc,
            "User-Agent": f"labctl/{__version__}",
            "Accept": "text/event-stream" if self.kind.streams_text else "application/json",
            "Accept-Encoding": "identity",
            "Content-Type": "application/json",
        } | {name.title(): value for name, value in self.headers.items()}
        return "".join([f"POST {self.path} HTTP/1.1\r\n", *(f"{k}: {v}\r\n" for k, v in headers.items())]).encode()

    def without_rejected_field(self, error_message: str) -> tuple["Endpoint", str] | None:
        """A copy without the field that the server's error names, and a note for the user.

        None if the error names no optional field. A field that the user set is never removed.
        """
        for name, note in _OPTIONAL_FIELDS.items():
            if name in error_message and name not in self.body:
                return replace(self, body={**self.body, name: None}), note
        # OpenAI's reasoning models require the newer name.
        if "max_completion_tokens" in error_message and self.length_field == "max_tokens":
            return replace(self, length_field="max_completion_tokens"), ""
        return None

    def without_extensions(self) -> tuple["Endpoint", str] | None:
        """A copy without the fields that OpenAI's API lacks, and a note for the user. None if it sends none of them."""
        names = [name for name in _OPTIONAL_FIELDS if name not in self.body and name != "stream_options"]
        note = " ".join(filter(None, map(_OPTIONAL_FIELDS.get, names)))
        return (replace(self, body={**self.body, **dict.fromkeys(names)}), note) if names else None

    def fetch(self, path: str, timeout_s: float, post: bytes | None = None) -> tuple[int, bytes]:
        """Returns the status and the body. It follows no redirect, because the headers may hold this host's key."""
        if context := self.tls():
            connection: http.client.HTTPConnection = http.client.HTTPSConnection(
                self.host, self.port, timeout=timeout_s, context=context
            )
        else:
            connection = http.client.HTTPConnection(self.host, self.port, timeout=timeout_s)
        try:
            connection.request("POST" if post else "GET", path, post, self.headers)
            response = connection.getresponse()
            return response.status, response.read(_PAGE_LIMIT_BYTES)
        except http.client.HTTPException as error:
            raise OSError(f"the response is not HTTP ({type(error).__name__})") from error
        finally:
            connection.close()

    def page(self, path: str, timeout_s: float) -> bytes | None:
        """The body of a page, or None if the request fails."""
        try:
            status, body = self.fetch(path, timeout_s)
        except OSError:
            return None
        return body if status == 200 else None

    def responds_at(self, path: str) -> bool:
        return self.page(path, timeout_s=1) is not None

    def redact(self, message: str) -> str:
        """A server's message, shortened, and without terminal escapes or any secret that the server echoed."""
        return redaction.clean(message[: 4 * _MESSAGE_LIMIT], self._secrets)[:_MESSAGE_LIMIT]

    @cached_property
    def _secrets(self) -> list[str]:
        return redaction.secrets_in(self.url, self.headers, self.body)
