"""A lab as lab.yaml describes it: where its cluster comes from, and which GPUs it has."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    StringConstraints,
    ValidationError,
    field_validator,
    model_validator,
)

from labctl.core import gpus, notation
from labctl.core.errors import InputError, reworded, suggestion
from labctl.spec.value_types import Choice, Name, Number, Quantity, Url

# On nodes: the GPU's name, and the pool of a node that has none. On objects: the lab that made them.
GPU_LABEL = "labctl.dev/gpu"
POOL_LABEL = "labctl.dev/pool"
LAB_LABEL = "labctl.dev/lab"
# On pods: what they are for, and the benchmark that they serve.
ROLE_LABEL = "labctl.dev/role"
BENCHMARK_LABEL = "labctl.dev/benchmark"
GPU_RESOURCE = "nvidia.com/gpu"
# Of the 4 vCPUs of a cloud's system node, what Kubernetes and the lab's own pods leave.
_SPARE_SYSTEM_MILLICORES = 2000

_Label = Annotated[str, StringConstraints(pattern=r"^[a-z]([a-z0-9-]{0,22}[a-z0-9])?$")]
_Count = Annotated[Number[int], Field(gt=0, le=1024)]
_Positive = Annotated[Number[float], Field(gt=0)]
_Seconds = Annotated[Number[float], Field(ge=0), BeforeValidator(notation.seconds)]
_Image = Annotated[Name, StringConstraints(pattern=r"^\w[\w.:/-]*:\w[\w.-]*(@sha256:\w+)?$")]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _keys_as_typed(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = {notation.key(name): value for name, value in fields.items() if value is not None}
        if unknown := [name for name in fields if name not in cls.model_fields]:
            raise ValueError(f"there is no field {unknown[0]!r}{suggestion(unknown[0], cls.model_fields)}")
        return fields


class Placement(_Section):
    node_selector: dict[str, str] = {}
    tolerations: list[dict[Literal["key", "operator", "value", "effect"], str]] = []

    @field_validator("node_selector", mode="before")
    @classmethod
    def _switches_as_text(cls, labels: Any) -> Any:
        if not isinstance(labels, dict):
            return labels
        return {name: str(value).lower() if isinstance(value, bool) else value for name, value in labels.items()}

    def selects(self, node: Mapping[str, Any]) -> bool:
        return bool(self.node_selector.items() <= node["metadata"].get("labels", {}).items())


class Gpu(Placement):
    flavor: Name | None = None
    accelerator: Name | None = None
    zone: Choice[Name] | None = None
    per_node: _Count = 1
    # The most GPUs, not nodes, that benchmarks hold at once.
    max_count: _Count = 1
    # Of one GPU for an hour.
    price: _Positive | None = None
    preemptible: bool = False

    @property
    def max_nodes(self) -> int:
        return math.ceil(self.max_count / self.per_node)


class CardFields(_Section):
    """A card that the catalog lacks, or what differs from the catalog's."""

    memory_mib: Annotated[Number[int], Field(ge=256, le=10**8)] | None = None
    bandwidth_gb_s: _Positive | None = None
    tflops: _Positive | None = None
    fp8_tflops: _Positive | None = None
    fp4_tflops: _Positive | None = None


class Catalog(_Section):
    catalog: dict[str, CardFields] = Field(default={}, max_length=1000)

    @model_validator(mode="after")
    def _new_cards_have_memory(self) -> Self:
        for name, given in self.catalog.items():
            if not (given.memory_mib or gpus.named(name, gpus.CARDS)):
                raise ValueError(f"catalog.{name} needs memory_mib")
        return self

    @property
    def cards(self) -> dict[str, "gpus.Card"]:
        cards = dict(gpus.CARDS)
        for typed, given in self.catalog.items():
            name = gpus.named(typed) or gpus.slug(typed)
            cards[name] = cards.get(name, gpus.Card(0))._replace(**given.model_dump(exclude_none=True))
        return cards


class LoadPods(Placement):
    cpu: Quantity = "2"
    memory: Quantity = "4Gi"


class Storage(_Section):
    nfs: Annotated[Name, StringConstraints(pattern=r"^[\w.:\[\]-]+:/.*$")] | None = None
    storage_class: Name | None = None
    size_gb: Annotated[Number[int], Field(gt=0, le=1_000_000)] = 200


class Images(_Section):
    # perf_analyzer needs the glibc of Debian 13.
    python: _Image = "docker.io/library/python:3.12-slim-trixie"
    vllm: _Image = "docker.io/vllm/vllm-openai:v0.33.0"
    triton: _Image = "nvcr.io/nvidia/tritonserver:25.08-py3"
    router: _Image = "docker.io/lmcache/lmstack-router:v0.1.12"

    @property
    def has_usual_vllm(self) -> bool:
        return self.vllm == Images().vllm


class Mirrors(_Section):
    charts: Name | None = None
    images: Annotated[Name, StringConstraints(pattern=r"^\w[\w.:/-]*\w$")] | None = None
    pypi: Url | None = None
    conda: Url | None = None
    hub: Url | None = None


class Lab(Catalog):
    provider: Choice[Literal["existing", "selectel", "gke"]]
    name: _Label = "labctl"
    context: Name | None = None
    kubeconfig: Path | None = None
    project: Name | None = None
    region: Choice[Name] | None = None
    storage: Storage = Storage()
    gpus: dict[str, Gpu] = Field(default={}, max_length=100)
    load: LoadPods = LoadPods()
    # For how long a node is paid after its last pod has gone.
    scale_down: _Seconds | None = None
    monitoring: bool = True
    prometheus_url: Url | None = None
    # How often a DCGM exporter that is not the lab's own takes a reading.
    dcgm_interval: _Seconds | None = None
    gpu_operator: Choice[Literal["full", "metrics", "none"]] | None = None
    runtime_class: Name | None = None
    images: Images = Images()
    mirrors: Mirrors = Mirrors()
    values: dict[Literal["monitoring", "gpu-operator", "argo", "vllm"], dict[str, JsonValue]] = {}
    terraform: dict[str, JsonValue] = {}

    @field_validator("gpus", mode="before")
    @classmethod
    def _catalog_spelling(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        spelt: dict[str, Any] = {}
        for typed, gpu in given.items():
            name = gpus.named(str(typed)) or gpus.slug(str(typed))
            if not 0 < len(name) <= 36 or name in ("local", "url") or gpus.named(name, spelt):
                raise ValueError(f"{typed} cannot name a GPU: it is taken, or has over 36 characters")
            spelt[name] = gpu or {}
        return spelt

    @model_validator(mode="after")
    def _fits_its_provider(self) -> Self:
        fields = dict(self) | {f"storage.{name}": value for name, value in self.storage}
        for name, gpu in self.gpus.items():
            fields |= {f"gpus.{name}.{field}": value for field, value in gpu}
        needed, idle = _NEEDED[self.provider], _IDLE[self.provider]
        for path, value in fields.items():
            field = path.rpartition(".")[2]
            if field in needed and not value and not path.startswith("load"):
                raise ValueError(f"provider {self.provider} needs {path}")
            if field in idle and value:
                raise ValueError(f"{path} does not apply to provider {self.provider}")
        if not self.in_cloud and bool(self.storage.nfs) == bool(self.storage.storage_class):
            raise ValueError("give exactly one of storage.nfs (host:/path) and storage.storage_class (ReadWriteMany)")
        for name, gpu in self.gpus.items():
            if self.in_cloud and not re.fullmatch(rf"{re.escape(str(self.region))}-?[a-z]", str(gpu.zone)):
                raise ValueError(f"gpus.{name}.zone: {gpu.zone} is not a zone of {self.region}")
        flavors = [gpu.flavor for gpu in self.gpus.values()]
        if self.provider == "selectel" and len(set(flavors)) < len(flavors):
            raise ValueError("two GPUs have the same flavor")
        return self

    @property
    def in_cloud(self) -> bool:
        return self.provider != "existing"

    @property
    def operator_mode(self) -> str:
        """Selectel's nodes, and those of most clusters that exist, come with a driver."""
        return self.gpu_operator or ("full" if self.provider == "gke" else "metrics")

    @property
    def scale_down_s(self) -> float:
        """Ten minutes is the cluster autoscaler's default."""
        return 600 * self.in_cloud if self.scale_down is None else self.scale_down

    def placement(self, gpu: str) -> Placement:
        given = self.gpus.get(gpu, Gpu())
        taint: Any = {"key": GPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}
        # A label that the pool itself carries: NVIDIA's own appear only once a node runs.
        selector = given.node_selector or {GPU_LABEL: gpu}
        return Placement(node_selector=selector, tolerations=given.tolerations or [taint])

    @property
    def load_placement(self) -> Placement:
        if not self.in_cloud:
            return self.load
        taint: Any = {"key": POOL_LABEL, "value": "load", "effect": "NoSchedule"}
        return Placement(node_selector={POOL_LABEL: "load"}, tolerations=[taint])

    @property
    def router_cpu(self) -> str:
        """A router is one process, and can use one core.

        In a cloud all routers share the system node, where those that can run at once must fit beside each other.
        """
        routers = sum(gpu.max_count // 2 for gpu in self.gpus.values()) if self.in_cloud else 1
        return f"{max(250, min(1000, _SPARE_SYSTEM_MILLICORES // max(1, routers)))}m"

    def mirrored(self, address: str) -> str:
        """An image, a repository or a bare registry, with the mirror in place of its host."""
        host, slash, path = address.partition("/")
        if not self.mirrors.images or address.startswith(self.mirrors.images):
            return address
        has_host = re.search(r"[.:]", host) and (slash or ":" not in host)
        return f"{self.mirrors.images}{slash}{path}" if has_host else f"{self.mirrors.images}/{address}"

    def for_pods(self) -> str:
        """As JSON, less what concerns only the user's machine."""
        values = {"values": {"monitoring", "gpu-operator", "argo"}}
        # In a cloud, `up` has filled in the share's address, which a lab.yaml of that provider may not hold.
        own: Any = {"kubeconfig": True, "terraform": True, **values, **({"storage": True} if self.in_cloud else {})}
        return self.model_dump_json(exclude=own, exclude_defaults=True)


_NEEDED = {
    "existing": ("context", "node_selector"),
    "selectel": ("region", "gpus", "flavor", "zone"),
    "gke": ("project", "region", "gpus", "flavor", "accelerator", "zone"),
}
_OF_A_CLUSTER = ("context", "kubeconfig", "nfs", "storage_class", "node_selector", "tolerations")
_IDLE = {
    "existing": ("project", "region", "terraform", "flavor", "accelerator", "zone", "preemptible"),
    "selectel": (*_OF_A_CLUSTER, "accelerator"),
    "gke": _OF_A_CLUSTER,
}
_EXAMPLES = {
    "name": "lower-case letters, digits and hyphens, 24 at most",
    "nfs": "host:/path",
    "images": "a registry such as registry.example.org/mirror, with no scheme",
    "cpu": "a quantity such as 2 or 500m",
    "memory": "a quantity such as 4Gi",
}


S = TypeVar("S", bound=_Section)


def parse_lab(fields: Mapping[str, Any], source: str) -> Lab:
    return parsed(Lab, fields, source)


def parsed(kind: type[S], fields: Mapping[str, Any], source: str) -> S:
    try:
        return kind.model_validate(fields)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    message = reworded(error["msg"])
    if error["type"] == "string_pattern_mismatch":
        message = "should be " + _EXAMPLES.get(str(error["loc"][-1]), "an image with its tag")
    raise InputError(": ".join(filter(None, (source, ".".join(map(str, error["loc"])), message))))
