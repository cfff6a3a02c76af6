"""One request from when it is due until it has its record."""

import operator
from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec import Struct

from labctl.adapters.loadgen.answer import Answer, Usage
from labctl.core.records import Record
from labctl.core.schedule import Arrival
from labctl.core.workload import Conversation, Message, user

if TYPE_CHECKING:
    from labctl.adapters.tokenizer import Tokenizer


class Finished(Struct, array_like=True):
    record: Record
    # What was asked and answered, for a tokenizer to count when the server has not.
    uncounted: tuple[list[Message], str] | None = None

    def count(self, tokenizer: "Tokenizer", chat: bool) -> None:
        if self.uncounted:
            self.record.input_tokens = tokenizer.count_prompt(self.uncounted[0], chat)
            self.record.output_tokens = max(1, tokenizer.count(self.uncounted[1]))
            self.record.tokens_from = "tokenizer"


@dataclass(slots=True, eq=False)
class Exchange:
    arrival: Arrival
    conversation: Conversation
    request: bytes
    turn: int = 0
    answer: Answer = field(default_factory=Answer)
    start_s: float = 0.0
    sent_s: float = 0.0
    send_lag_s: float = 0.0
    read_lag_s: float = 0.0
    # True while it is on a connection that has served before, and no byte has come back.
    may_be_stale: bool = False
    resent: bool = False

    def continue_conversation(self) -> bool:
        """Add the answer and the user's next turn to the messages, if there is to be one."""
        if self.answer.cause or self.turn + 1 >= self.arrival.turns:
            return False
        reply = {"role": "assistant", "content": self.answer.content.decode()}
        talk = self.conversation
        talk.messages = [*talk.messages, reply, user(talk.followups[self.turn])]
        return True

    def finished(self, end_s: float, forced_length: bool) -> Finished:
        answer, times_s = self.answer, self.answer.times_s
        # No answer that has text is 0 tokens long: such a usage is a placeholder.
        usage = answer.usage if answer.usage and answer.usage.completion_tokens else Usage()
        record = Record(
            conversation=self.arrival.number,
            turn=self.turn,
            start_s=self.start_s,
            first_s=times_s[0] if times_s else None,
            last_s=times_s[-1] if times_s else None,
            end_s=end_s,
            gaps_s=array("f", map(operator.sub, times_s[1:], times_s)).tobytes(),
            input_tokens=usage.prompt_tokens or None,
            output_tokens=usage.completion_tokens,
            cached_tokens=usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None,
            tokens_from="usage" if usage.completion_tokens else None,
            asked_input_tokens=None if self.turn else self.conversation.input_tokens,
            asked_output_tokens=self.conversation.output_tokens if forced_length else None,
            repeated_prompt=self.conversation.repeated and not self.turn,
            http_status=answer.status,
            finish_reason=answer.finish_reason,
            cause=answer.cause,
            message=answer.message,
            send_lag_s=self.send_lag_s,
            read_lag_s=self.read_lag_s,
            resent=self.resent,
        )
        if record.tokens_from or record.cause:
            return Finished(record)
        return Finished(record, (self.conversation.messages, (answer.reasoning + answer.content).decode()))
