"""Which of a spec's options go together."""

from collections.abc import Set
from typing import TYPE_CHECKING

from labctl.core import gpus
from labctl.core.notation import option
from labctl.spec import studies

if TYPE_CHECKING:
    from labctl.spec.spec import Spec

MAX_REQUESTS = 10_000_000
# The cap on a point with no length, unless its requests are long.
USUAL_MAX_DURATION_S = 120.0
# A spec has one member of each group; an option that names one replaces the file's choice.
ALTERNATIVES = (("gpu", "url"), ("rate", "concurrency", "trace"))

_SYNTHETIC = ("input_tokens", "input_stddev", "prefix_tokens", "follow_up_tokens")
_CONFLICTS = {
    "trace": (*_SYNTHETIC, "output_tokens", "output_stddev", "prompts", "turns", "arrivals", "max_duration"),
    "prompts": _SYNTHETIC,
    "prompts_configmap": (*_SYNTHETIC, "prompts", "trace"),
    "concurrency": ("arrivals",),
    "max_duration": ("requests", "duration"),
    "url": ("set", "adapter", "trust_remote_code", "replicas", "resources", "budget"),
}
_NEEDS = {
    "speed": ("trace",),
    "max_output_tokens": ("trace",),
    "max_input_tokens": ("trace", "prompts", "prompts_configmap"),
    "encoding": ("trace", "prompts"),
    "in_cluster": ("url",),
    "think_time": ("turns",),
    "follow_up_tokens": ("turns",),
    "header": ("url",),
    "api_key_env": ("url",),
    "ca_cert": ("url",),
    "metrics_url": ("url",),
}
_OF_THE_CLUSTER = ("replicas", "resources", "deadline", "budget", "prompts_configmap", "parallel")
_ALSO_LOCAL = {"tune": "budget", "serve": "deadline"}
_OWN_BODY_FIELDS = ("model", "messages", "prompt", "stream", "max_tokens", "max_completion_tokens", "n")


def check(spec: "Spec") -> None:
    """Raises ValueError."""
    given = spec.model_dump(exclude_defaults=True).keys()
    if idle := sorted(
        name for name in given if not (studies.takes(spec.study, name) or name in studies.INTERNAL.get(spec.study, ()))
    ):
        raise ValueError(f"{option(idle[0])} does not apply to {spec.study}")
    if spec.study == "estimate":
        return
    _options_fit_together(spec, given)
    if spec.study in ("size", "tune"):
        _is_a_search(spec)
    _values_fit_together(spec)


def _options_fit_together(spec: "Spec", given: Set[str]) -> None:
    for group in ALTERNATIVES if spec.study == "bench" else ALTERNATIVES[:1]:
        if len(given & set(group)) != 1:
            raise ValueError(f"give exactly one of {', '.join(map(option, group))}")
    for name, others in _CONFLICTS.items():
        if name in given and (clash := sorted(given & set(others))):
            raise ValueError(f"{option(clash[0])} does not apply with {option(name)}")
    for name, others in _NEEDS.items():
        if name in given and not given & set(others):
            raise ValueError(f"{option(name)} needs {' or '.join(map(option, others))}")
    if not spec.on_cluster and (idle := sorted((given & set(_OF_THE_CLUSTER)) - {_ALSO_LOCAL.get(spec.study)})):
        raise ValueError(f"{option(idle[0])} applies only on the cluster")
    if spec.tool_arg and spec.load_tool == "builtin":
        raise ValueError("--tool-arg needs --tool genai-perf or aiperf")
    if "burstiness" in given and spec.arrivals != "bursty":
        raise ValueError("--burstiness needs --arrivals bursty")


def _is_a_search(spec: "Spec") -> None:
    if not spec.slo:
        raise ValueError(f"{spec.study} needs --slo, such as ttft=500ms,tpot=50ms")
    if spec.percentile > 99.9:
        raise ValueError("under Poisson arrivals some request always misses: give a --percentile up to 99.9")
    if len(spec.rate) > 1:
        raise ValueError("--rate is the one load that must be served")
    if spec.load_tool != "builtin":
        raise ValueError(f"{spec.load_tool} cannot leave a probe once its outcome is clear; pass --tool builtin")
    if spec.budget and not spec.on_cluster and not spec.price:
        raise ValueError(f"--budget needs --price {spec.site}=AMOUNT")


def _values_fit_together(spec: "Spec") -> None:
    if "local" in spec.gpu and spec.on_cluster:
        raise ValueError("--gpu local does not go with the cluster's GPUs; run the two apart")
    if spec.gpu and spec.engine not in (None, "triton", engine := "vllm" if spec.on_cluster else "llamacpp"):
        raise ValueError(f"--gpu {spec.site} runs {engine} or triton; start {spec.engine} yourself and pass --url")
    if unpriced := [gpu for gpu in spec.price if not gpus.named(gpu, spec.gpu or ["url"])]:
        raise ValueError(f"--price names {unpriced[0]}, but this run needs --price {spec.site}=AMOUNT")
    if spec.study == "batch" and (len(spec.gpu) > 1 or len(spec.concurrency) > 1):
        raise ValueError("a batch takes one --gpu, and at most one --concurrency")
    if spec.study == "serve" and len(spec.model) * len(spec.gpu) > 1:
        raise ValueError("serve takes one model and one --gpu")
    if spec.engine == "triton" and spec.replicas > 1:
        raise ValueError("the stack's router cannot stand before Triton, so it runs as one replica")
    if not spec.speed:
        raise ValueError("--speed needs a value")
    if spec.concurrency and spec.requests and spec.requests < max(spec.concurrency) * spec.turns:
        raise ValueError(f"--requests {spec.requests} cannot fill --concurrency {max(spec.concurrency)}")
    if spec.rate and not spec.requests and max(spec.rate) * (spec.duration or 0) > MAX_REQUESTS:
        raise ValueError(f"--rate × --duration is over the limit of {MAX_REQUESTS:,} requests a point")
    if own := [field for field in spec.body if field in _OWN_BODY_FIELDS]:
        raise ValueError(f"--body cannot set {own[0]}: labctl sets it, from --model or the workload")
