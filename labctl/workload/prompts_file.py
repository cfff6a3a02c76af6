"""Reads the user's prompts, for both `bench` and `batch`.

`read_prompts` reads a whole file. To stream one and keep every cell, as `batch` does:

    table = TableFile(path, encoding)               # its default limits are those of batch
    reader = PromptReader(column, prefer="input")   # column=None finds the prompt by the usual names
    with table.opened(reader.expected_header) as (header, rows):
        reader.check_header(path, header)
        for number, cells in enumerate(rows, 1):
            prompt = reader.prompt(dict(zip(header, cells)), f"{path}, row {number}")
    for note in reader.notes(): ...                 # show these: what is sent besides the text, and what is not

- Each row is a list as long as the header. `rows.ABSENT` stands for a key that a line of JSON lacks, and
  `rows.text_of` gives any cell as text. `column_index` finds another column, such as that of --expected.
- `table.format` is .csv, .tsv, .jsonl, .xlsx, .parquet or .txt, whether or not the file is compressed with gzip.
- `prompt` is None if the row has no prompt. Otherwise send `prompt.messages`, add `prompt.fields` (tools,
  temperature...; None if there are none) to the request, and take `prompt.output_tokens`, if set, as its limit.
  All of these can be encoded as JSON. `RequestKind.check_prompt` rejects a prompt that a kind of request cannot carry.
- With a `column`, that column alone is the text, or the messages. A system column and request fields still apply.
- Any problem with the file raises InputError.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from labctl.core.errors import InputError
from labctl.core.messages import Message, user
from labctl.core.request_kinds import REQUEST_KINDS
from labctl.files import rows
from labctl.files.headers import ExpectedHeader
from labctl.files.table_reader import TableFile, column_index
from labctl.files.text import FileLimits
from labctl.spec.value_types import MAX_TOKENS
from labctl.workload.chat_messages import read_history, read_messages, with_media, with_tool_calls
from labctl.workload.conversations import Prompt
from labctl.workload.prompt_columns import PROMPT_NAMES, PromptColumns, find_columns
from labctl.workload.request_fields import read_fields

MAX_PROMPTS = 1_000_000
_LIMITS = FileLimits(max_bytes=1 << 30, max_entries=MAX_PROMPTS, entries="prompts")
_USUAL_COLUMNS = "text, prompt, input, instruction or messages"
_MAX_LAYOUTS = 1000


def read_prompts(
    path: Path, turns: int = 1, encoding: str = "utf-8", note: Callable[[str], None] = lambda _: None
) -> list[Prompt]:
    """With more than one turn, a conversation's user messages are replayed one by one, up to `turns`."""
    table, reader = TableFile(path, encoding, _LIMITS), PromptReader(turns=turns)
    if table.format == ".txt":
        prompts = [Prompt([user(line)], where=where) for where, line in table.text.lines()]
    else:
        description = f"a column named {_USUAL_COLUMNS} (for a prompt on each line, name the file .txt)"
        prompts, skipped, first_skipped = [], 0, ""
        for where, item in table.records(reader.expected_header._replace(description=description)):
            if prompt := reader.prompt(item, where):
                prompts.append(prompt)
            else:
                skipped, first_skipped = skipped + 1, first_skipped or where
        if skipped:
            note(f"Left out {skipped:,} row(s) with no prompt, the first at {first_skipped}.")
    if not prompts:
        raise InputError(f"{path} holds no prompts")
    if turns > 1 and not any(prompt.followups for prompt in prompts):
        raise InputError(f"--turns needs conversations, but nothing in {path} has a second user message")
    for each in reader.notes():
        note(each)
    return prompts


class PromptReader:
    """Turns the rows of one file into prompts."""

    def __init__(self, column: str | None = None, turns: int = 1, prefer: str = "text") -> None:
        """If a row has several of the columns text, prompt and input, the one named by `prefer` is used."""
        self._column, self._turns, self._prefer = column, turns, prefer
        self._layouts: dict[tuple[object, ...], PromptColumns] = {}
        # Ordered sets, for the notes.
        self._sent: dict[str, None] = {}
        self._unused: dict[str, None] = {}

    @property
    def expected_header(self) -> ExpectedHeader:
        if self._column:
            return ExpectedHeader(self._is_header, f"a column named {self._column}; check --column")
        return ExpectedHeader(
            self._is_header, f"a column named {_USUAL_COLUMNS}; name the one with the prompts with --column"
        )

    def check_header(self, path: Path, header: list[str]) -> None:
        if self._column:
            column_index(path, header, self._column)
        elif not self._is_header([rows.normalize_name(each) for each in header]):
            raise InputError(f"{path} has no header with {self.expected_header.description}")
        elif text := self._columns(header).text:
            column_index(path, header, text[0])

    def prompt(self, row: Any, where: str) -> Prompt | None:
        """None if the row has no user message."""
        if not isinstance(row, dict):
            row = {"text" if isinstance(row, str) else "messages": row}
        columns = self._layouts.get((False, *row)) or self._columns(row)
        if columns.only_text and isinstance(text := row[columns.only_text], str):
            length = _output_length(rows.first_value(row, columns.length), where) if columns.length else None
            return Prompt([user(text)], (), length, where) if text.strip() else None
        try:
            if columns.body and rows.has_value(row[columns.body]):
                row = _request_body(row, columns.body, where)
                columns = self._columns(row, is_body=True)
            return self._prompt(row, columns, where)
        except RecursionError:
            raise InputError(f"{where} is nested too deeply (recursion limit)") from None

    def notes(self) -> list[str]:
        """Tells the user which columns of the rows read so far are sent, and which are not."""
        lists = {
            "Sent with the prompts, from their file": self._sent,
            "In the prompts file, but not sent": [key for key in self._unused if key not in self._sent],
        }
        return [f"{title}: {', '.join(keys)[:300]}." for title, keys in lists.items() if keys]

    def _is_header(self, names: Collection[str]) -> bool:
        return rows.normalize_name(self._column) in names if self._column else not PROMPT_NAMES.isdisjoint(names)

    def _columns(self, keys: Collection[str], is_body: bool = False) -> PromptColumns:
        if not (columns := self._layouts.get(layout := (is_body, *keys))):
            columns = find_columns(keys, None if is_body else self._column, self._prefer, is_body)
            if len(self._layouts) < _MAX_LAYOUTS:
                self._layouts[layout] = columns
                self._unused |= dict.fromkeys(columns.unused)
        return columns

    def _prompt(self, row: Mapping[str, Any], columns: PromptColumns, where: str) -> Prompt | None:
        messages, is_sharegpt = self._messages(row, columns, where)
        if columns.history and (history := self._sent_value(row, columns.history)):
            messages = [*read_history(history, where), *messages] if messages else []
        if columns.system and (system := self._sent_value(row, columns.system)):
            first = {"role": "system", "content": rows.text_of(system)}
            messages = messages if first in messages[:1] else [first, *messages]
        user_turns = [index for index, each in enumerate(messages) if each["role"] == "user" and each["content"]]
        if not user_turns:
            return None
        fields = self._fields(row, columns, where) if columns.fields else {}
        followups: Sequence[str] = ()
        if self._turns == 1 and not is_sharegpt:  # Send all the messages except a final answer.
            while messages[-1]["role"] in ("assistant", "function_call") and not fields.get("continue_final_message"):
                messages.pop()
            if len(messages) > 2:
                messages = with_tool_calls(messages, where)
        else:
            followups = [messages[index]["content"] for index in user_turns[1 : self._turns]]
            # ShareGPT cuts long conversations in pieces, some of which begin with an answer.
            messages = [
                each for each in messages[: user_turns[0] + 1] if each["role"] in ("system", "developer", "user")
            ]
        for key, kind in columns.media:
            if media := self._sent_value(row, key):
                last = max(index for index, each in enumerate(messages) if each["role"] == "user")
                messages[last] = with_media(messages[last], key, kind, media, where)
        length = _output_length(rows.first_value(row, columns.length), where) if columns.length else None
        return Prompt(messages, followups, length, where, fields=fields or None)

    def _messages(self, row: Mapping[str, Any], columns: PromptColumns, where: str) -> tuple[list[Message], bool]:
        """The row's messages, and whether they are a ShareGPT conversation."""
        conversation = rows.first_value(row, columns.messages) if columns.messages else None
        if conversation is not None and not (isinstance(conversation, str) and columns.text):
            return read_messages(rows.parsed_json(conversation, columns.messages[0], where), where), columns.is_sharegpt
        if columns.is_lone_message:
            raise InputError(f'{where} is a single message; write each conversation as {{"messages": […]}}')
        if not (columns.text or columns.instruction or columns.messages or columns.body or self._column):
            raise InputError(f"{where} has no text under {_USUAL_COLUMNS}, and no conversations or body")
        value = next((row[key] for key in columns.text if row[key] is not rows.ABSENT), None)
        if isinstance(value, list) and value and rows.with_normalized_keys(value[0]).keys() & {"role", "from"}:
            return read_messages(value, where), "from" in value[0]
        if isinstance(value, list | dict) and not self._column and self._prefer == "text":
            raise InputError(f"{where}: {columns.text[0]} is neither text nor a list of messages")
        text = rows.text_of(value)
        if columns.instruction:
            instruction = rows.text_of(row[columns.instruction])
            if not text.strip():
                text = instruction
            elif instruction.strip() and (columns.is_alpaca or instruction not in text):
                text = f"{instruction}\n\n{text}"
        return [user(text)] if text.strip() else [], False

    def _fields(self, row: Mapping[str, Any], columns: PromptColumns, where: str) -> dict[str, Any]:
        given = {field: value for key, field in columns.fields if (value := self._sent_value(row, key)) is not None}
        return _as_plain_json(read_fields(given, where))

    def _sent_value(self, row: Mapping[str, Any], key: str) -> Any:
        if not rows.has_value(value := row[key]):
            return None
        self._sent[key] = None
        return value


def _request_body(row: Mapping[str, Any], key: str, where: str) -> dict[str, Any]:
    """The request in a line of an OpenAI batch file."""
    url = rows.text_of(rows.with_normalized_keys(row).get("url"))
    routes = tuple(f"/{kind.route}" for kind in REQUEST_KINDS.values() if kind.streams_text)
    if url and not url.rstrip("/").endswith(routes):
        raise InputError(f"{where} is a request to {url[:60]}; labctl reads only requests to {' and '.join(routes)}")
    if not isinstance(body := rows.parsed_json(row[key], key, where), dict):
        raise InputError(f"{where}: {key} must be a JSON object with messages or a prompt")
    return body


def _as_plain_json(fields: dict[str, Any]) -> dict[str, Any]:
    """Converts each Decimal to a float, because it would otherwise be sent as a string."""
    return msgspec.json.decode(rows.encode(fields), type=dict[str, Any])


def _output_length(value: Any, where: str) -> int | None:
    if value is None:
        return None
    if not 0 < (count := rows.parse_count(value, where)) <= MAX_TOKENS:
        raise InputError(f"{where}: an output length must be from 1 to {MAX_TOKENS:,}, not {value}")
    return count
