"""The prompts of a sheet, as a file of their own: all that an engine's side needs, and what identifies the input."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import msgspec

from labctl.core.messages import user
from labctl.core.notation import flag
from labctl.core.request_kinds import DEFAULT_KIND
from labctl.studies.batch import Batch
from labctl.studies.batch.replies import Request
from labctl.workload.conversations import Prompt

_decode = msgspec.json.Decoder(str | Request).decode
SAMPLING = ("temperature", "top_p", "top_k", "seed")


class Encoder:
    """Makes a line of each row: empty if it has no prompt, a JSON string if it has only a text, and else a `Request`.

    An option that the user gave overrides the row's own value. An option's default does not.
    """

    def __init__(self, spec: Batch | None = None) -> None:
        self._kind = spec.request_kind if spec else DEFAULT_KIND
        options = spec.explicit & {*SAMPLING, "max_tokens", "system"} if spec else frozenset()
        self._options = {name: flag(name) for name in options} | dict.fromkeys(spec.body if spec else (), "--body")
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
        return msgspec.json.encode(text if is_only_text else Request(messages, limit, fields)) + b"\n"

    def notes(self) -> list[str]:
        return [
            f"{self._options[name]} overrides the {name} of {rows:,} row(s) in the file."
            for name, rows in self._overridden.items()
        ]

    def _overrides(self, name: str) -> bool:
        if name in self._options:
            self._overridden[name] += 1
        return name in self._options


def count(path: Path) -> int:
    with path.open("rb") as lines:
        return sum(1 for _ in lines)


def unanswered(path: Path, answered: bytearray, part: int, parts: int) -> Iterator[tuple[int, Request]]:
    with path.open("rb") as lines:
        for row, line in enumerate(lines):
            if row % parts == part and len(line) > 1 and not answered[row]:
                found = _decode(line)
                yield row, Request([user(found)]) if isinstance(found, str) else found
