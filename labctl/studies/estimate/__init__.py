"""`labctl estimate`: what fits on which GPU, and roughly how fast it runs, from a model's config alone."""

from labctl.core import gpus
from labctl.spec.base import Section, option
from labctl.spec.load import Concurrencies
from labctl.spec.target import Models, ResultsOption
from labctl.spec.value_types import Choice, JsonFields, Name, Tokens, Values


class Estimate(ResultsOption):
    """It starts no engine and stores no run. `estimator.estimate` does the arithmetic."""

    name = "estimate"

    model: Models = option(
        Section.MODEL,
        "MODEL",
        "Hub id, folder or config.json. Repeatable.",
        default=[],
        repeatable=True,
        one_of="model",
    )
    gpu: Values[Choice[Name]] = option(
        Section.MODEL,
        "G,G",
        "GPUs of the catalog, such as l4,a100-80; or local. [all]",
        default=[],
        repeatable=True,
        choices=("local", *gpus.CATALOG),
    )
    set: JsonFields = option(
        Section.MODEL,
        "KEY=VALUE",
        "Such as tensor_parallel_size=2 or quantization=fp8.",
        default={},
        repeatable=True,
        sensitive=True,
    )
    concurrency: Concurrencies = option(Section.REQUESTS, "C,C", "Requests in flight. [1]", default=[], repeatable=True)
    input_tokens: Tokens | None = option(Section.REQUESTS, "N", "Prompt length. [512]")
    output_tokens: Tokens | None = option(Section.REQUESTS, "N", "Answer length. [128]")
