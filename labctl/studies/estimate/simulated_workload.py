"""The requests that an estimate simulates: those of its options, or those that a run recorded."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from labctl.core import redaction
from labctl.core.errors import InputError
from labctl.core.results import GpuEstimate, Load, ModelEstimate
from labctl.simulate.capacity import Traffic
from labctl.simulate.requests import RequestSource
from labctl.spec.load import ConversationOptions
from labctl.studies.estimate import Estimate
from labctl.studies.estimate.steady_state import LoadSimulator
from labctl.workload import inputs
from labctl.workload.conversations import Trace
from labctl.workload.tokenizer import Tokenizer

WORKLOAD_OPTIONS = (*(name for name in ConversationOptions.options() if name != "seed"), "arrivals", "burstiness")
_MOST_TRACE_REQUESTS = 100_000
# The mean lengths of a file's requests are taken from this many of them.
_SAMPLE = 300
# A tail percentile needs at least this many simulated requests beyond it.
_TAIL_REQUESTS = 30


@dataclass(frozen=True)
class SimulatedWorkload:
    spec: Estimate
    source: RequestSource
    # The requests of a trace in their recorded order, if it is replayed.
    replayed: RequestSource | None
    longest: inputs.LongestRequest
    notes: Sequence[str]
    # Whether a run's records give the lengths.
    is_recorded: bool

    @property
    def loads(self) -> list[Load]:
        return self.spec.loads or [Load(concurrency=1)]

    @property
    def mean_lengths(self) -> tuple[int, int]:
        """Of a conversation's first prompt, and of an answer."""
        if not ((workload := self.source.workload).prompts or workload.trace):
            return workload.input_tokens, workload.output_tokens
        if trace := workload.trace:
            return round(fmean(trace.input_tokens)), round(fmean(trace.output_tokens))
        first_turns = [self.source.conversation(index)[0] for index in range(min(_SAMPLE, len(workload.prompts)))]
        return round(fmean(e.input_tokens for e in first_turns)), round(fmean(e.output_tokens for e in first_turns))

    @property
    def request_tokens(self) -> int:
        """The mean length of a request with its answer, over all the turns of a conversation."""
        if self.spec.turns == 1:
            return sum(self.mean_lengths)
        return round(fmean(sum(each[:2]) for index in range(20) for each in self.source.conversation(index)))

    @property
    def longest_tokens(self) -> int:
        if self.longest.counted:
            return self.longest.tokens
        return max(sum(self.source.conversation(index)[-1][:2]) for index in range(len(self.source.workload.prompts)))

    @property
    def shares_prefixes(self) -> bool:
        workload = self.source.workload
        return bool(workload.prefix_tokens or workload.most_turns > 1 or (workload.trace and workload.trace.blocks))

    def estimate_of(self, model: str, settings: Mapping[str, Any], options: list[GpuEstimate]) -> ModelEstimate:
        spec, (input_tokens, output_tokens) = self.spec, self.mean_lengths
        given = spec.given & {*WORKLOAD_OPTIONS, "duration", "seed"} - {"input_tokens", "output_tokens"}
        return ModelEstimate(
            model=model,
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            workload=spec.as_file(given) | ({"lengths": "as recorded"} if self.is_recorded else {}),
            settings=redaction.public_fields({"set": dict(settings)})["set"],
            slo=spec.as_file(["slo"])["slo"],
            percentile=spec.percentile,
            replicas=spec.replicas,
            options=options,
            notes=list(self.notes),
        )

    def check_context(self, context_tokens: int | None) -> None:
        dataclasses.replace(self.longest, tokens=self.longest_tokens, counted=True).check(context_tokens)

    def simulator(self, requests: int) -> LoadSimulator:
        spec, traffic = self.spec, Traffic(self.source, self.spec.think_time)
        requests = max(requests, round(_TAIL_REQUESTS / max(1 - spec.percentile / 100, 0.001)))
        return LoadSimulator(traffic, spec.gap_cv, spec.slo, spec.percentile, requests, self.replayed)


def simulated_workload(spec: Estimate, tokenizer: Tokenizer | None, recorded: Trace | None = None) -> SimulatedWorkload:
    """`recorded` holds the lengths of a run's requests, which then replace those of the spec."""
    if spec.tokenizer and not spec.prompts:
        raise InputError("--tokenizer needs --prompts")
    seed, kind = spec.seed or 0, spec.request_kind
    if recorded:
        files = inputs.WorkloadFiles(trace=recorded)
    else:
        files = inputs.read_files(spec.changed(requests=_MOST_TRACE_REQUESTS), seed)
    workload = inputs.build_workload(spec, files, seed, on_cpu=False, tokenizer=tokenizer)
    if spec.prefix_tokens:
        inputs.check_room(workload)
    longest, notes, replayed = inputs.longest(workload, tokenizer, kind), inputs.notes_on(files, workload), None
    if (trace := workload.trace) and trace.offsets_s:
        notes.append(files.trace_timing)
        if len(trace.offsets_s) == _MOST_TRACE_REQUESTS:
            notes.append(f"Only the first {_MOST_TRACE_REQUESTS:,} requests of a trace are simulated.")
        replayed = RequestSource(workload)
        workload = dataclasses.replace(workload, trace=inputs.lengths_of(trace, spec, seed))
    source = RequestSource(workload, tokenizer, kind)
    if not source.has_exact_lengths:
        notes.append("The prompts' tokens are guessed from their size, which widens the intervals; pass --tokenizer.")
    return SimulatedWorkload(spec, source, replayed, longest, notes, bool(recorded))
