"""Options that say what load is sent, and what its figures are judged by."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, Self

from labctl.core import notation
from labctl.core.errors import InputError
from labctl.core.request_kinds import DEFAULT_KIND, RequestKind
from labctl.core.validation import Check
from labctl.spec.base import Section, Spec, internal, option
from labctl.spec.target import PriceOption, RequestOptions
from labctl.spec.value_types import (
    MAX_REQUESTS,
    MAX_SEED,
    MAX_TOKENS,
    Name,
    Pairs,
    Seconds,
    SecondsOrZero,
    Tokens,
    Values,
    number,
    one_of,
    whole_number,
)

if TYPE_CHECKING:
    from labctl.core.results import Load

# The default lengths of a prompt and of its answer.
GPU_LENGTHS = (512, 128)
CPU_LENGTHS = (64, 32)
_TOOLS = ("builtin", "genai-perf", "aiperf")
_ARRIVALS = ("poisson", "constant", "bursty")
_TEXTS = ("random", "natural")
# How the settings begin that turn on speculative decoding, such as speculative_config and spec_method.
_SPECULATIVE_SETTINGS = ("speculative_", "spec_")
_SYNTHETIC = ("input_tokens", "input_stddev", "prefix_tokens", "follow_up_tokens")
_NOT_WITH_A_TRACE = (*_SYNTHETIC, "output_tokens", "output_stddev", "prompts", "turns", "arrivals")


def _configmap(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]*(/\w[\w.-]*)?", name, re.ASCII):
        raise ValueError("write a ConfigMap as NAME or NAME/KEY")
    return name


Rates = Values[Annotated[float, number(ge=0.001, le=100_000)]]
Concurrencies = Values[Annotated[int, whole_number(1, 100_000)]]
Seed = Annotated[int, whole_number(0, MAX_SEED)]
_Deviation = Annotated[float, number(ge=0, le=MAX_TOKENS)]
_Latency = Annotated[str, one_of("ttft", "ttfat", "tpot", "e2e")]


class PointLength(NamedTuple):
    """When a point ends: after a number of requests or a time, or once its figures are steady."""

    requests: int | None = None
    duration_s: float | None = None
    until_steady: bool = False
    # With `until_steady`. None makes it depend on how long the requests take.
    limit_s: float | None = None
    # In place of --drain, if it is shorter.
    drain_s: float | None = None


class Targets(PriceOption):
    """What figures are judged by. A report can apply other targets than those that a run was measured with."""

    slo: Pairs[_Latency, Annotated[float, Check(notation.limit_seconds, gt=0)]] = option(
        Section.RESULTS,
        "LIMITS",
        "Latency limits, such as ttft=500ms,tpot=50ms,e2e=10s. ttfat is the time to the first token after reasoning.",
        default={},
        repeatable=True,
    )
    percentile: Annotated[float, number(gt=1, le=100)] = option(
        Section.RESULTS, "P", "The percentage of requests that must meet every limit. [95]", default=95.0
    )


class ContentOptions(Spec):
    """What each request of a load holds."""

    input_tokens: Tokens | None = option(
        Section.REQUESTS, "N", "Prompt length, chat template included. [512; 64 on a CPU]"
    )
    output_tokens: Tokens | None = option(
        Section.REQUESTS, "N", "Answer length; the model cannot stop earlier. [128; 32 on a CPU]"
    )
    input_stddev: _Deviation = option(Section.REQUESTS, "N", "Standard deviation of the prompt length.", default=0.0)
    output_stddev: _Deviation = option(Section.REQUESTS, "N", "Standard deviation of the answer length.", default=0.0)
    prefix_tokens: Annotated[int, whole_number(0, MAX_TOKENS)] = option(
        Section.REQUESTS, "N", "The length of a prefix that all prompts share.", default=0
    )
    prompts: Path | None = option(
        Section.REQUESTS, "FILE", "Your prompts: JSON, chat messages, CSV, xlsx, Parquet or text.", excludes=_SYNTHETIC
    )
    trace: Path | None = option(
        Section.REQUESTS,
        "FILE",
        "Take the lengths from an Azure, Mooncake, Bailian or BurstGPT trace.",
        excludes=_NOT_WITH_A_TRACE,
    )
    encoding: Name = option(
        Section.REQUESTS,
        "NAME",
        "The encoding of --prompts or --trace, such as euc-kr. [utf-8]",
        default="utf-8",
        needs=("trace", "prompts"),
    )
    max_input_tokens: Tokens | None = option(
        Section.REQUESTS,
        "N",
        "Cut a trace's prompts to this length, or leave out longer --prompts.",
        needs=("trace", "prompts", "prompts_configmap"),
    )
    max_output_tokens: Tokens | None = option(
        Section.REQUESTS, "N", "Cut a trace's answers to this length.", needs=["trace"]
    )
    seed: Seed | None = option(Section.REQUESTS, "N", "Repeat a run's prompts and arrivals. [new each time]")

    turns: int = internal(1)
    think_time: float = internal(0.0)
    follow_up_tokens: int | None = internal(None)
    batch_size: int = internal(1)
    images: int = internal(0)
    image_size: str = internal("512x512")
    text: str | None = internal(None)

    @property
    def request_kind(self) -> RequestKind:
        return DEFAULT_KIND

    @property
    def gap_cv(self) -> float:
        """The standard deviation of the gaps between arrivals, over their mean. Poisson arrivals have 1."""
        return 1.0


class WorkloadOptions(RequestOptions, ContentOptions, Targets):
    """The requests of a load, and how the client sends them."""

    records_telemetry = True
    # An engine that labctl starts gets a context this many times as long as the longest request.
    context_factor: ClassVar[int] = 1

    prompts_configmap: Annotated[Name, Check(after=_configmap)] | None = option(
        Section.CLUSTER,
        "NAME[/KEY]",
        "Your prompts, from a ConfigMap in the lab's namespace.",
        excludes=(*_SYNTHETIC, "prompts", "trace"),
        cluster_only=True,
    )
    text: Annotated[str, one_of(*_TEXTS)] | None = option(
        Section.REQUESTS,
        "KIND",
        "Synthetic prompts: random words or natural text. [natural with speculative decoding, else random]",
        choices=_TEXTS,
        excludes=("prompts", "prompts_configmap"),
    )
    warmup: Annotated[int, whole_number(0, MAX_REQUESTS)] | None = option(
        Section.CLIENT, "N", "Unmeasured requests before the load. [one for each stream, from 4 to 64]"
    )
    tool: Annotated[str, one_of(*_TOOLS)] | None = option(
        Section.CLIENT,
        "NAME",
        "builtin, genai-perf or aiperf. [genai-perf for bench on the cluster, else builtin]",
        choices=_TOOLS,
    )
    drain: Seconds = option(
        Section.CLIENT, "TIME", "How long to wait for answers after the last request is sent. [600s]", default=600.0
    )
    workers: Annotated[int, whole_number(1, 256)] | None = option(
        Section.CLIENT, "N", "Processes that send the load. [as many as needed]"
    )

    @classmethod
    def parse(cls, options: Mapping[str, Any], file: Mapping[str, Any] | None = None) -> Self:
        """If any variant speculates, all of them get natural text, so that they can be compared."""
        spec = super().parse(options, file)
        settings = [name for name, value in spec.set.items() if value] + [*spec.space, *getattr(spec, "vary", ())]
        speculates = any(notation.key(name).startswith(_SPECULATIVE_SETTINGS) for name in settings)
        is_open = not (spec.text or spec.prompts or spec.prompts_configmap)
        return spec.changed(text="natural") if speculates and is_open else spec

    def check(self) -> None:
        super().check()
        if unknown := [name for name in self.slo if name not in self.request_kind.latencies]:
            raise InputError(
                f"--slo cannot limit {unknown[0]}, which --endpoint {self.endpoint} does not have; "
                f"limit {' or '.join(self.request_kind.latencies)} instead"
            )

    @property
    def load_tool(self) -> str:
        return self.tool or "builtin"

    @property
    def fewest_tokens(self) -> int:
        if self.prompts or self.prompts_configmap or self.trace:
            return 1
        output_tokens = (self.output_tokens or GPU_LENGTHS[1]) if self.request_kind.streams_text else 0
        return (self.input_tokens or GPU_LENGTHS[0]) + output_tokens


class ConversationOptions(ContentOptions):
    """Several turns, each of which repeats the earlier ones."""

    turns: Annotated[int, whole_number(1, 1000)] = option(
        Section.REQUESTS, "N", "Requests in each conversation. [1]", default=1
    )
    think_time: SecondsOrZero = option(
        Section.REQUESTS, "TIME", "The pause between an answer and the next turn.", default=0.0, needs=["turns"]
    )
    follow_up_tokens: Tokens | None = option(
        Section.REQUESTS, "N", "What the user adds in each later turn. [as much as in the first]", needs=["turns"]
    )


class LoadOptions(ConversationOptions):
    """Loads that the user chooses. Each value of a load is one point."""

    rate: Rates = option(
        Section.LOAD, "R,R", "Requests per second. Each value is a point.", default=[], repeatable=True, one_of="load"
    )
    concurrency: Concurrencies = option(
        Section.LOAD,
        "C,C",
        "Requests kept in flight. Each value is a point.",
        default=[],
        repeatable=True,
        one_of="load",
        excludes=["arrivals"],
    )
    trace: Path | None = option(
        Section.LOAD,
        "FILE",
        "Replay an Azure, Mooncake, Bailian or BurstGPT trace.",
        one_of="load",
        excludes=_NOT_WITH_A_TRACE,
    )
    speed: Rates = option(
        Section.LOAD,
        "X,X",
        "How many times faster to replay the trace. [1]",
        default=[1.0],
        repeatable=True,
        needs=["trace"],
    )
    arrivals: Annotated[str, one_of(*_ARRIVALS)] = option(
        Section.LOAD,
        "KIND",
        "With --rate: poisson, constant or bursty. [poisson]",
        default="poisson",
        choices=_ARRIVALS,
    )
    burstiness: Annotated[float, number(gt=1, le=20)] = option(
        Section.LOAD, "CV", "Standard deviation of bursty gaps over their mean; Poisson has 1. [2]", default=2.0
    )
    requests: Annotated[int, whole_number(1, MAX_REQUESTS)] | None = option(
        Section.LENGTH, "N", "Send this many requests."
    )
    duration: Seconds | None = option(Section.LENGTH, "TIME", "Send for this long, such as 30s or 5m.")

    def check(self) -> None:
        super().check()
        if "burstiness" in self.given and self.arrivals != "bursty":
            raise InputError("--burstiness needs --arrivals bursty")
        if not self.speed:
            raise InputError("--speed needs a value")

    @property
    def replays_trace(self) -> bool:
        return bool(self.trace)

    @property
    def loads(self) -> "list[Load]":
        from labctl.core.results import Load

        if self.trace and self.replays_trace:
            return [Load(trace=self.trace.name, speed=speed) for speed in self.speed]
        return [Load(rate=each) for each in self.rate] + [Load(concurrency=each) for each in self.concurrency]

    @property
    def gap_cv(self) -> float:
        return {"constant": 0.0, "poisson": 1.0}.get(self.arrivals, self.burstiness)


class PointOptions(LoadOptions, WorkloadOptions):
    """Chosen loads that are sent to a server."""

    max_duration: Seconds | None = option(
        Section.LENGTH, "TIME", "The limit without --requests or --duration. [120s; more for long requests]"
    )
    tool_arg: Annotated[list[str], Check(notation.listed)] = option(
        Section.CLIENT, "'FLAGS'", "More flags for genai-perf or AIPerf.", default=[], repeatable=True, sensitive=True
    )

    def check(self) -> None:
        super().check()
        if self.max_duration and not self.length.until_steady:
            raise InputError("--max-duration does not apply with --requests, --duration or --trace")
        if self.tool_arg and self.load_tool == "builtin":
            raise InputError("--tool-arg needs --tool genai-perf or aiperf")
        if self.concurrency and self.requests and self.requests < max(self.concurrency) * self.turns:
            raise InputError(
                f"--requests {self.requests} cannot fill --concurrency {max(self.concurrency)}; raise --requests"
            )
        if self.rate and not self.requests and max(self.rate) * (self.duration or 0) > MAX_REQUESTS:
            raise InputError(f"--rate × --duration is over the limit of {MAX_REQUESTS:,} requests in a point")

    @property
    def length(self) -> PointLength:
        until_steady = not (self.requests or self.duration or self.trace)
        return PointLength(self.requests, self.duration, until_steady, self.max_duration)
