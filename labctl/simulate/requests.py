"""A workload's requests as the simulator sees them: their lengths, and which parts of their prompts they share."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import msgspec
import numpy as np

from labctl.core.request_kinds import DEFAULT_KIND, RequestKind
from labctl.workload.conversations import Prompt, Trace, Workload
from labctl.workload.tokenizer import Tokenizer

# A part of a prompt that other requests may have too: a key for its text and all the text before it, and its tokens.
Segment = tuple[Hashable, int]

# The KV cache is handed out in blocks of this size. Only whole blocks are shared.
BLOCK_TOKENS = 16
# What a chat template adds around an answer and the next question.
_TURN_TOKENS = 10
# This much of a chat template follows the prompt. The rest comes before it, and is the same in all requests.
_CLOSING_TOKENS = 5
# Without a tokenizer, a token is taken for this many bytes of text.
_BYTES_PER_TOKEN = 4
# The user's prompts are compared in pieces of this size, to find the prefixes that they share.
_PIECE_BYTES = 256
# Answers had the lengths that were asked for if they differ by less than this share.
_EXACT_WITHIN = 0.02


class Request(NamedTuple):
    input_tokens: int
    output_tokens: int
    # The beginning of the prompt, as far as it may be in the prefix cache.
    shared: Sequence[Segment] = ()
    # The rest of the prompt and the answer, if the next turn repeats them.
    history: Segment | None = None
    # For a request that was measured: how much of its prompt the server found in its cache.
    cached_tokens: int = 0


@dataclass(frozen=True)
class RequestSource:
    """Gives the same lengths as `Workload.conversation`, without building any text."""

    workload: Workload
    tokenizer: Tokenizer | None = None
    kind: RequestKind = DEFAULT_KIND
    # Corrections from a measurement: a factor for prompts that could not be counted, and the lengths of answers that
    # could not be forced. `length_error` is the share by which their means may be wrong.
    input_factor: float = 1
    answer_lengths: Sequence[int] = ()
    length_error: float = 0
    _prompts: dict[int, tuple[int, list[Segment], list[int]]] = field(default_factory=dict)

    def for_workload(self, workload: Workload) -> Self:
        """For the same workload with another seed."""
        return replace(self, workload=workload)

    def corrected_by(self, pairs: Sequence[tuple[Request, Request]]) -> Self:
        """Takes requests as this source gave them, each with the lengths that were measured."""
        if not pairs:
            return self
        planned, measured = (np.array([each[:2] for each in side]).T for side in zip(*pairs, strict=True))
        factor, source = float(measured[0].sum() / planned[0].sum()), self
        if not self.has_exact_lengths:
            source = replace(source, input_factor=factor, _prompts={})
        if np.abs(measured[1] - planned[1]).sum() > _EXACT_WITHIN * planned[1].sum():
            error = 2 * float(measured[1].std() / measured[1].mean()) / len(pairs) ** 0.5
            source = replace(source, answer_lengths=measured[1].tolist(), length_error=error)
        return source

    @property
    def has_exact_lengths(self) -> bool:
        return bool(self.tokenizer) or not self.workload.prompts

    def conversation(self, index: int, first: int = 0) -> list[Request]:
        """The turns of conversation number `index`, in a point before which the run had sent `first` of them."""
        workload = self.workload
        measured = self.answer_lengths[index % len(self.answer_lengths)] if self.answer_lengths else None
        if workload.trace:
            request = self._from_trace(workload.trace, index, first)
            return [request._replace(output_tokens=measured) if measured else request]
        input_tokens, output_tokens = workload.lengths(index)
        if workload.prompts:
            row, lap = (first + index) % len(workload.prompts), index // len(workload.prompts)
            if row not in self._prompts:
                self._prompts[row] = self._measure(workload.prompts[row])
            input_tokens, pieces, added = self._prompts[row]
            output_tokens = workload.prompts[row].output_tokens or output_tokens
            shared: list[Segment] = [((lap, key), tokens) for key, tokens in pieces]  # Each lap has its own salt.
        else:
            fixed = workload.template_tokens + workload.prefix_tokens
            common = fixed - min(workload.template_tokens, _CLOSING_TOKENS)
            shared = [("prefix", common)] if common >= BLOCK_TOKENS else []
            added = [workload.follow_up_tokens or input_tokens - fixed] * (workload.turns - 1)
        turns, output_tokens = [], measured or output_tokens
        for turn, tokens in enumerate(added):
            history = ("turn", index, turn), input_tokens + output_tokens - sum(size for _, size in shared)
            turns.append(Request(input_tokens, output_tokens, shared, history))
            input_tokens, shared = input_tokens + output_tokens + _TURN_TOKENS + tokens, [*shared, history]
        return [*turns, Request(input_tokens, output_tokens, shared)]

    def _from_trace(self, trace: Trace, index: int, first: int) -> Request:
        lap, row = (0, index) if trace.offsets_s else divmod(first + index, len(trace.input_tokens))
        tokens = max(trace.input_tokens[row], self.workload.template_tokens + 1)
        blocks = trace.blocks[row][: tokens // trace.block_tokens] if trace.blocks else ()
        return Request(tokens, max(1, trace.output_tokens[row]), [((lap, each), trace.block_tokens) for each in blocks])

    def _measure(self, prompt: Prompt) -> tuple[int, list[Segment], list[int]]:
        """The tokens of its first request, that request in pieces, and the tokens of each later question."""
        text = msgspec.json.encode([(prompt.fields or {}).get("tools"), prompt.messages])
        if tokenizer := self.tokenizer:
            tokens = tokenizer.count_prompt(prompt.messages, self.kind, prompt.fields)
            added = [tokenizer.count(str(each)) for each in prompt.followups]
        else:
            tokens = round(self.input_factor * (self.workload.template_tokens + len(text) / _BYTES_PER_TOKEN))
            added = [round(self.input_factor * len(str(each).encode()) / _BYTES_PER_TOKEN) for each in prompt.followups]
        key, pieces = 0, list[Segment]()
        for end in range(_PIECE_BYTES, len(text), _PIECE_BYTES):
            key = hash((key, text[end - _PIECE_BYTES : end]))
            pieces.append((key, tokens * end // len(text) - tokens * (end - _PIECE_BYTES) // len(text)))
        return tokens, pieces, added
