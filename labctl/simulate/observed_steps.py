"""Reconstructs an engine's steps from the times at which its streams got their chunks.

In a step, each running request gets one token. So a step ends where a stream comes up for the second time. The steps
in which a prompt was computed follow from the step that gave its first token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from labctl.core.records import Record
from labctl.metrics.columns import Flags, Floats

# Before a preempted stream resumes, it computes an unknown number of tokens again in about this many steps.
_RESUME_STEPS = 3
# In a real step, at least this share of the running streams get a chunk.
_FULL_SHARE = 0.6
# No prompt is put into a step that ended this long before its request started.
_SLACK_S = 2


Indexes = NDArray[np.int64]


class _Prompt(NamedTuple):
    last_step: int
    start_s: float
    tokens: int
    cached: int


@dataclass(frozen=True)
class ObservedSteps:
    end_s: Floats
    decoding: Floats
    context_tokens: Floats
    # Whether its duration and its work are both known.
    usable: Flags
    prompts: list[_Prompt]

    @property
    def duration_s(self) -> Floats:
        return np.diff(self.end_s, prepend=np.nan)

    def prefill(self, budget: int) -> tuple[Floats, Floats]:
        """The prompt tokens of each step and their attention pairs, if a step holds `budget` tokens."""
        tokens, pairs = [0.0] * len(self.end_s), [0.0] * len(self.end_s)
        room, decoding, previous = np.maximum(budget - self.decoding, 1).tolist(), self.decoding.tolist(), 0
        end_s = self.end_s.tolist()
        for prompt in self.prompts:
            first, needed = prompt.last_step, prompt.tokens - prompt.cached
            available = room[first]
            # Without the last condition, a budget that is far too small would walk back through the whole load.
            while available < needed and first and decoding[first] and end_s[first] > prompt.start_s - _SLACK_S:
                first -= 1
                available += room[first]
            # A prompt that was waiting took the rest of the step in which the one before it ended.
            was_waiting = previous > 1 and prompt.start_s < self.end_s[previous - 2]
            if was_waiting and previous == first - 1 and sum(room[previous : prompt.last_step]) < needed:
                first = previous
            done = prompt.cached
            for step in range(first, prompt.last_step + 1):
                chunk = min(room[step], prompt.tokens - done)
                tokens[step] += chunk
                pairs[step] += chunk * (done + chunk / 2)
                room[step] -= chunk
                done += chunk
            previous = prompt.last_step
        return np.array(tokens), np.array(pairs)


def observed_steps(records: Sequence[Record]) -> ObservedSteps:
    """Each record must have the times of its chunks. One of a request that failed counts as far as it came."""
    streams = [record for record in records if record.first_s is not None]
    chunks_s = [np.cumsum([each.first_s, *np.frombuffer(each.gaps_s, np.float32).tolist()]) for each in streams]
    ends = np.cumsum([len(each) for each in chunks_s])
    steps, end_s = _group_into_steps(np.concatenate(chunks_s), ends, [each.start_s for each in streams])

    decoding, context, usable = np.zeros(len(end_s)), np.zeros(len(end_s)), np.ones(len(end_s), dtype=bool)
    prompts = []
    for record, own in zip(streams, np.split(steps, ends[:-1]), strict=True):
        inputs = record.input_tokens or record.asked_input_tokens or 0
        prompts.append(_Prompt(int(own[0]), record.start_s, inputs, record.cached_tokens or 0))
        active = np.arange(own[0] + 1, own[-1] + 1)
        # A token may have no text, and so no chunk. Only a stream that spans more steps than tokens was paused.
        if len(active) > (record.output_tokens or len(own)):
            for gap in np.flatnonzero(np.diff(own) > _RESUME_STEPS):
                active = active[(active <= own[gap]) | (active >= own[gap + 1])]
                usable[own[gap + 1] - _RESUME_STEPS : own[gap + 1] + 1] = False
        decoding[active] += 1
        context[active] += inputs + 1 + np.arange(len(active))
    # Where chunks were held up and came in a heap, the steps are made up, and each has only a few of the streams.
    is_partial = np.bincount(steps) < _FULL_SHARE * decoding
    usable &= (decoding > 0) & ~is_partial & ~np.roll(is_partial, 1) & ~np.roll(is_partial, -1)
    return ObservedSteps(end_s, decoding, context, usable, sorted(prompts))


def _group_into_steps(times_s: Floats, stream_ends: Indexes, starts_s: Sequence[float]) -> tuple[Indexes, Floats]:
    """Takes the chunks of one stream after another. Returns the step of each chunk, and the time of each step."""
    order = np.argsort(times_s, kind="stable")
    place = np.argsort(order)
    before, firsts = np.roll(place, 1), np.append(0, stream_ends[:-1])
    before[firsts] = -1
    # For the chunks in order of time: the place of the same stream's chunk before it, or the start of its request.
    earlier, started_s = before[order].tolist(), dict(zip(place[firsts].tolist(), starts_s, strict=True))
    sorted_s, begins, position, continued = times_s[order], [0], 0, 0
    while (position := position + 1) < len(earlier):
        if earlier[position] >= begins[-1]:
            # The steps divide at the longest pause before the repeat. If the chunks come without a clear pause, only
            # the first tokens just before the repeat can still belong to the new step.
            after = min(earlier[position], continued)
            pauses_s = np.diff(sorted_s[after : position + 1])
            if pauses_s.max() < pauses_s.sum() / 2:
                after, pauses_s = continued, pauses_s[continued - after :]
            position = after + 1 + int(np.argmax(pauses_s))
            begins.append(continued := position)
        elif earlier[position] >= 0:
            continued = position
        elif started_s[position] > sorted_s[begins[-1]]:  # A request gets no token in a step from before its start.
            begins.append(continued := position)
    middles = (np.array(begins) + np.append(begins[1:], len(earlier)) - 1) // 2
    return np.searchsorted(begins, place, "right") - 1, sorted_s[middles]
