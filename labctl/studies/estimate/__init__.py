"""`labctl estimate`: what fits on which GPU, and how it would serve a load. It simulates, and measures nothing."""

from pathlib import Path
from typing import Annotated, Any

from labctl.core.errors import InputError
from labctl.spec.base import Section, Spec, internal, option
from labctl.spec.load import Concurrencies, ContentOptions, LoadOptions, Rates, Seed, Targets
from labctl.spec.target import EngineOptions, Models, ResultsOption
from labctl.spec.value_types import Choice, JsonFields, Name, Seconds, Tokens, Values, whole_number


def _shared(field: Any, **changes: Any) -> Any:
    """Another study's option, with the changes that suit a simulation."""
    return field._replace(option=field.option._replace(**changes))


# `from` is a keyword, so a class statement cannot declare it.
_FromOption: Any = type(
    "FromOption",
    (Spec,),
    {
        "__annotations__": {"from": Models},
        "from": option(
            Section.MODEL,
            "RUN",
            "Predict from this run's measurements: an id or a folder. Repeatable.",
            default=[],
            repeatable=True,
        ),
    },
)


class Estimate(LoadOptions, Targets, ResultsOption, _FromOption):  # type: ignore[misc]
    """It starts no engine and stores no run."""

    name = "estimate"

    model: Models = _shared(EngineOptions.model, help="Hub id, folder or config.json. Repeatable.", one_of="")
    gpu: Values[Choice[Name]] = _shared(
        EngineOptions.gpu, help="GPUs of the catalog, such as l4,a100-80; or local. [all]", one_of=""
    )
    set: JsonFields = _shared(EngineOptions.set, help="Such as tensor_parallel_size=2 or max_num_seqs=64.")
    replicas: Annotated[int, whole_number(1, 1000)] | None = option(
        Section.MODEL, "N", "How many engines share the load. [as many as --slo needs, else 1]"
    )
    tokenizer: Name | None = _shared(
        EngineOptions.tokenizer, help="Counts the tokens of --prompts. [the model's own; none with --from]"
    )

    # No load is required, and under a rate or a concurrency a trace gives only its lengths, as in `size`.
    rate: Rates = _shared(LoadOptions.rate, one_of="", excludes=["concurrency", "speed", "duration"])
    concurrency: Concurrencies = _shared(
        LoadOptions.concurrency,
        help="Requests kept in flight. [1]",
        one_of="",
        excludes=["arrivals", "speed", "duration"],
    )
    trace: Path | None = _shared(
        LoadOptions.trace,
        help="Replay an Azure, Mooncake, Bailian or BurstGPT trace; with --rate or --concurrency, take its lengths.",
        one_of="",
    )
    duration: Seconds | None = _shared(
        LoadOptions.duration, section=Section.LOAD, help="Replay only this much of the trace.", needs=["trace"]
    )
    requests: int | None = internal(None)

    input_tokens: Tokens | None = _shared(ContentOptions.input_tokens, help="Prompt length, template included. [512]")
    output_tokens: Tokens | None = _shared(ContentOptions.output_tokens, help="Answer length. [128]")
    max_input_tokens: Tokens | None = _shared(ContentOptions.max_input_tokens, needs=("trace", "prompts"))
    seed: Seed | None = _shared(ContentOptions.seed, help="Draw other random lengths and arrivals. [0]")

    def check(self) -> None:
        super().check()
        if not (self.model or self.from_runs):
            raise InputError("--model is required, unless --from names a run")
        if self.slo and self.percentile > 99.9:
            raise InputError("under Poisson arrivals some request always misses: give a --percentile up to 99.9")
        if "arrivals" in self.given and not self.rate:
            raise InputError("--arrivals needs --rate")

    @property
    def from_runs(self) -> list[str]:
        return list(vars(self)["from"])

    @property
    def replays_trace(self) -> bool:
        return bool(self.trace and not (self.rate or self.concurrency))


# A field that is declared again would move to the end of the help.
Estimate.fields = LoadOptions.fields | Estimate.fields
