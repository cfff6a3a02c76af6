"""Parses one HTTP response of server-sent events (SSE), however its bytes are split between reads.

The stream follows the HTML standard, section 9.2.6. Its events are OpenAI's chunks or Triton's.
`StreamedResponse.feed` runs once for every token of every stream, so it is written for speed.
"""

import contextlib
import json
from array import array
from collections.abc import Callable
from typing import Any

import httptools
import msgspec
from msgspec import Struct

from labctl.measure.loadgen.usage import Usage

_EVENT_LIMIT_BYTES = 8 << 20
_ERROR_LIMIT_BYTES = 16 << 10
# A server with no reasoning parser leaves the model's reasoning in the content, between these tags.
_THINK, _END_THINK = b"<think>", b"</think>"


class _Delta(Struct, gc=False):
    content: str | list[Any] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[Any] | None = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _LlamaCppTimings(Struct, gc=False):
    cache_n: int | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    timings: _LlamaCppTimings | None = None
    error: Any = None
    # Some servers send an error's message at the top level, without an `error` object.
    message: Any = None
    # The fields of Triton's chunks.
    text_output: str | None = None
    finish_reason: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None


_decode = msgspec.json.Decoder(_Chunk).decode


class _HttpFraming:
    """The callbacks for httptools. They only record the status, the headers that matter and the end of the body."""

    __slots__ = ("complete", "has_length", "keep_alive", "on_body", "parser", "retry_after", "status")

    def __init__(self, pieces: list[bytes]) -> None:
        self.on_body = pieces.append
        self.status: int | None = None
        self.retry_after: bytes | None = None
        self.complete = self.keep_alive = self.has_length = False
        self.parser = httptools.HttpResponseParser(self)

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        self.has_length |= name in (b"content-length", b"transfer-encoding")
        if name == b"retry-after":
            self.retry_after = value

    def on_headers_complete(self) -> None:
        if (status := self.parser.get_status_code()) >= 200:  # A 1xx comes before the response itself.
            self.status = status
            self.keep_alive = self.parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self.complete = self.status is not None


class StreamedResponse:
    """Call `feed` with each read until `done` is true. The HTTP message may end a little later, at `complete`."""

    __slots__ = (
        "_after_cr",
        "_data",
        "_feed",
        "_framing",
        "_is_error_event",
        "_line",
        "_non_event",
        "_pieces",
        "_thinking",
        "answer_chunk",
        "cause",
        "content",
        "done",
        "finish_reason",
        "finish_s",
        "first_chunk_tokens",
        "message",
        "reasoning",
        "refused",
        "times_s",
        "tool_calls",
        "usage",
    )  # fmt: skip

    def __init__(self) -> None:
        self.done = False
        self.cause: str | None = None
        self.message: str | None = None
        # When each chunk with generated text arrived.
        self.times_s = array("d")
        self.content = bytearray()
        self.reasoning = bytearray()
        # Whether the content is the model's refusal to answer.
        self.refused = False
        # The fragments of the tool calls, in order of arrival.
        self.tool_calls: list[Any] = []
        # The first chunk that is part of the answer and not of the reasoning, as an index into `times_s`.
        self.answer_chunk: int | None = None
        self.finish_reason: str | None = None
        self.finish_s: float | None = None
        self.usage: Usage | None = None
        # The tokens generated up to the first chunk, if the server reports usage in every chunk.
        self.first_chunk_tokens: int | None = None
        self._thinking = False
        self._pieces: list[bytes] = []
        self._framing = _HttpFraming(self._pieces)
        self._feed: Callable[[bytes], None] = self._framing.parser.feed_data
        self._line = b""
        self._after_cr = False
        self._data: list[bytes] = []
        self._is_error_event = False
        # Bytes that are not part of any event, usually the body of an error.
        self._non_event = b""

    @property
    def status(self) -> int | None:
        return self._framing.status

    @property
    def retry_after(self) -> bytes | None:
        return self._framing.retry_after

    @property
    def complete(self) -> bool:
        return self._framing.complete

    @property
    def reusable(self) -> bool:
        return self._framing.complete and self._framing.keep_alive

    def skip_http(self, status: int) -> None:
        """Makes `feed` take only the body, for a response that an external tool received."""
        self._framing.status, self._feed = status, self._pieces.append

    def feed(self, data: bytes, at_s: float) -> None:
        broken = None
        try:
            self._feed(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            broken = f"the response is not valid HTTP: {error}"
        pieces, framing = self._pieces, self._framing
        for piece in pieces:
            if self.done:
                break
            if framing.status != 200:
                self._keep_non_event(piece)
            elif (
                not (self._line or self._data or self._is_error_event)
                and piece.find(10) == len(piece) - 2
                and piece[:7] == b"data: {"
                and piece[-3:] == b"}\n\n"
            ):  # The fast path: exactly one event, as engines write it.
                self._after_cr = False
                self._event(piece[6:], at_s)
            else:
                self._lines(piece, at_s)
        pieces.clear()
        if framing.complete:
            self._end(at_s, complete=True)
        elif broken:
            self.fail("malformed", broken)

    def eof(self, at_s: float) -> None:
        """The connection has closed. That completes a body with no stated length, and truncates any other."""
        if self.status is None:
            self.fail("connection", "the server closed the connection without answering")
        self._end(at_s, complete=not self._framing.has_length)

    def fail(self, cause: str, message: str) -> None:
        if not self.done:
            self.done, self.cause, self.message = True, cause, message

    def release(self) -> None:
        """Breaks the reference cycle with the parser, because garbage collection is off during a point."""
        del self._framing.parser

    def _lines(self, piece: bytes, at_s: float) -> None:
        if self._after_cr:
            piece = piece.removeprefix(b"\n")
        self._after_cr = piece.endswith(b"\r")
        lines = piece.splitlines()
        if not lines:
            return
        lines[0] = self._line + lines[0]
        self._line = b"" if piece[-1] in b"\r\n" else lines.pop()
        for line in lines:
            if not self.done:
                self._field(line, at_s)
        if len(self._line) + sum(map(len, self._data)) > _EVENT_LIMIT_BYTES:
            self.fail("malformed", f"an event is over {_EVENT_LIMIT_BYTES >> 20} MiB")

    def _field(self, line: bytes, at_s: float) -> None:
        if not line:
            data, failing = b"\n".join(self._data).strip(), self._is_error_event
            self._data, self._is_error_event = [], False
            if failing:
                self.fail("stream_error", _error_text(data))
            elif data == b"[DONE]":
                self._succeed()
            elif data:
                self._event(data, at_s)
            return
        name, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
        if name in (b"data", b"error"):  # Older llama.cpp names the field itself `error`.
            self._data.append(value)
            self._is_error_event |= name == b"error"
        elif name == b"event":
            self._is_error_event = value.strip() == b"error"
        elif name not in (b"", b"id", b"retry"):
            self._keep_non_event(line + b"\n")

    def _event(self, data: bytes, at_s: float) -> None:
        try:
            chunk = _decode(data)
        except ValueError:
            try:  # A token may end inside a character, and some servers send it just so.
                chunk = msgspec.convert(json.loads(data.decode(errors="replace")), _Chunk)
            except (ValueError, RecursionError):
                return self.fail("malformed", f"an event is not an OpenAI chunk: {_error_text(data)}")
        except RecursionError:
            return self.fail("malformed", "an event is nested too deeply")
        if chunk.usage is not None:
            self._take_usage(chunk, chunk.usage)
        if chunk.error or not chunk.choices:
            if chunk.error or chunk.message:
                self.fail("stream_error", _error_text(data))
            elif chunk.text_output is not None:
                self._take_triton_chunk(chunk, at_s)
            return None
        choice = chunk.choices[0]
        delta = choice.delta
        text = choice.text or (delta and delta.content)
        if type(text) is str and text and self.answer_chunk is not None and ">" not in text:  # Nearly every chunk.
            self.times_s.append(at_s)
            self.content += text.encode("utf-8", "replace")
        elif text or delta:
            self._take_output(text or "", delta or _Delta(), at_s)
        if choice.finish_reason and not self.finish_reason:
            self.finish_reason, self.finish_s = choice.finish_reason, at_s
        return None

    def _take_usage(self, chunk: _Chunk, usage: Usage) -> None:
        if not self.times_s:
            self.first_chunk_tokens = usage.completion_tokens if chunk.choices else None
        if chunk.timings and usage.cached is None:
            usage.cached_tokens = chunk.timings.cache_n
        self.usage = usage

    def _take_output(self, content: str | list[Any], delta: _Delta, at_s: float) -> None:
        """A chunk that may hold reasoning, a tool call or the beginning of the answer."""
        text, reasoning = _split_parts(content) if isinstance(content, list) else (content, "")
        if delta.refusal and not text:
            text, self.refused = delta.refusal, True
        elif isinstance(content, list):
            self.refused |= any(isinstance(part, dict) and part.get("type") == "refusal" for part in content)
        reasoning += delta.reasoning_content or delta.reasoning or ""
        if not (text or reasoning or delta.tool_calls):
            return
        self.times_s.append(at_s)
        self.tool_calls += delta.tool_calls or ()
        self.reasoning += reasoning.encode("utf-8", "replace")
        (self.reasoning if self._thinking else self.content).extend(text.encode("utf-8", "replace"))
        if ">" in text:
            self._separate_tagged_reasoning()
        if self.reasoning and (self.answer_chunk is None or self.content.isspace()):
            self.content = self.content.lstrip()  # Blank lines separate the reasoning from the answer.
        if not (self.content or self.tool_calls):
            self.answer_chunk = None
        elif self.answer_chunk is None:
            self.answer_chunk = len(self.times_s) - 1

    def _separate_tagged_reasoning(self) -> None:
        # Some chat templates put the opening tag in the prompt. The closing one then begins a line.
        if not self.reasoning and (self.content.lstrip().startswith(_THINK) or b"\n" + _END_THINK in self.content):
            self.reasoning, self.content, self._thinking, self.answer_chunk = self.content, bytearray(), True, None
        if self._thinking:
            thoughts, tag, answer = self.reasoning.partition(_END_THINK)
            self.reasoning, self.content, self._thinking = thoughts + tag, answer.lstrip(), not tag

    def _take_triton_chunk(self, chunk: _Chunk, at_s: float) -> None:
        self._take_output(chunk.text_output or "", _Delta(), at_s)
        if chunk.finish_reason:
            self.finish_reason, self.finish_s = chunk.finish_reason, at_s
            self.usage = Usage(chunk.input_tokens, chunk.output_tokens)

    def _keep_non_event(self, text: bytes) -> None:
        self._non_event = (self._non_event + text)[:_ERROR_LIMIT_BYTES]

    def _end(self, at_s: float, complete: bool) -> None:
        if self.status != 200:
            self.fail(f"http_{self.status}", _error_text(self._non_event))
        if complete and not self.done:
            self._lines(b"\n\n\n", at_s)  # The last event may lack its blank line.
        if complete and self.finish_reason:  # Not every server sends [DONE].
            self._succeed()
        elif self.times_s or not complete:
            self.fail(
                "truncated", f"the stream stopped after {len(self.times_s)} chunks, before the answer was complete"
            )
        elif self._non_event:
            self.fail(
                "not_streamed", f"the server answered HTTP 200 but did not stream: {_error_text(self._non_event)}"
            )
        else:
            self._succeed()

    def _succeed(self) -> None:
        if self.finish_reason in ("error", "abort"):
            self.fail("stream_error", f"the server ended the answer with finish_reason {self.finish_reason}")
        elif not self.times_s and self.usage and self.usage.reasoning and self.finish_reason == "length":
            self.fail("empty", "the model spent all its tokens on hidden reasoning; raise --output-tokens")
        elif not self.times_s:
            self.fail("empty", "the server answered HTTP 200 with no generated text")
        self.done = True


def _split_parts(parts: list[Any]) -> tuple[str, str]:
    """Splits a list of typed content parts, as Mistral sends it, into the answer and the reasoning."""
    text = reasoning = ""
    for part in parts:
        if not isinstance(part, dict):
            text += str(part)
        elif part.get("type") in ("thinking", "reasoning"):
            inner = part.get("thinking") or part.get("summary") or part.get("text") or ""
            reasoning += "".join(_split_parts(inner)) if isinstance(inner, list) else str(inner)
        else:
            text += str(part.get("text") or part.get("refusal") or "")
    return text, reasoning


def _error_text(body: bytes) -> str:
    """The message in a server's error body, for each of the common formats."""
    error: Any = body.decode(errors="replace")
    with contextlib.suppress(ValueError, RecursionError):
        error = json.loads(error)
    for key in ("error", "detail", "message"):
        if isinstance(error, dict) and error.get(key):
            error = error[key]
    return " ".join(str(error).split()).encode(errors="replace").decode() or "(no message)"
