"""An endpoint, OpenAI-compatible or Triton's: where it is, and the bytes of a request to it."""

import http.client
import re
import ssl
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from urllib.parse import SplitResult, urlsplit

import msgspec

from labctl import __version__
from labctl.core import redaction
from labctl.core.notation import short_name
from labctl.workload.conversations import Message, plain_text

_PAGE_LIMIT_BYTES = 32 << 20
_MESSAGE_LIMIT = 500
# What labctl adds to OpenAI's bare request, and what is lost when a server refuses it.
_OPTIONAL_FIELDS = {
    "ignore_eos": "The server refuses ignore_eos, so answers are as long as the model makes them, up to the limit.",
    "skip_special_tokens": "",
    "cache_salt": "",
    "stream_options": "The server refuses stream_options, so it may report no usage.",
}


def triton_name(model: str) -> str:
    """Triton names a model by its folder."""
    return re.sub(r"[^\w.-]+", "-", short_name(model), flags=re.ASCII).strip(".") or "model"


@dataclass(frozen=True)
class Endpoint:
    url: str = field(repr=False)
    model: str
    chat: bool = True
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    # Laid over labctl's own fields; a None removes one.
    body: Mapping[str, Any] = field(default_factory=dict, repr=False)
    length_field: str = "max_tokens"
    ca_cert: str | None = None
    # Whether it is labctl's model on Triton, which has its own routes and fields.
    triton: bool = False
    # The address that answered, so that no request waits for a name lookup.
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
        """The address without its path and query, fit to show."""
        return f"{self.parts.scheme}://{self.parts.netloc}"

    @property
    def address(self) -> str:
        """Where requests go, without the query."""
        return self.origin + self.path.partition("?")[0]

    def api_path(self, route: str) -> str:
        """The URL is the API's base URL, as in OpenAI's SDK, or a whole route. A bare host stands for its /v1."""
        base = re.sub(r"/(chat/)?completions$", "", self.parts.path.rstrip("/") or "/v1")
        return f"{base}/{route}" + (f"?{self.parts.query}" if self.parts.query else "")

    def tls(self) -> ssl.SSLContext | None:
        return ssl.create_default_context(cafile=self.ca_cert) if self.parts.scheme == "https" else None

    def triton_path(self, route: str) -> str:
        return f"{self.parts.path.partition('/v2')[0].rstrip('/')}/v2/models/{triton_name(self.model)}/{route}"

    @property
    def path(self) -> str:
        if self.triton:
            return self.triton_path("generate_stream")
        return self.api_path("chat/completions" if self.chat else "completions")

    def payload(
        self, messages: Sequence[Message], output_tokens: int, own_fields: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """`own_fields` are this request's alone. The endpoint's `body` overrides them."""
        own = {name: value for name, value in (own_fields or {}).items() if name not in self.body}
        if self.triton:
            own.pop("cache_salt", None)
            text = msgspec.json.encode(messages).decode() if self.chat else plain_text(messages)
            return {"text_input": text, "max_new_tokens": output_tokens, **own, **self.fields}
        prompt = {"messages": messages} if self.chat else {"prompt": plain_text(messages)}
        return {**prompt, self.length_field: output_tokens, **own, **self.fields}

    def request(
        self, messages: Sequence[Message], output_tokens: int, own_fields: Mapping[str, Any] | None = None
    ) -> bytes:
        body = msgspec.json.encode(self.payload(messages, output_tokens, own_fields))
        return b"%bContent-Length: %d\r\n\r\n%b" % (self._head, len(body), body)

    @property
    def forces_length(self) -> bool:
        return bool(self.body.get("ignore_eos", True))

    @property
    def sends_salt(self) -> bool:
        return not self.triton and "cache_salt" not in self.body

    @cached_property
    def fields(self) -> dict[str, Any]:
        own: dict[str, Any] = {} if self.triton else {"model": self.model}
        own |= {"stream": True, "stream_options": None if self.triton else {"include_usage": True}}
        # Past its own end a model may write only special tokens, which vLLM would send as no text.
        if self.forces_length and not self.triton:
            own["skip_special_tokens"] = False
        # False is every server's default, and hosted APIs refuse the field whatever its value.
        own |= {**self.body, "ignore_eos": self.forces_length or None}
        return {name: value for name, value in own.items() if value is not None}

    @cached_property
    def _head(self) -> bytes:
        headers = {
            "Host": self.parts.netloc,
            "User-Agent": f"labctl/{__version__}",
            "Accept": "text/event-stream",
            "Accept-Encoding": "identity",
            "Content-Type": "application/json",
        } | {name.title(): value for name, value in self.headers.items()}
        return "".join([f"POST {self.path} HTTP/1.1\r\n", *(f"{k}: {v}\r\n" for k, v in headers.items())]).encode()

    def adapted(self, refusal: str) -> tuple["Endpoint", str] | None:
        """Without a field that the refusal names, unless the user set it; and what is lost by that."""
        for name, note in _OPTIONAL_FIELDS.items():
            if name in refusal and name not in self.body:
                return replace(self, body={**self.body, name: None}), note
        # OpenAI's reasoning models ask for the newer name.
        if "max_completion_tokens" in refusal and self.length_field == "max_tokens":
            return replace(self, length_field="max_completion_tokens"), ""
        return None

    def without_extensions(self) -> tuple["Endpoint", str] | None:
        """Without the fields that labctl adds and OpenAI's API lacks; and what is lost by that. None if it has none."""
        names = [name for name in _OPTIONAL_FIELDS if name not in self.body and name != "stream_options"]
        note = " ".join(filter(None, map(_OPTIONAL_FIELDS.get, names)))
        return (replace(self, body={**self.body, **dict.fromkeys(names)}), note) if names else None

    def fetch(self, path: str, timeout_s: float, post: bytes | None = None) -> tuple[int, bytes]:
        """A page's status and body. No redirect is followed: the headers are for this host alone."""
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
            raise OSError(f"it did not answer in HTTP ({type(error).__name__})") from error
        finally:
            connection.close()

    def page(self, path: str, timeout_s: float) -> bytes | None:
        """None unless it answers with one."""
        try:
            status, body = self.fetch(path, timeout_s)
        except OSError:
            return None
        return body if status == 200 else None

    def answers(self, path: str) -> bool:
        return self.page(path, timeout_s=1) is not None

    def scrubbed(self, message: str) -> str:
        """The beginning of a server's message, without terminal escapes or the secrets that it may have echoed."""
        return redaction.clean(message[: 4 * _MESSAGE_LIMIT], self._secrets)[:_MESSAGE_LIMIT]

    @cached_property
    def _secrets(self) -> list[str]:
        return redaction.secrets_in(self.url, self.headers, self.body)
