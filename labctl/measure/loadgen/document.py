"""Reads a response that is one JSON document, for a kind of request that generates no text."""

from dataclasses import dataclass

from labctl.core.request_kinds import RequestKind
from labctl.measure.loadgen.response import Response, error_text
from labctl.measure.loadgen.usage import Usage

_DOCUMENT_LIMIT_BYTES = 256 << 20
_SHOWN_BYTES = 200


@dataclass(slots=True, eq=False, kw_only=True)
class DocumentResponse(Response):
    kind: RequestKind
    # How many texts the request holds.
    texts: int

    def on_body(self, piece: bytes) -> None:
        self._keep_unparsed(piece, _DOCUMENT_LIMIT_BYTES)

    def _end_answer(self, complete: bool) -> None:
        if not complete:
            self.fail("truncated", "the response stopped before the answer was complete")
            return
        try:
            self.usage = Usage(prompt_tokens=self.kind.parse_document(self._unparsed, self.texts))
            self.done, self.finish_s = True, self._read_s
        except (ValueError, RecursionError) as error:
            beginning = error_text(self._unparsed[:_SHOWN_BYTES])
            self.fail("malformed", f"the response is not a valid answer ({error}): {beginning}")
