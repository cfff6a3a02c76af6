"""Options that say what is measured: the model, the engine that serves it, or an endpoint that already runs."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from labctl.core import gpus, notation
from labctl.core.errors import InputError
from labctl.core.notation import flag
from labctl.core.request_kinds import REQUEST_KINDS, RequestKind
from labctl.core.validation import Check
from labctl.spec.base import Section, Spec, internal, option
from labctl.spec.value_types import (
    MAX_GPUS,
    Choice,
    JsonFields,
    Name,
    Pairs,
    Positive,
    Quantity,
    Seconds,
    Url,
    Values,
    one_of,
    whole_number,
)

if TYPE_CHECKING:
    from labctl.spec.search_space import Dimension

# Not OPENAI_API_KEY: that one is set on many machines, and must not be sent to whatever server is measured.
KEY_VARIABLE = "LABCTL_API_KEY"
_VARIABLE = r"\$\{(\w+)\}"
_PROMPT_FIELDS = tuple(kind.prompt_field for kind in REQUEST_KINDS.values())
_RESERVED_BODY_FIELDS = (
    "model",
    *_PROMPT_FIELDS,
    "stream",
    "max_tokens",
    "max_completion_tokens",
    "n",
    "query",
    "top_n",
)

Models = Annotated[list[Name], Check(notation.listed, min_length=1, max_length=1000)]


class ResultsOption(Spec):
    results: Path | None = option(Section.RESULTS, "DIR", "The results folder. [LABCTL_RESULTS, else ./results]")


class PriceOption(Spec):
    price: Pairs[Choice[str], Positive] = option(
        Section.RESULTS,
        "GPU=AMOUNT",
        "The hourly price of one GPU, or url=2.50 for an endpoint. [from lab.yaml]",
        default={},
        repeatable=True,
    )


class EngineOptions(PriceOption):
    """A model and the engine that serves it, on this machine or on the cluster."""

    # Whether the engine's and the GPU's metrics are read while it runs.
    records_telemetry: ClassVar[bool] = False

    model: Models = option(
        Section.MODEL,
        "MODEL",
        "Hub id, folder, DIR@latest or GGUF file; with --url, its name. Repeatable.",
        default=[],
        repeatable=True,
        one_of="model",
    )
    gpu: Values[Choice[Name]] = option(
        Section.MODEL,
        "G,G",
        "The lab's GPUs, such as l4,a100-80; or local for this machine.",
        default=[],
        repeatable=True,
        one_of="site",
        choices=("local", *gpus.CATALOG),
    )
    adapter: Name | None = option(Section.MODEL, "PATH|ID", "A LoRA adapter to apply to the model.")
    trust_remote_code: bool = option(
        Section.MODEL, "", "Let a model run the Python code that comes with it.", default=False
    )
    set: JsonFields = option(
        Section.MODEL,
        "KEY=VALUE",
        "An engine setting under vLLM's name, such as max_num_seqs=8.",
        default={},
        repeatable=True,
        sensitive=True,
    )
    tokenizer: Name | None = option(Section.MODEL, "MODEL", "Hub id or folder of the tokenizer. [the model's own]")
    resources: Pairs[Annotated[str, one_of("cpu", "memory", "gpu")], Quantity] = option(
        Section.CLUSTER,
        "KIND=N",
        "Each engine's cpu, memory or gpu. [based on the model]",
        default={},
        repeatable=True,
        cluster_only=True,
    )
    deadline: Seconds | None = option(
        Section.CLUSTER, "TIME", "Stop after this long. [based on the work]", cluster_only=True
    )
    budget: Positive | None = option(
        Section.CLUSTER, "AMOUNT", "Stop before the GPU nodes cost more than this.", cluster_only=True
    )

    # Starting an engine needs these too. Most are options of some studies only.
    engine: str | None = internal(None)
    url: str | None = internal(None)
    replicas: int = internal(1)
    parallel: int | None = internal(None)
    port: int | None = internal(None)
    concurrency: list[int] = internal([])
    space: "dict[str, Dimension]" = internal({})
    endpoint: str = internal("chat")
    batch_size: int = internal(1)
    images: int = internal(0)
    body: dict[str, Any] = internal({})
    # On the cluster: where on the share each of the user's folders was copied.
    copies: dict[str, str] = internal({})
    # The NAME of --url NAME=URL.
    url_name: str | None = internal(None)
    # In a spec that is narrowed from a matrix: the names that its run gets as `Run.variant` and `Run.workload`.
    variant: str | None = internal(None)
    workload: str | None = internal(None)
    # And what `variant` names: `engine`, and keys of `set`.
    varied: list[str] = internal([])

    def check(self) -> None:
        super().check()
        options = self.options()
        unused = sorted(name for name in self.given & options.keys() if options[name].cluster_only)
        if unused and not self.on_cluster:
            raise InputError(f"{flag(unused[0])} applies only on the cluster")
        if "local" in self.gpu and self.on_cluster:
            raise InputError("--gpu local cannot be combined with the cluster's GPUs; run two commands")
        self.check_prices()

    def check_prices(self) -> None:
        if unknown := [gpu for gpu in self.price if not gpus.named(gpu, self.sites)]:
            raise InputError(f"--price names {unknown[0]}, but this run needs --price {self.site}=AMOUNT")

    @property
    def is_matrix(self) -> bool:
        """Whether it has several engines, endpoints or values of --vary. See `MatrixOptions`."""
        return False

    @property
    def sites(self) -> list[str]:
        """The names of the GPUs or of the endpoints. An endpoint without a name is called `url`."""
        return self.gpu or [self.url_name or "url"]

    @property
    def site(self) -> str:
        """The name of the GPU or the endpoint, in a spec that has been narrowed to one."""
        return self.sites[0]

    def price_on(self, site: str) -> dict[str, float]:
        """The part of `price` that is about this GPU or endpoint."""
        return {site: self.price[name]} if (name := gpus.named(site, self.price)) else {}

    @property
    def on_cluster(self) -> bool:
        return any(gpu != "local" for gpu in self.gpu)

    @property
    def load_tool(self) -> str:
        """What sends the requests."""
        return "builtin"

    @property
    def fewest_tokens(self) -> int:
        """A lower bound on the tokens of the longest request with its answer, known without reading any file."""
        return 1

    @property
    def request_kind(self) -> RequestKind:
        return REQUEST_KINDS[self.endpoint]

    @property
    def trusts_remote_code(self) -> bool:
        return self.trust_remote_code or any(
            notation.key(name).startswith("trust_remote") and value for name, value in self.set.items()
        )

    def secret_variables(self) -> dict[str, str]:
        """The environment variables that the requests' headers use, with their values."""
        return {}

    def narrowed(self, model: str, gpu: str, **changes: Any) -> Self:
        """The spec for one model on one of its GPUs, or on its endpoint."""
        own = {"model": [model], "gpu": [gpu] if self.gpu else [], "price": self.price_on(gpu)}
        return self.changed(**own | changes)


class ReplicasOption(EngineOptions):
    replicas: Annotated[int, whole_number(1, MAX_GPUS)] = option(
        Section.CLUSTER, "N", "How many engines serve the model behind the router. [1]", default=1, cluster_only=True
    )


class RequestOptions(EngineOptions, ResultsOption):
    """For a study that sends requests and stores the results."""

    # Whether it works only with requests whose answer is generated text.
    needs_generation: ClassVar[bool] = True

    endpoint: Annotated[str, one_of(*REQUEST_KINDS)] = option(
        Section.CLIENT, "KIND", "chat or completions. [chat]", default="chat", choices=tuple(REQUEST_KINDS)
    )
    body: JsonFields = option(
        Section.CLIENT,
        "KEY=VALUE",
        "An extra field of each request, as JSON; null removes one.",
        default={},
        repeatable=True,
        sensitive=True,
    )
    timeout: Seconds = option(
        Section.CLIENT, "TIME", "Fail the open requests if the server sends no text for this long. [60s]", default=60.0
    )
    tag: Values[Name] = option(Section.RESULTS, "TAG", "A label to find the run by.", default=[], repeatable=True)

    def check(self) -> None:
        super().check()
        if self.needs_generation and not self.request_kind.streams_text:
            raise InputError(
                f"{self.name} works only with generated text; measure --endpoint {self.endpoint} with bench or size"
            )
        if reserved := [field for field in self.body if field in _RESERVED_BODY_FIELDS]:
            raise InputError(f"--body cannot set {reserved[0]}: labctl sets it, from --model or the workload")


class EndpointOptions(RequestOptions):
    """A server that already runs, in place of an engine that labctl starts."""

    url: Url | None = option(
        Section.MODEL,
        "URL",
        "Use an OpenAI-compatible endpoint that already runs.",
        one_of="site",
        sensitive=True,
        excludes=("set", "adapter", "trust_remote_code", "replicas", "resources", "budget"),
    )
    in_cluster: bool = option(
        Section.CLUSTER, "", "Send the requests to --url from inside the cluster.", default=False, needs=["url"]
    )
    api_key_env: Name | None = option(
        Section.CLIENT, "NAME", f"The variable that holds the API key. [{KEY_VARIABLE}]", needs=["url"]
    )
    header: Annotated[dict[str, str], Check(notation.headers)] = option(
        Section.CLIENT,
        "'NAME: VALUE'",
        "An extra header; ${VAR} in it is read from the environment.",
        default={},
        repeatable=True,
        needs=["url"],
        sensitive=True,
    )
    ca_cert: Path | None = option(
        Section.CLIENT, "FILE", "Verify HTTPS with this certificate authority.", needs=["url"]
    )
    metrics_url: str | None = internal(None)

    @property
    def on_cluster(self) -> bool:
        return self.in_cluster or super().on_cluster

    def secret_variables(self) -> dict[str, str]:
        names = {name: "--header" for value in self.header.values() for name in re.findall(_VARIABLE, value)}
        if self._key_variable:
            names[self._key_variable] = "--api-key-env"
        return {name: _secret(name, source) for name, source in names.items()}

    def request_headers(self) -> dict[str, str]:
        """With the secrets filled in."""
        values = self.secret_variables()
        headers = {"Authorization": f"Bearer {values[self._key_variable]}"} if self._key_variable else {}
        for name, value in self.header.items():
            headers[name.title()] = re.sub(_VARIABLE, lambda match: values[match[1]], value)
        if reserved := headers.keys() & {"Content-Length", "Transfer-Encoding", "Accept-Encoding"}:
            raise InputError(f"--header cannot set {reserved.pop()}: labctl sets it")
        return headers

    @property
    def _key_variable(self) -> str | None:
        return self.api_key_env or (KEY_VARIABLE if self.url and os.environ.get(KEY_VARIABLE) else None)


class MetricsUrlOption(EndpointOptions):
    metrics_url: Url | None = option(
        Section.CLIENT,
        "URL",
        "The engine's Prometheus page. [/metrics on the server of --url]",
        needs=["url"],
        sensitive=True,
    )


def _secret(variable: str, source: str) -> str:
    # The errors do not repeat the name, which may be the key itself, given by mistake.
    if not (value := os.environ.get(variable, "").strip()):
        raise InputError(f"{source} names an environment variable that is not set")
    if not re.fullmatch(r"[ -~]+", value):
        raise InputError(f"{source}: the variable's value has characters that a header cannot hold")
    return value
