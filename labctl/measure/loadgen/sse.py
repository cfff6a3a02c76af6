"""Parses one HTTP response of server-sent events (SSE), however its bytes are split between reads.

The stream follows the HTML standard, section 9.2.6. Its events are OpenAI's chunks or Triton's.
`StreamedResponse.on_body` runs once for every token of every stream, so it is written for speed.
"""

import json
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from labctl.measure.loadgen.response import Response, error_text
from labctl.measure.loadgen.usage import Usage

_EVENT_LIMIT_BYTES = 8 << 20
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
    draft_n: int | None = None
    draft_n_accepted: int | None = None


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
_decode_text = msgspec.json.Decoder(str).decode


@dataclass(slots=True, eq=False)
class StreamedResponse(Response):
    _thinking: bool = False
    _line: bytes = b""
    _after_cr: bool = False
    _data: list[bytes] = field(default_factory=list)
    _is_error_event: bool = False
    # The bytes before and after the text of the previous piece, if that was one event with only more of the answer.
    _envelope: tuple[bytes, bytes] | None = None

    def on_body(self, piece: bytes) -> None:
        if self.done:
            return
        if self._envelope:
            # Engines repeat the same bytes around each token, so decoding the text alone is enough.
            before, after = self._envelope
            quoted = piece.removeprefix(before).removesuffix(after)
            if len(before) + len(quoted) + len(after) == len(piece):
                try:
                    text = _decode_text(quoted)
                except ValueError:
                    text = ""
                if text and ">" not in text:
                    self.times_s.append(self._read_s)
                    self.content += text.encode()
                    return
            self._envelope = None
        if self.status != 200:
            self._keep_unparsed(piece)
        elif (
            not (self._line or self._data or self._is_error_event)
            and piece.find(10) == len(piece) - 2
            and piece[:7] == b"data: {"
            and piece[-3:] == b"}\n\n"
        ):  # Exactly one event, as engines write it.
            self._after_cr = False
            self._event(piece[6:], whole_piece=piece)
        else:
            self._lines(piece)

    def _lines(self, piece: bytes) -> None:
        if self._after_cr:
            piece = piece.removeprefix(b"\n")
        self._after_cr = piece.endswith(b"\r")
        piece = piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, self._line = (self._line + piece).split(b"\n")
        for line in lines:
            if not self.done:
                self._field(line)
        if len(self._line) + sum(map(len, self._data)) > _EVENT_LIMIT_BYTES:
            self.fail("malformed", f"an event is over {_EVENT_LIMIT_BYTES >> 20} MiB")

    def _field(self, line: bytes) -> None:
        if not line:
            data, failing = b"\n".join(self._data).strip(), self._is_error_event
            self._data, self._is_error_event = [], False
            if failing:
                self.fail("stream_error", error_text(data))
            elif data == b"[DONE]":
                self._succeed()
            elif data:
                self._event(data)
            return
        name, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
        if name in (b"data", b"error"):  # Older llama.cpp names the field itself `error`.
            self._data.append(value)
            self._is_error_event |= name == b"error"
        elif name == b"event":
            self._is_error_event = value.strip() == b"error"
        elif name not in (b"", b"id", b"retry"):
            self._keep_unparsed(line + b"\n")

    def _event(self, data: bytes, whole_piece: bytes | None = None) -> None:
        try:
            chunk = _parse_chunk(data)
        except (ValueError, RecursionError):
            return self.fail("malformed", f"an event is not an OpenAI chunk: {error_text(data)}")
        if chunk.usage is not None:
            self._take_usage(chunk, chunk.usage)
        if chunk.error or (chunk.message and not chunk.choices):
            self.fail("stream_error", error_text(data))
        elif chunk.choices:
            self._take_choice(chunk.choices[0], None if chunk.usage else whole_piece)
        elif chunk.text_output is not None:
            self._take_choice(_Choice(text=chunk.text_output, finish_reason=chunk.finish_reason), None)
            if chunk.finish_reason:
                self.usage = Usage(chunk.input_tokens, chunk.output_tokens)
        return None

    def _take_choice(self, choice: _Choice, piece: bytes | None) -> None:
        """`piece` is given if the next piece may differ from it only in the text."""
        text = choice.text or (choice.delta.content if choice.delta else None)
        if type(text) is str and text and self.answer_chunk is not None and ">" not in text:
            self.times_s.append(self._read_s)
            self.content += text.encode("utf-8", "replace")
            self._envelope = _envelope_of(text, piece) if piece else None
        else:
            self._take_output(text or "", choice.delta or _Delta())
        if choice.finish_reason and not self.finish_reason:
            self.finish_reason, self.finish_s = choice.finish_reason, self._read_s

    def _take_usage(self, chunk: _Chunk, usage: Usage) -> None:
        if not self.times_s:
            self.first_chunk_tokens = usage.completion_tokens if chunk.choices else None
        if chunk.timings and usage.cached is None:
            usage.cached_tokens = chunk.timings.cache_n
        if chunk.timings:
            self.draft_tokens, self.accepted_tokens = chunk.timings.draft_n, chunk.timings.draft_n_accepted
        self.usage = usage

    def _take_output(self, content: str | list[Any], delta: _Delta) -> None:
        """A chunk that may hold reasoning, a tool call or the beginning of the answer."""
        text, reasoning = _split_parts(content) if isinstance(content, list) else (content, "")
        if delta.refusal and not text:
            text, self.refused = delta.refusal, True
        elif isinstance(content, list):
            self.refused |= any(isinstance(part, dict) and part.get("type") == "refusal" for part in content)
        reasoning += delta.reasoning_content or delta.reasoning or ""
        if not (text or reasoning or delta.tool_calls):
            return
        self.times_s.append(self._read_s)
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

    def _end_answer(self, complete: bool) -> None:
        if complete:
            self._lines(b"\n\n\n")  # The last event may lack its blank line.
        # Not every server sends [DONE], so a finish reason also completes an answer.
        if not complete or (self.times_s and not self.finish_reason):
            self.fail(
                "truncated", f"the stream stopped after {len(self.times_s)} chunks, before the answer was complete"
            )
        elif self._unparsed and not self.finish_reason:
            self.fail("not_streamed", f"the server answered HTTP 200 but did not stream: {error_text(self._unparsed)}")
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


def _parse_chunk(data: bytes) -> _Chunk:
    try:
        return _decode(data)
    except ValueError:  # A token may end inside a character, and some servers send it just so.
        return msgspec.convert(json.loads(data.decode(errors="replace")), _Chunk)


def _envelope_of(text: str, event: bytes) -> tuple[bytes, bytes] | None:
    """The bytes before and after the JSON string that holds `text`. None if anything else could be mistaken for it."""
    if not text.strip().isalnum() or b"\\" in event:
        return None
    before, *rest = event.split(b'"%b"' % text.encode())
    return (before, rest[0]) if len(rest) == 1 else None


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
