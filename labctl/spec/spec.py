"""What to measure. The command's options and a spec file are both this one model."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    field_validator,
    model_validator,
)

from labctl.core import notation, redaction
from labctl.core.errors import InputError, reworded, suggestion
from labctl.core.notation import option
from labctl.core.results import Load
from labctl.spec import rules
from labctl.spec.rules import MAX_REQUESTS
from labctl.spec.search_space import Space
from labctl.spec.value_types import Choice, Name, Number, Quantity, Url, Values

MAX_TOKENS = 4_000_000
MAX_SECONDS = 7 * 24 * 3600
# Of one model on one kind of GPU.
MAX_GPUS = 32


def _configmap(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]*(/\w[\w.-]*)?", name, re.ASCII):
        raise ValueError("write a ConfigMap as NAME or NAME/KEY")
    return name


def _latency(name: str) -> str:
    if name not in ("ttft", "ttfat", "tpot", "e2e"):
        raise ValueError(f"{name!r} is not one of ttft, ttfat, tpot and e2e")
    return name


Tokens = Annotated[Number[int], Field(gt=0, le=MAX_TOKENS)]
Spread = Annotated[Number[float], Field(ge=0, le=MAX_TOKENS)]
Pause = Annotated[Number[float], Field(ge=0, le=MAX_SECONDS), BeforeValidator(notation.seconds)]
Seconds = Annotated[Number[float], Field(gt=0, le=MAX_SECONDS), BeforeValidator(notation.seconds)]
Limit = Annotated[float, Field(gt=0), BeforeValidator(notation.limit_seconds)]
Fields = Annotated[dict[str, JsonValue], BeforeValidator(notation.json_pairs)]


class Targets(BaseModel):
    """What figures are judged by. A report can apply other ones than a run was measured with."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    slo: dict[Annotated[Choice[str], AfterValidator(_latency)], Limit] = {}
    percentile: Annotated[Number[float], Field(gt=1, le=100)] = 95.0
    price: dict[Choice[str], Annotated[Number[float], Field(gt=0)]] = {}

    @field_validator("slo", "price", "resources", mode="before", check_fields=False)
    @classmethod
    def _comma_pairs(cls, value: Any) -> Any:
        return notation.pairs(notation.comma_listed(value))

    def as_file(self) -> dict[str, Any]:
        """The fields, as a spec file would hold them."""
        fields = self.model_dump(mode="json", exclude={"results"})
        if "space" in fields:
            fields["space"] = self.model_dump(mode="json", include={"space"}, exclude_defaults=True).get("space", {})
        return fields | {"slo": {name: f"{limit_s * 1000:.10g}ms" for name, limit_s in self.slo.items()}}


class Spec(Targets):
    """A matrix of models and loads. A field is named as its option is; times are in seconds."""

    study: Choice[Literal["bench", "size", "confirm", "tune", "estimate", "batch", "serve"]] = "bench"
    model: Annotated[list[Name], BeforeValidator(notation.listed), Field(min_length=1, max_length=1000)]
    gpu: Values[Choice[Name]] = []
    url: Url | None = None
    engine: Choice[Literal["llamacpp", "vllm", "triton"]] | None = None
    adapter: Name | None = None
    trust_remote_code: bool = False
    # On the cluster: where on the share each of the user's folders was put.
    copies: dict[str, str] = {}
    port: Annotated[Number[int], Field(gt=0, le=65535)] | None = None
    set: Fields = {}
    # Unless given: genai-perf on the cluster, and builtin elsewhere.
    tool: Choice[Literal["builtin", "genai-perf", "aiperf"]] | None = None
    tool_arg: Annotated[list[str], BeforeValidator(notation.listed)] = []

    in_cluster: bool = False
    replicas: Annotated[Number[int], Field(gt=0, le=MAX_GPUS)] = 1
    resources: dict[Choice[Literal["cpu", "memory", "gpu"]], Quantity] = {}
    deadline: Seconds | None = None
    budget: Annotated[Number[float], Field(gt=0)] | None = None

    parallel: Annotated[Number[int], Field(gt=0, le=MAX_GPUS)] | None = None

    time_limit: Seconds | None = None
    space: Space = {}
    objective: Choice[Literal["cost", "capacity"]] = "cost"
    trials: Annotated[Number[int], Field(gt=0, le=1000)] | None = None
    trial_time: Seconds | None = None

    rate: Values[Annotated[Number[float], Field(ge=0.001, le=100_000)]] = []
    concurrency: Values[Annotated[Number[int], Field(gt=0, le=100_000)]] = []
    trace: Path | None = None
    speed: Values[Annotated[Number[float], Field(ge=0.001, le=100_000)]] = [1.0]
    arrivals: Choice[Literal["poisson", "constant", "bursty"]] = "poisson"
    burstiness: Annotated[Number[float], Field(gt=1, le=20)] = 2.0

    requests: Annotated[Number[int], Field(gt=0, le=MAX_REQUESTS)] | None = None
    duration: Seconds | None = None
    max_duration: Seconds = 120.0
    warmup: Annotated[Number[int], Field(ge=0, le=MAX_REQUESTS)] | None = None

    input_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    input_stddev: Spread = 0.0
    output_stddev: Spread = 0.0
    prefix_tokens: Annotated[Number[int], Field(ge=0, le=MAX_TOKENS)] = 0
    turns: Annotated[Number[int], Field(gt=0, le=1000)] = 1
    think_time: Pause = 0.0
    follow_up_tokens: Tokens | None = None
    prompts: Path | None = None
    encoding: Name = "utf-8"
    prompts_configmap: Annotated[Name, AfterValidator(_configmap)] | None = None
    max_input_tokens: Tokens | None = None
    max_output_tokens: Tokens | None = None
    seed: Annotated[Number[int], Field(ge=0, lt=2**53)] | None = None

    system: Annotated[str, Field(max_length=100_000)] | None = None
    max_tokens: Tokens = 512
    temperature: Annotated[Number[float], Field(ge=0, le=100)] = 0.0
    top_p: Annotated[Number[float], Field(gt=0, le=1)] | None = None
    top_k: Annotated[Number[int], Field(gt=0, le=MAX_TOKENS)] | None = None

    endpoint: Choice[Literal["chat", "completions"]] = "chat"
    api_key_env: Name | None = None
    header: Annotated[dict[str, str], BeforeValidator(notation.headers)] = {}
    body: Fields = {}
    ca_cert: Path | None = None
    metrics_url: Url | None = None
    tokenizer: Name | None = None
    timeout: Seconds = 60.0
    drain: Seconds = 600.0
    workers: Annotated[Number[int], Field(gt=0, le=256)] | None = None

    tag: Values[Name] = []
    results: Path | None = None

    @field_validator("engine", mode="before")
    @classmethod
    def _without_punctuation(cls, value: Any) -> Any:
        return re.sub(r"[\W_]", "", value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        rules.check(self)
        return self

    @property
    def site(self) -> str:
        """What stands for the GPU in results and prices, in the spec of one run."""
        return "url" if self.url else self.gpu[0]

    @property
    def on_cluster(self) -> bool:
        return self.in_cluster or any(gpu != "local" for gpu in self.gpu)

    @property
    def load_tool(self) -> str:
        return self.tool or (
            "genai-perf" if self.on_cluster and self.study == "bench" and self.engine != "triton" else "builtin"
        )

    @property
    def loads(self) -> list[Load]:
        if self.trace and self.study == "bench":
            return [Load(trace=self.trace.name, speed=speed) for speed in self.speed]
        return [Load(rate=r) for r in self.rate] + [Load(concurrency=c) for c in self.concurrency]

    @property
    def outline(self) -> str:
        if self.study in ("batch", "serve"):
            return "a file of prompts" if self.study == "batch" else "an engine to try by hand"
        if self.study in ("size", "tune"):
            return f"a search for {'the capacity' if self.study == 'size' else 'the best settings'}"
        values = ", ".join(f"{load.value:g}" for load in self.loads)
        return f"{self.loads[0].kind} {values}" + f" ({self.arrivals} arrivals)" * bool(self.rate)

    @property
    def runs_until_steady(self) -> bool:
        return self.study == "bench" and not (self.requests or self.duration or self.trace)

    @property
    def trusts_remote_code(self) -> bool:
        return self.trust_remote_code or any(
            notation.key(name).startswith("trust_remote") and value for name, value in self.set.items()
        )

    @property
    def given_max_duration(self) -> float | None:
        return self.max_duration if self.max_duration != rules.USUAL_MAX_DURATION_S else None

    def narrowed(self, model: str, gpu: str) -> Self:
        """To one model on one of its GPUs, or on its endpoint."""
        price = {name: each for name, each in self.price.items() if name == gpu}
        return self.model_copy(update={"model": [model], "gpu": [gpu] if self.gpu else [], "price": price})

    def public(self) -> dict[str, Any]:
        """As a spec file would hold it, less whatever may be a secret."""
        return redaction.public_fields(self.as_file())


T = TypeVar("T", bound=Targets)


def field_schemas() -> dict[str, dict[str, Any]]:
    """For a CRD. A field that can be written in several ways has no type there; `parse_spec` checks it."""
    schemas: dict[str, dict[str, Any]] = {}
    for name, schema in Spec.model_json_schema()["properties"].items():
        kind = schema.get("anyOf", [schema])[0].get("type")
        typed = kind in ("integer", "boolean", "string")
        schemas[name] = {"description": f"As {option(name)} of labctl bench, size or tune."}
        schemas[name] |= {"type": kind} if typed else {"x-kubernetes-preserve-unknown-fields": True}
    return {name: schema for name, schema in schemas.items() if name not in ("results", "copies", "port")}


def parse_spec(options: Mapping[str, Any], file: Mapping[str, Any] | None = None) -> Spec:
    """The spec that a file's fields make with the options laid over them."""
    groups = rules.ALTERNATIVES if options.get("study", "bench") == "bench" else rules.ALTERNATIVES[:1]
    replaced = {name for group in groups if options.keys() & group for name in group}
    fields = {name: value for name, value in (file or {}).items() if name not in replaced} | dict(options)
    return _validated(Spec, fields, options)


def parse_targets(options: Mapping[str, Any]) -> Targets:
    given = {name: value for name, value in options.items() if value}
    return _validated(Targets, given, given)


def _validated(kind: type[T], fields: Mapping[str, Any], options: Mapping[str, Any]) -> T:
    try:
        return kind.model_validate(fields)
    except ValidationError as invalid:
        error = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
    message = reworded(error["msg"])
    if not error["loc"]:
        raise InputError(message)
    field = str(error["loc"][0])
    if error["type"] == "extra_forbidden" and len(error["loc"]) == 1:
        raise InputError(f"the spec file has an unknown field {field!r}{suggestion(field, Spec.model_fields)}")
    if error["type"] == "missing":
        raise InputError(f"{option(field)} is required")
    if error["type"] != "value_error" and field not in ("header", "body", "url", "metrics_url"):
        message += f", not {str(error['input'])[:80]!r}"
    where = option(field) if field in options else f"{field} in the spec file"
    where += f", {error['loc'][1]}" if field == "space" and len(error["loc"]) > 1 else ""
    raise InputError(f"{where}: {message}")
