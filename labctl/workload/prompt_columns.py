"""Works out the purpose of each column or key of a prompts file from its name."""

from collections.abc import Collection
from dataclasses import dataclass

from labctl.files.rows import normalize_name
from labctl.workload.request_fields import FIELDS, ONLY_IN_REQUESTS, SET_BY_LABCTL

_TEXT = ("text", "prompt", "input", "textinput", "prompts")
_MESSAGES = ("messages", "conversations", "conversation")
_LENGTH = ("outputlength", "outputtokens", "maxtokens", "maxcompletiontokens", "maxnewtokens")
_SYSTEM = ("system", "systemprompt", "systemmessage")
_MEDIA = {f"{kind}{ending}": kind for kind in ("image", "audio", "video") for ending in ("", "s", "url", "urls")}
# Nobody expects these to be sent, so leaving them out needs no note.
_LABELS = ("", "id", "customid", "method", "url", "output", "response", "answer", "completion", "expected", "label")
PROMPT_NAMES = frozenset((*_TEXT, *_MESSAGES, "instruction", "body"))


@dataclass(frozen=True, slots=True)
class PromptColumns:
    """Column names as they are written in the file. Of several names, the first that a row has is used."""

    text: tuple[str, ...]
    instruction: str | None
    messages: tuple[str, ...]
    system: str | None
    history: str | None
    length: tuple[str, ...]
    # The column that holds the request in an OpenAI batch file.
    body: str | None
    # Each key with its kind of media, or with the name of its field in the request.
    media: tuple[tuple[str, str], ...]
    fields: tuple[tuple[str, str], ...]
    unused: tuple[str, ...]
    # The text column, if no other column is used except the output length. This allows a fast path.
    only_text: str | None
    is_alpaca: bool
    is_sharegpt: bool
    is_lone_message: bool


def find_columns(keys: Collection[str], column: str | None, prefer: str, is_body: bool) -> PromptColumns:
    chosen = [key for key in keys if key == column] or [
        key for key in keys if column and normalize_name(key) == normalize_name(column)
    ]
    by_name = {normalize_name(key): key for key in keys if key not in chosen}
    if prefer in keys and not column:
        by_name[prefer] = prefer

    def present(*names: str) -> tuple[str, ...]:
        return tuple(by_name[each] for each in dict.fromkeys(names) if each in by_name)

    def first(*names: str) -> str | None:
        return next(iter(present(*names)), None)

    instruction = None if column else first("instruction")
    # Dolly calls Alpaca's input `context`. Alpaca's own `text` holds the answer too, so it is not a prompt.
    alpaca_input = present("input", "context")[:1] if instruction else ()
    text = tuple(chosen) if column else alpaca_input or present(prefer, *_TEXT)
    messages = () if column else present(*_MESSAGES)
    is_request = is_body or "messages" in by_name
    # A table of e-mails may have a `body` too, but then it has no `custom_id` beside its prompts.
    has_body = not (column or is_body) and ("customid" in by_name or not (text or messages or instruction))
    body = first("body") if has_body else None
    system, history, length = first(*_SYSTEM), first("history"), present(*_LENGTH)
    media = tuple((key, _MEDIA[each]) for each, key in by_name.items() if each in _MEDIA)
    fields = [
        (key, FIELDS[each])
        for each, key in by_name.items()
        if each in FIELDS and (is_request or each not in ONLY_IN_REQUESTS)
    ]
    others = {instruction, *messages, system, history, body, *dict(media), *dict(fields)} - {None}
    unused = [key for key in keys if key not in others and key not in (*text[:1], *length)]
    if is_body:
        fields += [(key, key) for key in unused if normalize_name(key) not in SET_BY_LABCTL]
        unused = [key for key in unused if normalize_name(key) in SET_BY_LABCTL]
    is_lone_message = "role" in by_name and not column and (prefer == "text" or not text)
    return PromptColumns(
        text=text,
        instruction=instruction,
        messages=messages,
        system=system,
        history=history,
        length=length,
        body=body,
        media=media,
        fields=tuple(fields),
        unused=tuple(key for key in unused if normalize_name(key) not in _LABELS),
        only_text=text[0] if text and not (others or is_lone_message) else None,
        is_alpaca=bool(alpaca_input),
        is_sharegpt=bool(messages) and "messages" not in by_name,
        is_lone_message=is_lone_message,
    )
