"""Options for the requests that labctl can measure, but that its model of an engine does not describe."""

import re
from typing import Annotated

from labctl.core.errors import InputError
from labctl.core.notation import flag
from labctl.core.request_kinds import REQUEST_KINDS
from labctl.core.validation import Check
from labctl.spec.base import Section, option
from labctl.spec.load import WorkloadOptions
from labctl.spec.value_types import Name, one_of, whole_number

_ONLY_FOR_GENERATION = ("output_tokens", "output_stddev", "turns", "trace")
_SHORTEST_SIDE, _LONGEST_SIDE = 32, 4096


def _image_size(text: str) -> str:
    match = re.fullmatch(r"(\d{1,9})[xX×](\d{1,9})", text, re.ASCII)
    if not match or not all(_SHORTEST_SIDE <= int(side) <= _LONGEST_SIDE for side in match.groups()):
        raise ValueError(
            f"write the width and the height as in 1024x768, each from {_SHORTEST_SIDE} to {_LONGEST_SIDE}"
        )
    return f"{int(match[1])}x{int(match[2])}"


class AnyRequestOptions(WorkloadOptions):
    needs_generation = False

    endpoint: Annotated[str, one_of(*REQUEST_KINDS)] = option(
        Section.REQUESTS, "KIND", f"{', '.join(REQUEST_KINDS)}. [chat]", default="chat", choices=tuple(REQUEST_KINDS)
    )
    # OpenAI's API takes at most 2,048 texts.
    batch_size: Annotated[int, whole_number(1, 2048)] = option(
        Section.REQUESTS, "N", "Texts in each embeddings or rerank request, each of --input-tokens. [1]", default=1
    )
    images: Annotated[int, whole_number(0, 64)] = option(
        Section.REQUESTS, "N", "New images in each prompt. Their tokens add to --input-tokens.", default=0
    )
    image_size: Annotated[Name, Check(after=_image_size)] = option(
        Section.REQUESTS, "WxH", "The size of each image in pixels. [512x512]", default="512x512", needs=["images"]
    )

    def check(self) -> None:
        super().check()
        given = self.given
        if self.images and not self.request_kind.uses_chat_template:
            raise InputError("--images needs --endpoint chat")
        if self.request_kind.streams_text:
            if "batch_size" in given:
                raise InputError("--batch-size needs --endpoint embeddings or rerank")
        elif unused := [name for name in _ONLY_FOR_GENERATION if name in given]:
            raise InputError(
                f"{flag(unused[0])} does not apply with --endpoint {self.endpoint}, which generates no text"
            )
