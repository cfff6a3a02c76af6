"""The fields of lab.yaml that every provider has. The classes in `providers` add their own."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

from labctl.core import gpus, notation
from labctl.core.errors import suggestion
from labctl.core.validation import Check
from labctl.kube.labels import GPU_LABEL, GPU_RESOURCE, POOL_LABEL
from labctl.spec.value_types import Choice, Name, Number, Positive, Quantity, Url, whole_number

# What Kubernetes and the lab's own pods leave free of the 4 vCPUs of a cloud's system node.
_SPARE_SYSTEM_MILLICORES = 2000
# Fields of only some providers. When they are false or empty they ask for nothing, so any provider accepts them.
_OFF_IF_EMPTY = ("preemptible", "node_selector", "tolerations", "terraform")


def private_folder(lab_file: Path) -> Path:
    """The folder for a lab's Terraform state and kubeconfig."""
    return lab_file.absolute().parent / ".labctl" / lab_file.stem


def _matching(pattern: str, expected: str) -> Check:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"should be {expected}")
        return text

    return Check(after=check)


def _booleans_as_text(labels: Any) -> Any:
    if not isinstance(labels, dict):
        return labels
    return {name: str(value).lower() if isinstance(value, bool) else value for name, value in labels.items()}


def _with_catalog_names(given: Any) -> Any:
    if not isinstance(given, dict):
        return given
    pools: dict[str, Any] = {}
    for typed, gpu in given.items():
        name = gpus.named(str(typed)) or gpus.slug(str(typed))
        if not 0 < len(name) <= 36 or name in ("local", "url") or gpus.named(name, pools):
            raise ValueError(f"{typed} cannot name a GPU: the name is already in use, or has over 36 characters")
        pools[name] = gpu or {}
    return pools


_LabName = Annotated[
    str,
    _matching(r"[a-z]([a-z0-9-]{0,22}[a-z0-9])?", "at most 24 lower-case letters, digits and hyphens"),
]
_Count = Annotated[int, whole_number(1, 1024)]
_Image = Annotated[Name, _matching(r"\w[\w.:/-]*:\w[\w.-]*(@sha256:\w+)?", "an image with its tag")]
_Registry = Annotated[
    Name, _matching(r"\w[\w.:/-]*\w", "a registry such as registry.example.org/mirror, with no scheme")
]
Interval = Annotated[Number[float], Field(ge=0), Check(notation.seconds)]
GpuOperatorMode = Choice[Literal["full", "metrics", "none"]]
NodeSelector = Annotated[dict[str, str], Check(_booleans_as_text)]
Toleration = dict[Literal["key", "operator", "value", "effect"], str]
G = TypeVar("G", bound="Gpu")
# A provider's own class for a GPU, by the GPU's name.
Gpus = Annotated[Mapping[str, G], Check(_with_catalog_names, max_length=100)]

GPU_TOLERATION: Toleration = {"key": GPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = {notation.key(name): value for name, value in fields.items() if value is not None}
        fields = {
            name: value
            for name, value in fields.items()
            if value or name in cls.model_fields or name not in _OFF_IF_EMPTY
        }
        if unknown := [name for name in fields if name not in cls.model_fields]:
            hint = suggestion(unknown[0], cls.model_fields) or f"; the fields here are {', '.join(cls.model_fields)}"
            raise ValueError(f"there is no field {unknown[0]!r}{hint}")
        return fields


class Placement(_Section):
    """The nodes on which a pod may run."""

    node_selector: dict[str, str]
    tolerations: list[Toleration]

    def selects(self, node: Mapping[str, Any]) -> bool:
        return bool(self.node_selector.items() <= node["metadata"].get("labels", {}).items())


class Gpu(_Section):
    per_node: _Count = 1
    # The most GPUs, not nodes, that benchmarks may use at the same time.
    max_count: _Count = 1
    # The price of one GPU for one hour.
    price: Positive | None = None

    @property
    def max_nodes(self) -> int:
        return math.ceil(self.max_count / self.per_node)


class CardFields(_Section):
    """A card that is not in the catalog, or the figures that differ from the catalog's."""

    memory_mib: Annotated[int, whole_number(256, 10**8)] | None = None
    bandwidth_gb_s: Positive | None = None
    tflops: Positive | None = None
    fp8_tflops: Positive | None = None
    fp4_tflops: Positive | None = None
    link_gb_s: Positive | None = None


class Catalog(_Section):
    catalog: dict[str, CardFields] = Field(default={}, max_length=1000)

    @model_validator(mode="after")
    def _new_cards_have_memory(self) -> Self:
        for name, given in self.catalog.items():
            if not (given.memory_mib or gpus.named(name, gpus.CARDS)):
                raise ValueError(f"catalog.{name} needs memory_mib")
        return self

    @property
    def cards(self) -> dict[str, "gpus.GpuSpecs"]:
        cards = dict(gpus.CARDS)
        for typed, given in self.catalog.items():
            name = gpus.named(typed) or gpus.slug(typed)
            cards[name] = cards.get(name, gpus.GpuSpecs(0))._replace(**given.model_dump(exclude_none=True))
        return cards


class LoadPods(_Section):
    cpu: Quantity = "2"
    memory: Quantity = "4Gi"


class Storage(_Section):
    nfs: Annotated[Name, _matching(r"[\w.:\[\]-]+:/.*", "host:/path")] | None = None
    storage_class: Name | None = None
    size_gb: Annotated[int, whole_number(1, 1_000_000)] = 200


class Images(_Section):
    # perf_analyzer needs the glibc of Debian 13.
    python: _Image = "docker.io/library/python:3.12-slim-trixie"
    vllm: _Image = "docker.io/vllm/vllm-openai:v0.33.0"
    sglang: _Image = "docker.io/lmsysorg/sglang:v1.0.1"
    triton: _Image = "nvcr.io/nvidia/tritonserver:25.08-py3"
    router: _Image = "docker.io/lmcache/lmstack-router:v0.1.12"

    @property
    def has_default_vllm(self) -> bool:
        return self.vllm == Images().vllm

    @property
    def has_default_sglang(self) -> bool:
        return self.sglang == Images().sglang


class Mirrors(_Section):
    charts: Name | None = None
    images: _Registry | None = None
    pypi: Url | None = None
    conda: Url | None = None
    hub: Url | None = None


class Lab(Catalog):
    """What a benchmark needs to know about a lab. The defaults describe a cluster that `up` creates in a cloud."""

    provider: Choice[str]
    name: _LabName = "labctl"
    storage: Storage = Storage()
    gpus: Gpus[Gpu] = {}
    load: LoadPods = LoadPods()
    # How long a node is still billed after its last pod has ended. This is the cluster autoscaler's default.
    scale_down: Interval = 600
    monitoring: bool = True
    prometheus_url: Url | None = None
    # The sampling interval of a DCGM exporter that the lab did not install.
    dcgm_interval: Interval | None = None
    # Most nodes come with a driver.
    gpu_operator: GpuOperatorMode = "metrics"
    runtime_class: Name | None = None
    images: Images = Images()
    mirrors: Mirrors = Mirrors()
    values: dict[Literal["monitoring", "gpu-operator", "argo", "vllm"], dict[str, JsonValue]] = {}

    # Environment variables that NVIDIA's container toolkit needs on the provider's nodes.
    toolkit_environment: ClassVar[dict[str, str]] = {}

    @staticmethod
    def with_any_gpu() -> "Lab":
        """The lab to assume without a lab.yaml: it is in a cloud, and any GPU of the catalog may be named."""
        return Lab(provider="")

    @property
    def scale_down_s(self) -> float:
        return self.scale_down

    def placement(self, gpu: str) -> Placement:
        # The pool itself has this label. NVIDIA's labels appear only when a node is running.
        return Placement(node_selector={GPU_LABEL: gpu}, tolerations=[GPU_TOLERATION])

    @property
    def load_placement(self) -> Placement:
        toleration: Toleration = {"key": POOL_LABEL, "value": "load", "effect": "NoSchedule"}
        return Placement(node_selector={POOL_LABEL: "load"}, tolerations=[toleration])

    @property
    def router_cpu(self) -> str:
        """A router can use one core. All routers that can run at the same time must fit on the system node."""
        routers = sum(gpu.max_count // 2 for gpu in self.gpus.values())
        return f"{max(250, min(1000, _SPARE_SYSTEM_MILLICORES // max(1, routers)))}m"

    def mirrored(self, address: str) -> str:
        """An image, a repository or a bare registry, with the mirror in place of its host."""
        host, slash, path = address.partition("/")
        if not self.mirrors.images or address.startswith(self.mirrors.images):
            return address
        has_host = re.search(r"[.:]", host) and (slash or ":" not in host)
        return f"{self.mirrors.images}{slash}{path}" if has_host else f"{self.mirrors.images}/{address}"

    def for_pods(self) -> str:
        """As JSON, without the fields that only the user's machine needs."""
        return self.model_dump_json(exclude={"values": {"monitoring", "gpu-operator", "argo"}}, exclude_defaults=True)
