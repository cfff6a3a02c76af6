"""Chat messages in the format of the OpenAI API. labctl holds every prompt as a list of them."""

from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def with_prefix(message: Message, words: str) -> Message:
    """A copy of the message with `words` before its content."""
    if isinstance(content := message.get("content") or "", str):
        return message | {"content": f"{words} {content}"}
    return message | {"content": [{"type": "text", "text": words}, *content]}


def plain_text(messages: Sequence[Message]) -> str:
    """The text of all the messages, without their roles."""
    return "\n".join(map(text_of_message, messages))


def text_of_message(message: Message) -> str:
    """The content of a message, without any images, audio or video."""
    if isinstance(content := message.get("content") or "", list):
        return "\n".join(part if isinstance(part, str) else part["text"] for part in content if is_text_part(part))
    return str(content)


def is_text_part(part: Any) -> bool:
    return isinstance(part, str) or (isinstance(part, dict) and isinstance(part.get("text"), str))
