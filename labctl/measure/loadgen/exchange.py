"""One request with its response, and the record that is made from them."""

import json
import operator
from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from labctl.core.messages import Message, user
from labctl.core.records import Record
from labctl.core.request_kinds import RequestKind
from labctl.core.structured_output import is_structured
from labctl.measure.loadgen.document import DocumentResponse
from labctl.measure.loadgen.response import Response
from labctl.measure.loadgen.sse import StreamedResponse
from labctl.measure.loadgen.usage import Usage
from labctl.serving.endpoint import Endpoint
from labctl.workload.conversations import Conversation
from labctl.workload.schedule import Arrival

if TYPE_CHECKING:
    from labctl.workload.tokenizer import Tokenizer


class StructuredAnswer(Struct, array_like=True):
    text: str
    tool_calls: list[Any]


class FinishedRequest(Struct, array_like=True):
    record: Record
    # The prompt and the generated text, for a tokenizer to count if the server reported no usage.
    uncounted: tuple[list[Message], str] | None = None
    # The fields that came with the prompt. `tools` add to its token count.
    fields: dict[str, Any] | None = None
    # The answer, if it must be a tool call or match a schema.
    to_check: StructuredAnswer | None = None

    def count(self, tokenizer: "Tokenizer", kind: RequestKind) -> None:
        if self.uncounted:
            self.record.input_tokens = tokenizer.count_prompt(self.uncounted[0], kind, self.fields)
            self.record.output_tokens = max(1, tokenizer.count(self.uncounted[1])) if kind.streams_text else None
            self.record.tokens_from = "tokenizer"


@dataclass(slots=True, eq=False)
class Exchange:
    arrival: Arrival
    conversation: Conversation
    request: bytes
    turn: int = 0
    response: Response = field(default_factory=StreamedResponse)
    start_s: float = 0.0
    sent_s: float = 0.0
    send_lag_s: float = 0.0
    read_lag_s: float = 0.0
    # True while the request is on a reused connection and no byte has come back.
    may_be_stale: bool = False
    resent: bool = False
    # Whether the client has called `on_done` with it.
    reported: bool = False

    def continue_conversation(self) -> bool:
        """Adds the answer and the user's next turn to the messages. Returns False if there is no next turn."""
        if self.response.cause or self.turn + 1 >= self.arrival.turns:
            return False
        reply = {"role": "assistant", "content": self.response.content.decode()}
        self.conversation.messages = [*self.conversation.messages, reply, user(self.conversation.followups[self.turn])]
        return True

    def finished_at(self, endpoint: Endpoint, end_s: float) -> FinishedRequest:
        """Like `finished`, for a request that labctl built. It keeps an answer whose form must be checked."""
        fields, response = self.conversation.fields, self.response
        finished = self.finished(end_s, endpoint.forces_length_of(fields))
        if (fields or endpoint.body) and not response.cause and is_structured(endpoint.fields_with(fields)):
            finished.fields = dict(fields)
            finished.to_check = StructuredAnswer(response.content.decode(), response.tool_calls)
        return finished

    def finished(self, end_s: float, forced_length: bool) -> FinishedRequest:
        response, times_s = self.response, self.response.times_s
        record = Record(
            conversation=self.arrival.number,
            turn=self.turn,
            start_s=self.start_s,
            first_s=times_s[0] if times_s else None,
            first_answer_s=None if response.answer_chunk is None else times_s[response.answer_chunk],
            last_s=response.last_output_s if times_s or not response.cause else None,
            end_s=end_s,
            gaps_s=array("f", map(operator.sub, times_s[1:], times_s)).tobytes(),
            text_bytes=len(response.reasoning) + len(response.content) if not response.tool_calls else None,
            reasoning_only=bool(times_s) and response.answer_chunk is None,
            asked_input_tokens=None if self.turn else self.conversation.input_tokens,
            asked_output_tokens=self.conversation.output_tokens if forced_length else None,
            repeated_prompt=self.conversation.repeated and not self.turn,
            http_status=response.status,
            finish_reason=response.finish_reason,
            cause=response.cause,
            message=response.message,
            send_lag_s=self.send_lag_s,
            read_lag_s=self.read_lag_s,
            resent=self.resent,
            image_tokens=self.conversation.image_tokens,
        )
        if isinstance(response, DocumentResponse):
            record.texts = response.texts
        # Some servers report 0 output tokens as a placeholder.
        if response.usage and (response.usage.completion_tokens or response.usage.reasoning):
            self._apply_usage(record, response.usage)
        elif response.usage and response.usage.prompt_tokens and not (times_s or record.cause):  # It was not streamed.
            record.input_tokens, record.tokens_from = response.usage.prompt_tokens, "usage"
        if record.tokens_from or record.cause or not (times_s or record.texts):
            return FinishedRequest(record)
        text = (response.reasoning + response.content).decode() + (
            json.dumps(response.tool_calls) if response.tool_calls else ""
        )
        return FinishedRequest(record, (self.conversation.messages, text), dict(self.conversation.fields))

    def _apply_usage(self, record: Record, usage: Usage) -> None:
        """Copies the server's token counts into the record, and makes the record's times cover the same tokens."""
        response, chunks, completion = self.response, len(self.response.times_s), usage.completion_tokens or 0
        extra = usage.extra_reasoning(bool(response.reasoning))
        record.input_tokens, record.output_tokens = usage.prompt_tokens or None, completion + extra
        record.cached_tokens, record.reasoning_tokens = usage.cached, usage.reasoning or extra or None
        record.draft_tokens, record.accepted_tokens = response.draft_tokens, response.accepted_tokens
        record.tokens_from = "usage"
        record.unexplained_tokens = usage.surplus - extra if usage.total_tokens else 0
        if limit := self.conversation.output_tokens:
            record.tokens_over_limit = max(0, completion - limit)

        if (reasoning := record.reasoning_tokens) and response.answer_chunk is not None:
            # Far fewer chunks than tokens of reasoning means that it was hidden, or that only a summary was streamed.
            tokens_per_chunk = max(1, (record.output_tokens - reasoning) / (chunks - response.answer_chunk))
            if reasoning > 2 * tokens_per_chunk * response.answer_chunk:
                record.hidden_tokens, chunks = reasoning, chunks - response.answer_chunk
        elif not response.answer_chunk and 1 < (response.first_chunk_tokens or 0) < completion:
            record.hidden_tokens = (response.first_chunk_tokens or 0) - 1
        # Tokens may follow the last text, such as the end-of-sequence token. The final chunk gives their time.
        if chunks and record.output_tokens - record.hidden_tokens > chunks:
            record.last_s = max(response.times_s[-1], record.end_s if response.finish_s is None else response.finish_s)
