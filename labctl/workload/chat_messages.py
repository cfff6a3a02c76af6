"""Converts the chat messages of common data set formats to the format of the OpenAI API."""

from typing import Any

import msgspec

from labctl.core.errors import InputError
from labctl.core.messages import Message, user
from labctl.files import rows

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "function_call"),
    **dict.fromkeys(("tool", "observation", "function_response", "tool_response"), "tool"),
    **{role: role for role in ("system", "developer", "function")},
}
_OTHER_KEYS = ("name", "tool_calls", "tool_call_id", "function_call", "reasoning", "reasoning_content", "cache_control")


def read_messages(items: Any, where: str) -> list[Message]:
    """A ShareGPT function call keeps the role `function_call`, for `with_tool_calls` to convert if it is sent."""
    if not isinstance(items, list):
        raise InputError(f"{where} is neither text nor a list of messages")
    return [_message(item, where) for item in items]


def _message(item: Any, where: str) -> Message:
    if type(item) is dict and len(item) == 2:  # A fast path that fits nearly every message.
        role, content = item.get("role") or item.get("from"), item.get("content") or item.get("value")
        if type(content) is str and type(role) is str and role in _ROLES:
            return {"role": _ROLES[role], "content": content}
    fields = rows.with_normalized_keys(item)
    written = fields.get("role", fields.get("from"))
    if not (role := _ROLES.get(str(written).strip().lower())):
        problem = "no role" if written is None else f"the unknown role {str(written)[:40]!r}"
        raise InputError(f"{where} has a message with {problem}; use system, user, assistant or tool")
    content = fields.get("content", fields.get("value"))
    if not (isinstance(content, str | list) or "toolcalls" in fields or "functioncall" in fields):
        raise InputError(f"{where} has a message with no content")
    message = {"role": role, "content": content}
    if len(item) > 2 or content is None:
        if item.get("images"):
            raise InputError(f"{where} has a message with `images`; put them in its content as image_url parts")
        message |= {key: item[key] for key in _OTHER_KEYS if item.get(key) is not None}
    return message


def with_tool_calls(messages: list[Message], where: str) -> list[Message]:
    """Converts ShareGPT's function calls to tool calls, and gives each result the id of its call."""
    converted: list[Message] = []
    open_ids: list[str] = []
    for message in messages:
        if message["role"] == "function_call":
            calls = _tool_calls(message["content"], len(converted), where)
            open_ids = [call["id"] for call in calls]
            message = {"role": "assistant", "content": None, "tool_calls": calls}
        elif message["role"] == "tool" and open_ids:
            message = {"tool_call_id": open_ids.pop(0)} | message
        converted.append(message)
    return converted


def _tool_calls(content: Any, position: int, where: str) -> list[dict[str, Any]]:
    written = rows.parsed_json(content, "a function call", where)
    calls = []
    for number, call in enumerate(written if isinstance(written, list) else [written]):
        if not isinstance(call, dict) or "name" not in call:
            raise InputError(f"{where} has a function call with no name")
        arguments = call.get("arguments", {})
        text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
        # Mistral's templates accept only ids of nine letters or digits.
        id_ = f"c{position:05}{number:03}"
        calls.append({"id": id_, "type": "function", "function": {"name": call["name"], "arguments": text}})
    return calls


def read_history(history: Any, where: str) -> list[Message]:
    """Reads Alpaca's `history`, which holds the earlier turns as pairs of a question and its answer."""
    pairs = rows.parsed_json(history, "history", where)
    if isinstance(pairs, list) and all(isinstance(each, dict) for each in pairs):
        return read_messages(pairs, where)
    try:
        turns = msgspec.convert(pairs, list[tuple[str, str]])
    except msgspec.ValidationError:
        raise InputError(f"{where}: history must be a list of [question, answer] pairs; fix or rename it") from None
    return [each for question, answer in turns for each in (user(question), {"role": "assistant", "content": answer})]


def with_media(message: Message, column: str, kind: str, value: Any, where: str) -> Message:
    """A copy of the message with the images, audio or video from a column before its text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = rows.parsed_json(value, column, where)
    urls = value if isinstance(value, list) else [value]
    if not all(isinstance(url, str) and url.startswith(("http://", "https://", "data:")) for url in urls):
        raise InputError(
            f"{where}: {column} must hold http(s) or data: URLs, because labctl does not upload files. "
            "To send the text alone, rename or remove that column"
        )
    if isinstance(content := message["content"], str):
        # The server inserts its own placeholder for each part.
        content = [{"type": "text", "text": content.replace(f"<{kind}>", "").strip()}]
    return message | {"content": [*({"type": f"{kind}_url", f"{kind}_url": {"url": url}} for url in urls), *content]}
