"""The content of each request: synthetic text of an exact length, the user's prompts, or text of a trace's lengths.

A conversation is a pure function of the seed and its number. Any worker can therefore build any conversation when it
is due, and future requests take no memory.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from labctl.core.messages import Message, plain_text, user, with_prefix
from labctl.workload.images import Images
from labctl.workload.natural_text import NaturalText
from labctl.workload.vocabulary import WORDS

# The size of a block that one of a Mooncake trace's `hash_ids` stands for.
BLOCK_TOKENS = 512
# Random lengths are clipped at this many standard deviations, so that the longest request is known in advance.
_DEVIATIONS = 3
# A prompt's first words encode its number, so that no two prompts share a prefix by chance.
_LEAD_WORDS = 3
# The length of a rerank request's query, unless the texts are very short.
QUERY_WORDS = 16


@dataclass(frozen=True, slots=True)
class Prompt:
    """A prompt from the user's file: the messages of the first request, and the user's messages in later turns."""

    messages: Sequence[Message]
    followups: Sequence[str] = ()
    output_tokens: int | None = None
    where: str = ""
    duplicate: bool = False
    # Other fields of its requests, such as `tools`.
    fields: Mapping[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class Trace:
    """Recorded traffic in order of arrival, from offset 0. `blocks` is empty if it records no shared prefixes.

    Without `offsets_s` it supplies only lengths, in a cycle, and a rate or a concurrency decides the timing.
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
    # The length of the first request, if labctl chose it.
    input_tokens: int | None = None
    repeated: bool = False
    fields: Mapping[str, Any] = field(default_factory=dict)
    image_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class Workload:
    seed: int
    input_tokens: int
    output_tokens: int
    input_stddev: float = 0.0
    output_stddev: float = 0.0
    prefix_tokens: int = 0
    turns: int = 1
    # The length of the user's message in each later turn. None means that of the first prompt without its prefix.
    follow_up_tokens: int | None = None
    prompts: Sequence[Prompt] = ()
    trace: Trace | None = None
    words: Sequence[str] = WORDS
    # The tokens that the server adds to a prompt, such as the chat template or a start token.
    template_tokens: int = 0
    # New for each point, so that the user's prompts do not hit what earlier points and runs left in the prefix cache.
    cache_salt: str = ""
    # Whether each prompt also starts with random words, for a server that ignores the field `cache_salt`.
    marks_prompts: bool = False
    # How many texts a request holds, and whether a query comes before them. The lengths are those of each text,
    # together with the query.
    batch_size: int = 1
    has_query: bool = False
    # For a server that reads the query once, and not again with each text: the template tokens of the query.
    lone_query_template_tokens: int | None = None
    images: Images | None = None
    # What follows the first words of each synthetic prompt. Without it, random words do.
    natural_text: NaturalText | None = None

    def conversation(self, first: int, index: int) -> Conversation:
        """Conversation number `index` of a point. The run had sent `first` conversations before that point.

        Lengths depend only on `index`, so every point gets the same lengths. Synthetic text is never repeated.
        """
        if self.batch_size > 1 or self.has_query:
            return self._batch(first, index)
        conversation = self._single(first, index)
        if images := self.images:
            key = f"{self.seed} {self.cache_salt} {first + index}"
            conversation.messages[-1] = images.added_to(conversation.messages[-1], key)
            conversation.image_tokens = images.tokens
            if conversation.input_tokens:
                conversation.input_tokens += images.tokens
        return conversation

    def _batch(self, first: int, index: int) -> Conversation:
        size = self.batch_size
        texts = [self._single(first * size, index * size + place) for place in range(size)]
        messages = [message for text in texts for message in text.messages]
        if self.has_query and self.prompts:
            messages.insert(0, user(" ".join(plain_text(messages[:1]).split()[:QUERY_WORDS])[: 8 * QUERY_WORDS]))
        elif self.has_query:
            messages.insert(0, user(_text(self._words("query", first + index, self.query_tokens))))
        input_tokens = sum(text.input_tokens or 0 for text in texts) or None
        if input_tokens and self.lone_query_template_tokens is not None:
            input_tokens -= (size - 1) * (self.query_tokens + self.lone_query_template_tokens)
        return Conversation(messages, (), 0, input_tokens, any(text.repeated for text in texts), texts[0].fields)

    def _single(self, first: int, index: int) -> Conversation:
        serial = first + index
        if self.trace:
            return self._from_trace(self.trace, first, index)
        input_tokens, output_tokens = self.lengths(index)
        if self.prompts:
            return self._from_prompts(serial, index, output_tokens)
        fixed = self.template_tokens + self.prefix_tokens + self.query_tokens
        words = self._words("prefix", 0, self.prefix_tokens) + self._words("own", serial, input_tokens - fixed)
        added = self.follow_up_tokens or input_tokens - fixed
        followups = [_text(self._words(turn, serial, added)) for turn in range(1, self.turns)]
        return Conversation([user(_text(words))], followups, output_tokens, input_tokens)

    def lengths(self, index: int) -> tuple[int, int]:
        """The tokens of the first request of a synthetic conversation, and those of each answer."""
        shortest_input = self.template_tokens + self.prefix_tokens + self.query_tokens + 1
        if not (self.input_stddev or self.output_stddev):
            return max(self.input_tokens, shortest_input), self.output_tokens
        lengths = random.Random(f"{self.seed} lengths {index}")
        output_tokens = _random_length(lengths, self.output_tokens, self.output_stddev, minimum=1)
        return _random_length(lengths, self.input_tokens, self.input_stddev, shortest_input), output_tokens

    @property
    def query_tokens(self) -> int:
        own_tokens = self.input_tokens - self.template_tokens - self.prefix_tokens
        return max(1, min(QUERY_WORDS, own_tokens // 2)) if self.has_query else 0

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
        """The longest possible first request of a synthetic conversation."""
        return round(self.input_tokens + _DEVIATIONS * self.input_stddev)

    @property
    def longest_output(self) -> int:
        return round(self.output_tokens + _DEVIATIONS * self.output_stddev)

    def _from_prompts(self, serial: int, index: int, output_tokens: int) -> Conversation:
        """Each pass through the file has its own cache salt, so prompts hit the cache only within one pass."""
        prompt, cycle = self.prompts[serial % len(self.prompts)], index // len(self.prompts)
        salt, messages = f"{self.cache_salt}-{cycle}", list(prompt.messages)
        if self.marks_prompts:
            messages[0] = with_prefix(messages[0], " ".join(random.Random(salt).choices(self.words, k=_LEAD_WORDS)))
        fields = dict(prompt.fields or {})
        # A salt from the file still separates its requests, but must not let them hit an earlier point's cache.
        fields["cache_salt"] = f"{salt}-{fields['cache_salt']}" if "cache_salt" in fields else salt
        return Conversation(
            messages,
            prompt.followups,
            prompt.output_tokens or output_tokens,
            repeated=prompt.duplicate or cycle > 0,
            fields=fields,
        )

    def _from_trace(self, trace: Trace, first: int, index: int) -> Conversation:
        cycle, row = (0, index) if trace.offsets_s else divmod(first + index, len(trace.input_tokens))
        count = max(1, trace.input_tokens[row] - self.template_tokens)
        words: list[str] = []
        for block in trace.blocks[row] if trace.blocks else ():
            if len(words) < count:
                words += self._words(f"block {first}" + (f" lap {cycle}" if cycle else ""), block, trace.block_tokens)
        words = words[:count] + self._words("own", first + index, count - len(words))
        return Conversation([user(_text(words))], (), trace.output_tokens[row], count + self.template_tokens)

    def _words(self, kind: object, number: int, count: int) -> list[str]:
        if count <= 0:
            return []
        base = len(self.words)
        encoded = number + random.Random(f"{self.seed} {kind}").randrange(base**_LEAD_WORDS)
        lead = [self.words[encoded // base**place % base] for place in range(min(count, _LEAD_WORDS))]
        generator, rest = random.Random(f"{self.seed} {kind} {number}"), count - len(lead)
        if self.natural_text:
            return lead + self.natural_text.words(generator, rest, self.words)
        return lead + generator.choices(self.words, k=rest)


def _text(words: Sequence[str]) -> str:
    """Natural text has an empty string for each further token of a long word."""
    return " ".join(filter(None, words))


def _random_length(lengths: random.Random, mean: int, stddev: float, minimum: int) -> int:
    """A normally distributed length, clipped equally on both sides so that the mean does not change."""
    max_deviation = min(_DEVIATIONS * stddev, max(0, mean - minimum))
    return max(minimum, round(mean + max(-max_deviation, min(max_deviation, lengths.gauss(0, stddev)))))
