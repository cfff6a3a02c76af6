"""One HTTP response, however its bytes are split between reads. A subclass parses the body."""

import contextlib
import json
from abc import ABC, abstractmethod
from array import array
from dataclasses import dataclass, field
from typing import Any

import httptools

from labctl.measure.loadgen.usage import Usage

_ERROR_LIMIT_BYTES = 16 << 10


@dataclass(slots=True, eq=False)
class Response(ABC):
    """Call `feed` with each read until `done` is true. The HTTP message may end a little later, at `complete`.

    httptools calls the methods whose names begin with `on_`.
    """

    done: bool = False
    # Whether no more bytes will come.
    complete: bool = False
    status: int | None = None
    keep_alive: bool = False
    retry_after: bytes | None = None
    cause: str | None = None
    message: str | None = None
    # When each chunk with generated text arrived.
    times_s: "array[float]" = field(default_factory=lambda: array("d"))
    content: bytearray = field(default_factory=bytearray)
    reasoning: bytearray = field(default_factory=bytearray)
    # Whether the content is the model's refusal to answer.
    refused: bool = False
    # The fragments of the tool calls, in order of arrival.
    tool_calls: list[Any] = field(default_factory=list)
    # The first chunk that is part of the answer and not of the reasoning, as an index into `times_s`.
    answer_chunk: int | None = None
    finish_reason: str | None = None
    # When the chunk with the finish reason arrived, or the end of an answer that is not streamed.
    finish_s: float | None = None
    usage: Usage | None = None
    # The tokens generated up to the first chunk, if the server reports usage in every chunk.
    first_chunk_tokens: int | None = None
    # With speculative decoding: the tokens that were proposed, and those that were accepted.
    draft_tokens: int | None = None
    accepted_tokens: int | None = None

    # When the latest read arrived.
    _read_s: float = 0.0
    _has_length: bool = False
    # The bytes of the body that have not been parsed. In a stream, they usually describe an error.
    _unparsed: bytearray = field(default_factory=bytearray)
    _parser: httptools.HttpResponseParser = field(init=False)

    def __post_init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)

    @property
    def last_output_s(self) -> float | None:
        """When the latest text arrived, or else when the answer ended."""
        return self.times_s[-1] if self.times_s else self.finish_s

    def feed(self, data: bytes, at_s: float) -> None:
        self._read_s = at_s
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:  # httptools wraps whatever a callback raises, even Ctrl-C.
            raise error.__context__ or error from None
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.fail("malformed", f"the response is not valid HTTP: {error}")

    def eof(self, at_s: float) -> None:
        """The connection has closed. That completes a body with no stated length, and truncates any other."""
        if self.status is None:
            self.fail("connection", "the server closed the connection without answering")
        self._read_s, self.complete, self.keep_alive = at_s, True, False
        self._end(complete=not self._has_length)

    def fail(self, cause: str, message: str) -> None:
        if not self.done:
            self.done, self.cause, self.message = True, cause, message

    def release(self) -> None:
        """Breaks the reference cycle with the parser, because garbage collection is off during a point."""
        del self._parser

    def on_header(self, name: bytes, value: bytes) -> None:
        self._has_length |= name.lower() in (b"content-length", b"transfer-encoding")
        if name.lower() == b"retry-after":
            self.retry_after = value

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:  # A 1xx comes before the response itself.
            self.status, self.keep_alive = status, self._parser.should_keep_alive()

    @abstractmethod
    def on_body(self, piece: bytes) -> None:
        """Parses the next piece of the body. If the status is not 200, it passes the piece to `_keep_unparsed`."""

    def on_message_complete(self) -> None:
        if self.status is not None:
            self.complete = True
            self._end(complete=True)

    @abstractmethod
    def _end_answer(self, complete: bool) -> None:
        """The body of an HTTP 200 has ended. This sets `done`, or calls `fail`."""

    def _end(self, complete: bool) -> None:
        if self.status != 200:
            self.fail(f"http_{self.status}", error_text(self._unparsed))
        elif not self.done:
            self._end_answer(complete)

    def _keep_unparsed(self, text: bytes, limit_bytes: int = _ERROR_LIMIT_BYTES) -> None:
        self._unparsed += text[: limit_bytes - len(self._unparsed)]


def error_text(body: bytes | bytearray) -> str:
    """The message in a server's error body, for each of the common formats."""
    error: Any = body.decode(errors="replace")
    with contextlib.suppress(ValueError, RecursionError):
        error = json.loads(error)
    for key in ("error", "detail", "message"):
        if isinstance(error, dict) and error.get(key):
            error = error[key]
    return " ".join(str(error).split()).encode(errors="replace").decode() or "(no message)"
