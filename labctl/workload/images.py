"""Synthetic images for prompts. No two have the same pixels, so none of an engine's caches helps."""

import base64
import io
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from labctl.core.messages import Message, is_text_part

# The marker, the length and the number of a JPEG's first quantization table. Its 64 entries follow.
_TABLE_START = b"\xff\xdb\x00\x43\x00"
_VARIED_ENTRIES = 24
# Before the server has counted them, an image is given room for one token for each 16 × 16 pixels, as in Pixtral.
# Models that cut images into tiles can need thousands of tokens for a small one.
_PIXELS_PER_TOKEN, LEAST_ROOM_TOKENS = 256, 4096


@dataclass(frozen=True, slots=True)
class Images:
    """The images of each request."""

    count: int
    pixels: int
    jpeg: bytes
    # What they add to a request's input together, once the server has counted them.
    tokens: int = 0

    @classmethod
    def of_size(cls, count: int, width: int, height: int) -> Self:
        """Blurred noise, which compresses about as well as a detailed photo."""
        from PIL import Image

        small = (width // 4, height // 4)
        noise = Image.frombytes("RGB", small, random.Random(0).randbytes(3 * small[0] * small[1]))
        noise.resize((width, height)).save(file := io.BytesIO(), "JPEG")
        return cls(count, width * height, file.getvalue())

    @property
    def room_tokens(self) -> int:
        return self.count * max(LEAST_ROOM_TOKENS, self.pixels // _PIXELS_PER_TOKEN)

    def added_to(self, message: Message, key: str) -> Message:
        """A copy of the message with images that depend on `key`. They follow any prefix that prompts share."""
        content, generator = message["content"], random.Random(key)
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content or []
        return message | {"content": [*parts, *(self._part(generator) for _ in range(self.count))]}

    def _part(self, generator: random.Random) -> dict[str, Any]:
        # Encoding a new image would delay the request. Another quantization table changes the pixels at no cost.
        jpeg, first = bytearray(self.jpeg), self.jpeg.index(_TABLE_START) + len(_TABLE_START)
        for entry in range(first, first + _VARIED_ENTRIES):
            jpeg[entry] += generator.getrandbits(2)
        return {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"}}


def media_count(messages: Sequence[Message]) -> int:
    """How many parts of the messages are images, audio or video."""
    contents = (message.get("content") for message in messages)
    return sum(not is_text_part(part) for content in contents if isinstance(content, list) for part in content)
