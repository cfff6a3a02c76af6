"""The request file, with one line per input row.

It is all that a workflow needs of the input, and its checksum identifies the input when answers are reused.
"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from labctl.core.messages import Message, user
from labctl.core.notation import flag
from labctl.studies.batch import Batch
from labctl.workload.conversations import Prompt

SAMPLING = ("temperature", "top_p", "top_k", "seed")


class RowRequest(msgspec.Struct, omit_defaults=True):
    messages: list[Message]
    # The row's own token limit, and its other request fields, such as `tools`.
    max_tokens: int | None = None
    fields: dict[str, Any] = {}


_decode = msgspec.json.Decoder(str | RowRequest).decode


class RequestEncoder:
    """Encodes a row as an empty line if it has no prompt, a JSON string if it is plain text, or a `RowRequest`.

    An option that the user gave overrides the row's own value. An option's default does not.
    """

    def __init__(self, spec: Batch) -> None:
        self._kind = spec.request_kind
        options = spec.explicit & {*SAMPLING, "max_tokens", "system"}
        self._options = {name: flag(name) for name in options} | dict.fromkeys(spec.body, "--body")
        self._overridden: Counter[str] = Counter()

    def line(self, prompt: Prompt | None) -> bytes:
        if not prompt:
            return b"\n"
        messages, limit = list(prompt.messages), prompt.output_tokens
        if messages[0]["role"] in ("system", "developer") and self._overrides("system"):
            del messages[0]
        if limit and self._overrides("max_tokens"):
            limit = None
        self._kind.check_prompt(prompt.messages, prompt.fields, prompt.where)
        fields = {name: value for name, value in (prompt.fields or {}).items() if not self._overrides(name)}
        text = messages[0]["content"]
        is_only_text = not (fields or limit) and isinstance(text, str) and messages == [user(text)]
        return msgspec.json.encode(text if is_only_text else RowRequest(messages, limit, fields)) + b"\n"

    def notes(self) -> list[str]:
        return [
            f"{self._options[name]} overrides the {name} of {rows:,} row(s) in the file."
            for name, rows in self._overridden.items()
        ]

    def _overrides(self, name: str) -> bool:
        if name in self._options:
            self._overridden[name] += 1
        return name in self._options


def count_rows(path: Path) -> int:
    with path.open("rb") as lines:
        return sum(1 for _ in lines)


def unanswered_rows(
    path: Path, answered: bytearray, shard: int = 0, shards: int = 1
) -> Iterator[tuple[int, RowRequest]]:
    with path.open("rb") as lines:
        for row, line in enumerate(lines):
            if row % shards == shard and len(line) > 1 and not answered[row]:
                request = _decode(line)
                yield row, RowRequest([user(request)]) if isinstance(request, str) else request
