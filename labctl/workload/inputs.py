"""Builds the workload from a spec and its files, and checks before a run that it fits in the model's context."""

import dataclasses
import random
from array import array
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from labctl.core.errors import InputError
from labctl.core.messages import user, with_prefix
from labctl.core.request_kinds import RequestKind
from labctl.core.structured_output import is_structured
from labctl.spec.load import CPU_LENGTHS, GPU_LENGTHS, ContentOptions, LoadOptions
from labctl.workload.conversations import QUERY_WORDS, Prompt, Trace, Workload
from labctl.workload.images import LEAST_ROOM_TOKENS, Images, media_count
from labctl.workload.natural_text import NaturalText
from labctl.workload.prompts_file import read_prompts
from labctl.workload.tokenizer import Tokenizer
from labctl.workload.trace_file import read_trace

# Upper bounds on the tokens that a chat template adds to each later turn, and to a complete prompt.
_TURN_TOKENS = 16
_TEMPLATE_TOKENS = 256
# Room for the words that may be put before one of the user's prompts, to keep it out of the server's cache.
_MARK_TOKENS = 4


@dataclass(frozen=True)
class WorkloadFiles:
    prompts: Sequence[Prompt] = ()
    trace: Trace | None = None
    # For the user: how the file was read, and which parts are left out.
    notes: Sequence[str] = ()
    # The duration and rate of a trace that is replayed, as a sentence.
    trace_timing: str = ""

    @property
    def has_media(self) -> bool:
        return any(media_count(prompt.messages) for prompt in self.prompts)


@dataclass(frozen=True)
class LongestRequest:
    """The conversation that needs the most context."""

    tokens: int
    # False if `tokens` is only an upper bound, because there is no tokenizer.
    counted: bool
    # A workload that sends only the first request of that conversation.
    workload: Workload
    # For an error message: which request it is, and how to shorten it.
    what: str
    remedy: str

    def check(self, context_tokens: int | None) -> None:
        if self.counted and context_tokens and self.tokens > context_tokens:
            answer = " with its answer" if self.workload.output_tokens else ""
            raise InputError(
                f"{self.what} needs {self.tokens:,} tokens{answer}, "
                f"but the context holds {context_tokens:,}; {self.remedy}"
            )


def read_files(spec: ContentOptions, seed: int) -> WorkloadFiles:
    notes: list[str] = []
    if spec.trace:
        trace = read_trace(spec.trace, spec.encoding, notes.append)
        if not (isinstance(spec, LoadOptions) and spec.replays_trace):
            return WorkloadFiles(trace=lengths_of(trace, spec, seed), notes=notes)
        trace = _cut(trace, spec, _replayed_rows(trace, spec))
        return WorkloadFiles(trace=trace, notes=notes, trace_timing=_trace_timing(trace, spec.speed))
    if not spec.prompts:
        return WorkloadFiles()
    prompts = read_prompts(spec.prompts, spec.turns, spec.encoding, notes.append)
    kind = spec.request_kind
    for prompt in prompts:
        kind.check_prompt(prompt.messages, prompt.fields, prompt.where)
    # Files are often sorted by length or topic, and a point may use only their beginning.
    random.Random(seed).shuffle(prompts)
    seen = set()
    for index, prompt in enumerate(prompts):
        if (text := hash(msgspec.json.encode([prompt.messages, _tools(prompt)]))) in seen:
            prompts[index] = dataclasses.replace(prompt, duplicate=True)
        seen.add(text)
    return WorkloadFiles(prompts=prompts, notes=notes)


def notes_on(files: WorkloadFiles, workload: Workload) -> list[str]:
    """The notes about its files that a run shows to the user."""
    too_long = len(files.prompts) - len(workload.prompts)
    return [*files.notes, *([f"Left out {too_long:,} prompt(s) longer than --max-input-tokens."] if too_long else [])]


def _trace_timing(trace: Trace, speeds: Sequence[float]) -> str:
    count, duration_s = len(trace.offsets_s), trace.offsets_s[-1]
    if not duration_s:
        return f"Replaying {count:,} request(s) of the trace, all at the same moment."

    def timing(speed: float) -> str:
        rate = (count - 1) * speed / duration_s
        return f"{duration_s / speed:,.3f} s at {f'{rate:,.0f}' if rate >= 100 else f'{rate:.3g}'} requests/s"

    others = "".join(f" At --speed {speed:g}: {timing(speed)}." for speed in speeds if speed != 1)
    return f"Replaying {count:,} requests of the trace, recorded over {timing(1)}.{others}"


def _tools(prompt: Prompt) -> object:
    return prompt.fields.get("tools") if prompt.fields else None


def build_workload(
    spec: ContentOptions, files: WorkloadFiles, seed: int, on_cpu: bool, tokenizer: Tokenizer | None
) -> Workload:
    input_tokens, output_tokens = CPU_LENGTHS if on_cpu else GPU_LENGTHS
    workload = Workload(
        seed=seed,
        input_tokens=spec.input_tokens or input_tokens,
        output_tokens=(spec.output_tokens or output_tokens) if spec.request_kind.streams_text else 0,
        input_stddev=spec.input_stddev,
        output_stddev=spec.output_stddev,
        prefix_tokens=spec.prefix_tokens,
        turns=spec.turns,
        follow_up_tokens=spec.follow_up_tokens,
        prompts=_short_enough(files.prompts, spec, tokenizer),
        trace=files.trace,
        batch_size=spec.batch_size,
        has_query=spec.request_kind.has_query,
        images=Images.of_size(spec.images, *map(int, spec.image_size.split("x"))) if spec.images else None,
    )
    return with_tokenizer(workload, tokenizer, spec.request_kind) if tokenizer else workload


def with_tokenizer(workload: Workload, tokenizer: Tokenizer, kind: RequestKind) -> Workload:
    words = workload.words if workload.prompts else tokenizer.single_token_words()
    template_tokens = tokenizer.count_prompt([user(words[0])], kind) - 1
    return dataclasses.replace(workload, words=words, template_tokens=template_tokens)


def with_natural_text(workload: Workload, tokenizer: Tokenizer) -> Workload:
    return dataclasses.replace(workload, natural_text=NaturalText.counted_with(tokenizer.count))


def uncounted_tokens(workload: Workload, body: Mapping[str, Any]) -> int:
    """Room for what `longest` cannot count: images, and the tools that --body adds to the user's prompts."""
    media = max((media_count(prompt.messages) for prompt in workload.prompts), default=0)
    tools = _max_tool_tokens(body.get("tools")) if workload.prompts else 0
    return media * LEAST_ROOM_TOKENS + tools + (workload.images.room_tokens if workload.images else 0)


def can_be_simulated(workload: Workload, body: Mapping[str, Any]) -> bool:
    """The model of an engine describes plain text that is generated one token at a time, to a chosen length."""
    if not workload.output_tokens or workload.images or workload.natural_text or is_structured(body):
        return False
    return not any(media_count(each.messages) or is_structured(each.fields or {}) for each in workload.prompts)


def check_room(workload: Workload) -> None:
    """A synthetic prompt must be longer than its template and prefix, or it could not be exact and unique."""
    least = workload.template_tokens + workload.prefix_tokens + workload.query_tokens + 1
    if not (workload.prompts or workload.trace) and workload.input_tokens < least:
        prefix = f" and --prefix-tokens {workload.prefix_tokens}" if workload.prefix_tokens else ""
        raise InputError(
            f"--input-tokens {workload.input_tokens} includes the template's {workload.template_tokens} tokens"
            f"{prefix}, so it must be at least {least}"
        )


def longest(workload: Workload, tokenizer: Tokenizer | None, kind: RequestKind) -> LongestRequest:
    if workload.prompts:
        return _longest_prompt(workload, tokenizer, kind)
    if trace := workload.trace:
        lengths = max(zip(trace.input_tokens, trace.output_tokens, strict=True), key=sum)
        tokens = max(lengths[0], workload.template_tokens + 1) + lengths[1]
        what, remedy = "the trace's longest request", "shorten it with --max-input-tokens and --max-output-tokens"
    else:
        lengths = workload.longest_input, workload.longest_output
        added = workload.follow_up_tokens or lengths[0] - workload.prefix_tokens
        tokens = sum(lengths) + (added + lengths[1] + _TURN_TOKENS) * (workload.turns - 1)
        what = "the longest prompt" if workload.turns == 1 else "the last turn"
        remedy = "lower --input-tokens" + (" or --output-tokens" if workload.output_tokens else "")
        remedy += ", --follow-up-tokens or --turns" if workload.turns > 1 else ""
    trial = dataclasses.replace(synthetic(workload, *lengths), batch_size=workload.batch_size, images=workload.images)
    return LongestRequest(tokens, True, trial, what, remedy)


def synthetic(workload: Workload, input_tokens: int, output_tokens: int) -> Workload:
    """A workload of single requests of these lengths, with the same vocabulary as `workload`."""
    return Workload(
        workload.seed,
        input_tokens,
        output_tokens,
        words=workload.words,
        template_tokens=workload.template_tokens,
        has_query=workload.has_query,
        natural_text=workload.natural_text,
    )


def _longest_prompt(workload: Workload, tokenizer: Tokenizer | None, kind: RequestKind) -> LongestRequest:
    def output_and_turn_tokens(prompt: Prompt) -> int:
        turns = 1 + len(prompt.followups)
        if not kind.streams_text:  # It has no answer, but the model may read a query with it.
            return 2 * QUERY_WORDS if kind.has_query else 0
        return (prompt.output_tokens or workload.longest_output) * turns + _TURN_TOKENS * (turns - 1)

    bounds = sorted(
        ((_max_tokens_in(p) + output_and_turn_tokens(p), index) for index, p in enumerate(workload.prompts)),
        reverse=True,
    )
    tokens, index = bounds[0]
    if tokenizer:
        tokens = 0
        for bound, candidate in bounds:
            if bound <= tokens:
                break
            prompt = workload.prompts[candidate]
            later = sum(tokenizer.count(str(text)) for text in prompt.followups)
            count = (
                tokenizer.count_prompt(prompt.messages, kind, prompt.fields)
                + _MARK_TOKENS
                + later
                + output_and_turn_tokens(prompt)
            )
            tokens, index = max((tokens, index), (count, candidate))
    prompt = workload.prompts[index]
    # A word in front keeps the trial from putting the real prompt in the server's cache.
    first, *rest = prompt.messages
    output_tokens = prompt.output_tokens or workload.longest_output
    trial = Prompt([with_prefix(first, "So"), *rest], output_tokens=output_tokens, fields=prompt.fields)
    remedy = "leave out long prompts with --max-input-tokens" + (", or lower --output-tokens" if output_tokens else "")
    return LongestRequest(tokens, bool(tokenizer), dataclasses.replace(workload, prompts=[trial]), prompt.where, remedy)


def _max_tokens_in(prompt: Prompt) -> int:
    """An upper bound that needs no tokenizer: a text never has more tokens than bytes."""
    text_bytes = len(msgspec.json.encode([prompt.messages, prompt.followups]))
    return text_bytes + _max_tool_tokens(_tools(prompt)) + _TEMPLATE_TOKENS


def _max_tool_tokens(tools: object) -> int:
    """A template may indent the tools, and adds instructions on how to call them."""
    return 2 * len(msgspec.json.encode(tools)) + _TEMPLATE_TOKENS if tools else 0


def _short_enough(prompts: Sequence[Prompt], spec: ContentOptions, tokenizer: Tokenizer | None) -> Sequence[Prompt]:
    if not prompts or not (limit := spec.max_input_tokens):
        return prompts
    if not tokenizer:
        raise InputError("--max-input-tokens needs --tokenizer to count the prompts' tokens")
    kind = spec.request_kind
    if kept := [
        p for p in prompts if _max_tokens_in(p) <= limit or tokenizer.count_prompt(p.messages, kind, p.fields) <= limit
    ]:
        return kept
    raise InputError(f"every prompt in {spec.prompts} is longer than --max-input-tokens {limit}")


def lengths_of(trace: Trace, spec: ContentOptions, seed: int) -> Trace:
    """The trace's lengths without its timing. They are shuffled, unless that would change their prefix cache hits."""
    trace = _cut(trace, spec, len(trace.offsets_s))
    rows = list(range(len(trace.offsets_s)))
    if not trace.blocks:
        random.Random(seed).shuffle(rows)
    inputs, outputs = (array("l", (each[row] for row in rows)) for each in (trace.input_tokens, trace.output_tokens))
    return Trace((), inputs, outputs, trace.blocks, trace.block_tokens)


def _replayed_rows(trace: Trace, spec: LoadOptions) -> int:
    """How many rows the run can reach. A later row must not size the engine, or be rejected."""
    count = min(spec.requests or len(trace.offsets_s), len(trace.offsets_s))
    if spec.duration:
        count = min(count, bisect_left(trace.offsets_s, spec.duration * max(spec.speed)))
    return count


def _cut(trace: Trace, spec: ContentOptions, count: int) -> Trace:
    """The first `count` rows, with their lengths cut to the spec's limits."""

    def clipped(lengths: Sequence[int], limit: int | None) -> Sequence[int]:
        return array("l", (min(length, limit) for length in lengths[:count])) if limit else lengths[:count]

    return Trace(
        trace.offsets_s[:count],
        clipped(trace.input_tokens, spec.max_input_tokens),
        clipped(trace.output_tokens, spec.max_output_tokens),
        trace.blocks[:count],
        trace.block_tokens,
    )
