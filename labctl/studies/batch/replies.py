"""What `batch` keeps of each answer, and what a model's answers come to."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from labctl.core.messages import Message


class Request(Struct, omit_defaults=True):
    """What one row asks."""

    messages: list[Message]
    # The row's own limit, and its other fields of the request, such as `tools`.
    max_tokens: int | None = None
    fields: dict[str, Any] = {}


class Reply(Struct, omit_defaults=True, gc=False):
    # Counted from 0, under the header.
    row: int
    text: str = ""
    error: str | None = None
    # Whether it ended at the limit of tokens.
    cut: bool = False
    input_tokens: int | None = None
    output_tokens: int | None = None
    # Why an answer that is kept did not end normally.
    warning: str | None = None
    # Whether `text` is the JSON of tool calls.
    tool_call: bool = False
    # With `error`: the request succeeded but gave no answer, so the same request is unlikely to do better.
    withheld: bool = False

    @property
    def problem(self) -> str | None:
        """What to warn of. Version 0.2 stored no `warning`."""
        if self.error or self.warning:
            return self.warning
        if self.cut:
            return "length: the answer was cut at the token limit"
        return None if self.text.strip() else "empty: the model ended its answer without any text"


class Sitting(Struct):
    """One engine's time at the prompts. The cost includes its start."""

    began_s: float
    seconds: float
    cost: float | None


class Tally(Struct, kw_only=True):
    model: str
    gpu: str
    rows: int = 0
    answered: int = 0
    failed: int = 0
    # Rows with no prompt, which are not sent.
    empty: int = 0
    cut: int = 0
    # Of the answered rows: those that did not end normally, cut ones included, and those that are tool calls.
    warnings: int = 0
    tool_calls: int = 0
    # Of the failed rows: those where the request succeeded but gave no answer, such as only reasoning.
    withheld: int = 0
    input_tokens: int | None = 0
    output_tokens: int | None = 0
    seconds: float | None = None
    output_tokens_per_s: float | None = None
    cost: float | None = None
    # Of the rows that have a prompt and an expected answer. One that failed does not match.
    expected: int = 0
    matched: int = 0
    match_share: float | None = None
    # Why the model stopped short.
    error: str | None = None

    def add(self, reply: Reply, expected: str) -> bool:
        """Returns whether it matches."""
        if reply.error:
            self.failed, self.withheld = self.failed + 1, self.withheld + reply.withheld
        else:
            self.answered, self.cut = self.answered + 1, self.cut + reply.cut
            self.warnings, self.tool_calls = self.warnings + bool(reply.problem), self.tool_calls + reply.tool_call
        if reply.withheld or not reply.error:
            self.input_tokens = _sum(self.input_tokens, reply.input_tokens)
            self.output_tokens = _sum(self.output_tokens, reply.output_tokens)
        if not expected.strip():
            return False
        matches = not reply.error and _plain(reply.text) == _plain(expected)
        self.expected, self.matched = self.expected + 1, self.matched + matches
        return matches

    def close(self, rows: int, sittings: Sequence[Sitting]) -> None:
        self.rows, self.empty = rows, rows - self.answered - self.failed
        self.match_share = self.matched / self.expected if self.expected and self.answered else None
        seconds = until_s = 0.0
        for each in sorted(sittings, key=lambda each: each.began_s):  # Shards overlap, and count once.
            seconds += max(0, each.began_s + each.seconds - max(until_s, each.began_s))
            until_s = max(until_s, each.began_s + each.seconds)
        self.seconds = seconds or None
        self.output_tokens_per_s = self.output_tokens / seconds if self.output_tokens and seconds else None
        if sittings and all(each.cost for each in sittings):
            self.cost = sum(each.cost or 0 for each in sittings)


def _sum(total: int | None, more: int | None) -> int | None:
    return None if total is None or more is None else total + more


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")
