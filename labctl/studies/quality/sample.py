"""Chooses the contexts that every variant is scored on. The choice depends only on the texts and the tokenizer."""

import itertools
import operator
import random
import re
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from labctl.core.errors import InputError
from labctl.core.matching import check_expected
from labctl.core.messages import Message, plain_text, user
from labctl.core.request_kinds import RequestKind
from labctl.files import rows
from labctl.files.atomic import digest
from labctl.files.table_reader import TableFile
from labctl.serving.next_token import Context
from labctl.workload.conversations import Prompt
from labctl.workload.natural_text import own_texts
from labctl.workload.prompts_file import PromptReader, read_prompts
from labctl.workload.tokenizer import Tokenizer

# Many short pieces give narrower intervals than a few long ones, but each text's prompt has to be computed too.
_FEWEST_TEXTS, _SHORTEST_PIECE, _USUAL_PIECE = 30, 8, 64
_ANSWER_COLUMNS = ("output", "response", "completion")
_FIXED_DAY = date(2025, 1, 15)
# Without a tokenizer, a text is cut where most tokenizers cut it: before a word, a number, punctuation or spacing.
_WORD = re.compile(r" ?[^\W\d_\u2e80-\uffff]+| ?\d+| ?[^\w\s]+[\r\n]*| ?\S|\s*[\r\n]+|\s+(?!\S)|\s+")


class Text(NamedTuple):
    prompt: Prompt
    # A typical answer, which is what is scored. Without one, the prompt itself is.
    answer: str = ""
    # The cell of --expected.
    expected: str = ""


class Passage(NamedTuple):
    """Each of its tokens is predicted from the prefix and the tokens before it. They are ids, or pieces of text."""

    prefix: Sequence[Any]
    tokens: Sequence[Any]
    is_answer: bool

    def within(self, context_tokens: int) -> "Passage":
        """Without the positions that do not fit in a context of this length."""
        return self._replace(tokens=self.tokens[: max(0, context_tokens - len(self.prefix) - 1)])

    def context(self, position: int) -> Context:
        parts = [*self.prefix, *self.tokens[:position]]
        return "".join(parts) if isinstance(parts[0], str) else parts


def read_texts(path: Path | None, encoding: str, expected: str | None = None, match: str = "exact") -> list[Text]:
    """The user's texts in an order that is random but always the same, or else labctl's own."""
    if not path:
        return [Text(Prompt([user(each["prompt"])]), each["output"]) for each in own_texts()]
    table, reader, texts = TableFile(path, encoding), PromptReader(), []
    if table.format == ".txt":
        texts = [Text(prompt) for prompt in read_prompts(path, encoding=encoding)]
    for where, row in () if texts else table.records(reader.expected_header):
        # The expected answer must not reach the model, whatever its column is called.
        keys = [key for key in row if _is_named(key, expected)] if isinstance(row, dict) else []
        cell = rows.text_of(row.pop(keys[0])) if keys else ""
        if prompt := reader.prompt(row, where):
            check_expected(match, cell, where)
            texts.append(Text(prompt, _answer_in(row), cell))
    if expected and not any(each.expected.strip() for each in texts):
        raise InputError(f"{path} has no column named {expected} (--expected), or that column is empty")
    random.Random(0).shuffle(texts)
    return texts


def _is_named(key: str, column: str | None) -> bool:
    return column is not None and rows.normalize_name(key) == rows.normalize_name(column)


def _answer_in(row: Any) -> str:
    cells = rows.with_normalized_keys(row)
    messages = row if isinstance(row, list) else cells.get("messages")
    last: Message = rows.with_normalized_keys(messages[-1]) if isinstance(messages, list) and messages else {}
    candidates = [last.get("content") if last.get("role") == "assistant" else None, *map(cells.get, _ANSWER_COLUMNS)]
    return next((each for each in candidates if isinstance(each, str) and each.strip()), "")


def choose_passages(
    texts: Sequence[Text], tokens: int, tokenizer: Tokenizer | None, kind: RequestKind, longest: int
) -> list[Passage]:
    """The beginnings of the texts, with `tokens` in all if they have so many, and at most `longest` from each."""
    distinct = {(plain_text(each.prompt.messages), each.answer): each for each in texts}
    passages = _without_shared_beginnings([_passage(each, tokenizer, kind) for each in [*distinct.values()][:tokens]])
    each_gives = min(longest, _USUAL_PIECE, max(_SHORTEST_PIECE, tokens // _FEWEST_TEXTS))
    while each_gives < longest and sum(min(each_gives, len(each.tokens)) for each in passages) < tokens:
        each_gives += 1
    chosen = []
    for passage in passages:
        if part := passage.tokens[: min(each_gives, tokens)]:
            chosen.append(passage._replace(tokens=part))
            tokens -= len(part)
    if not chosen:
        raise InputError("the texts of --prompts are too short to be scored; add a column `output` with answers")
    return chosen


def _without_shared_beginnings(passages: Sequence[Passage]) -> list[Passage]:
    """Prompts often begin with the same instructions. Those contexts must count once, not once for each prompt."""
    result = list(passages)
    prompts = sorted(([*each.prefix, *each.tokens], index) for index, each in enumerate(passages) if not each.is_answer)
    for (before, _), (parts, index) in itertools.pairwise(prompts):
        shared = sum(itertools.takewhile(bool, map(operator.eq, before, parts)))
        result[index] = Passage(parts[: shared + 1], parts[shared + 1 :], is_answer=False)
    return result


def fingerprint(passages: Sequence[Passage]) -> str:
    """For the same texts, it is equal only if they were cut into the same tokens. Chat templates may differ."""
    return digest(*(str(each.tokens) for each in passages))


def _passage(text: Text, tokenizer: Tokenizer | None, kind: RequestKind) -> Passage:
    prompt = text.prompt
    if not text.answer:
        whole = plain_text(prompt.messages)
        parts: Sequence[Any] = tokenizer.encode(whole, special_tokens=True) if tokenizer else _WORD.findall(whole)
        return Passage(parts[:1], parts[1:], is_answer=False)
    if not tokenizer:
        return Passage([f"{plain_text(prompt.messages)}\n\n"], _WORD.findall(text.answer), is_answer=True)
    # Some templates hold today's date, which would differ between variants that run around midnight.
    fields = dict(prompt.fields or {})
    fields["chat_template_kwargs"] = {"strftime_now": _FIXED_DAY.strftime, **fields.get("chat_template_kwargs", {})}
    return Passage(
        tokenizer.encode_prompt(prompt.messages, kind, fields), tokenizer.encode(text.answer), is_answer=True
    )
