"""Options for the requests that labctl can measure, but that its model of an engine does not describe."""

from typing import Annotated

from labctl.core.errors import InputError
from labctl.core.notation import flag
from labctl.core.request_kinds import REQUEST_KINDS
from labctl.spec.base import Section, option
from labctl.spec.load import WorkloadOptions
from labctl.spec.value_types import one_of, whole_number

_ONLY_FOR_GENERATION = ("output_tokens", "output_stddev", "turns", "trace")


class AnyRequestOptions(WorkloadOptions):
    needs_generation = False

    endpoint: Annotated[str, one_of(*REQUEST_KINDS)] = option(
        Section.REQUESTS, "KIND", f"{', '.join(REQUEST_KINDS)}. [chat]", default="chat", choices=tuple(REQUEST_KINDS)
    )
    # OpenAI's API takes at most 2,048 texts.
    batch_size: Annotated[int, whole_number(1, 2048)] = option(
        Section.REQUESTS, "N", "Texts in each embeddings or rerank request, each of --input-tokens. [1]", default=1
    )

    def check(self) -> None:
        super().check()
        given = self.given
        if self.request_kind.streams_text:
            if "batch_size" in given:
                raise InputError("--batch-size needs --endpoint embeddings or rerank")
        elif unused := [name for name in _ONLY_FOR_GENERATION if name in given]:
            raise InputError(
                f"{flag(unused[0])} does not apply with --endpoint {self.endpoint}, which generates no text"
            )
