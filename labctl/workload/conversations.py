"""What each request says: synthetic text of exact length, the user's prompts, or a trace's lengths.

A conversation is a pure function of the seed and its number, so that any process can write any
one when it is needed, and nothing is held in memory for the requests to come.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from labctl.core.messages import Message, plain_text, user, with_prefix  # noqa: F401
from labctl.workload.vocabulary import WORDS

# Input and output tokens, unless the user says otherwise.
GPU_LENGTHS = (512, 128)
CPU_LENGTHS = (64, 32)
# The size of a block that one of a Mooncake trace's `hash_ids` stands for.
BLOCK_TOKENS = 512
# A spread of lengths is cut off here, so that the longest request is known beforehand.
_DEVIATIONS = 3
# A prompt's first words spell its number, which makes it differ from every other at once.
_LEAD_WORDS = 3


@dataclass(frozen=True, slots=True)
class Prompt:
    """One of the user's: the first request's messages, and what the user says in later turns."""

    messages: Sequence[Message]
    followups: Sequence[str] = ()
    output_tokens: int | None = None
    where: str = ""
    duplicate: bool = False
    # Further fields of its requests, such as `tools`.
    fields: Mapping[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class Trace:
    """Recorded traffic in order of arrival, from offset 0. `blocks` is empty if it names no prefixes.

    With no `offsets_s` it gives only lengths, round and round, to arrivals that are timed otherwise.
    """

    offsets_s: Sequence[float]
    input_tokens: Sequence[int]
    output_tokens: Sequence[int]
    blocks: Sequence[Sequence[int]] = ()
    block_tokens: int = BLOCK_TOKENS


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    followups: Sequence[str]
    output_tokens: int
    # The first request's length, where labctl chose it.
    input_tokens: int | None = None
    repeated: bool = False
    fields: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Workload:
    seed: int
    input_tokens: int
    output_tokens: int
    input_stddev: float = 0.0
    output_stddev: float = 0.0
    prefix_tokens: int = 0
    turns: int = 1
    # What the user adds in each later turn. None is as much as the first prompt has besides its prefix.
    follow_up_tokens: int | None = None
    prompts: Sequence[Prompt] = ()
    trace: Trace | None = None
    words: Sequence[str] = WORDS
    # What the server wraps around a prompt: the chat template, a start token.
    template_tokens: int = 0
    # New for each point. It keeps the user's prompts from finding earlier points and runs in the server's cache.
    cache_salt: str = ""
    # Whether the salt also goes before each prompt as words, for a server that ignores the field `cache_salt`.
    marks_prompts: bool = False

    def conversation(self, first: int, index: int) -> Conversation:
        """Number `index` of a point that starts after the run's `first` conversations.

        Lengths depend on `index` alone, so every point meets the same ones. Text never recurs.
        """
        serial = first + index
        if self.trace:
            return self._traced(self.trace, first, index)
        lengths = random.Random(f"{self.seed} lengths {index}")
        output_tokens = _drawn(lengths, self.output_tokens, self.output_stddev, least=1)
        if self.prompts:
            return self._of_prompts(serial, index, output_tokens)
        fixed = self.template_tokens + self.prefix_tokens
        input_tokens = _drawn(lengths, self.input_tokens, self.input_stddev, least=fixed + 1)
        words = self._words("prefix", 0, self.prefix_tokens) + self._words("own", serial, input_tokens - fixed)
        added = self.follow_up_tokens or input_tokens - fixed
        followups = [" ".join(self._words(turn, serial, added)) for turn in range(1, self.turns)]
        return Conversation([user(" ".join(words))], followups, output_tokens, input_tokens)

    def turns_of(self, serial: int) -> int:
        if self.prompts:
            return 1 + len(self.prompts[serial % len(self.prompts)].followups)
        return self.turns

    @property
    def mean_turns(self) -> float:
        count = len(self.prompts) or 1
        return sum(map(self.turns_of, range(count))) / count

    @property
    def most_turns(self) -> int:
        return max(map(self.turns_of, range(len(self.prompts) or 1)))

    @property
    def longest_input(self) -> int:
        """Of a synthetic first request."""
        return round(self.input_tokens + _DEVIATIONS * self.input_stddev)

    @property
    def longest_output(self) -> int:
        return round(self.output_tokens + _DEVIATIONS * self.output_stddev)

    def _of_prompts(self, serial: int, index: int, output_tokens: int) -> Conversation:
        """Each pass through the prompts has its own salt: they share what they share in the file, and no more."""
        prompt, lap = self.prompts[serial % len(self.prompts)], index // len(self.prompts)
        salt, messages = f"{self.cache_salt}-{lap}", list(prompt.messages)
        if self.marks_prompts:
            messages[0] = with_prefix(messages[0], " ".join(random.Random(salt).choices(self.words, k=_LEAD_WORDS)))
        fields = dict(prompt.fields or {})
        # A salt in the file keeps its own requests apart. It must not let them find those of an earlier point.
        fields["cache_salt"] = f"{salt}-{fields['cache_salt']}" if "cache_salt" in fields else salt
        return Conversation(
            messages,
            prompt.followups,
            prompt.output_tokens or output_tokens,
            repeated=prompt.duplicate or lap > 0,
            fields=fields,
        )

    def _traced(self, trace: Trace, first: int, index: int) -> Conversation:
        lap, row = (0, index) if trace.offsets_s else divmod(first + index, len(trace.input_tokens))
        count = max(1, trace.input_tokens[row] - self.template_tokens)
        words: list[str] = []
        for block in trace.blocks[row] if trace.blocks else ():
            if len(words) < count:
                words += self._words(f"block {first}" + (f" lap {lap}" if lap else ""), block, trace.block_tokens)
        words = words[:count] + self._words("own", first + index, count - len(words))
        return Conversation([user(" ".join(words))], (), trace.output_tokens[row], count + self.template_tokens)

    def _words(self, kind: object, number: int, count: int) -> list[str]:
        if count <= 0:
            return []
        base = len(self.words)
        spelt = number + random.Random(f"{self.seed} {kind}").randrange(base**_LEAD_WORDS)
        lead = [self.words[spelt // base**place % base] for place in range(min(count, _LEAD_WORDS))]
        return lead + random.Random(f"{self.seed} {kind} {number}").choices(self.words, k=count - len(lead))


def _drawn(lengths: random.Random, mean: int, stddev: float, least: int) -> int:
    """A normal length, cut off equally on both sides so that the mean stays the one asked for."""
    reach = min(_DEVIATIONS * stddev, max(0, mean - least))
    return max(least, round(mean + max(-reach, min(reach, lengths.gauss(0, stddev)))))


with_lead = with_prefix
