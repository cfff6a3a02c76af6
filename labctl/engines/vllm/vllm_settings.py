"""vLLM's settings, as the arguments of `vllm serve`."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any

from labctl.core import notation
from labctl.core.errors import InputError
from labctl.core.notation import text_of
from labctl.engines.base_settings import context_for
from labctl.engines.vllm import vllm_flags
from labctl.spec.search_space import Dimension, doubling
from labctl.system import templates

# vLLM would choose the first two by the GPU's memory, and GPUs would then be compared under different settings.
_DEFAULTS = {
    "max_num_seqs": 256,
    "max_num_batched_tokens": 2048,
    "gpu_memory_utilization": 0.9,
    "enable_prefix_caching": True,
    "tensor_parallel_size": 1,
    "enable_prompt_tokens_details": True,
}
PARALLEL = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
_COUNTS = (*PARALLEL, "max_num_seqs", "max_num_batched_tokens", "max_model_len")
_OWN = ("model", "served_model_name", "host", "port", "api_key", "hf_token", "revision", "config")
# The settings whose values labctl itself goes by.
READ = (*_DEFAULTS, *_COUNTS, *_OWN, "enable_chunked_prefill", "quantization", "dtype", "kv_cache_dtype")


def parse(given: Mapping[str, Any]) -> dict[str, Any]:
    """Spelt in one way, and checked as far as labctl depends on them. `vllm_checks` has what vLLM refuses."""
    settings = dict(_respelt(notation.key(name), value) for name, value in given.items())
    for name, value in settings.items():
        if name in _OWN or not re.fullmatch(r"[a-z][\w.]*", name, re.ASCII):
            raise InputError(f"--set cannot set {name}")
        if name in _COUNTS and (type(value) is not int or value < 1):
            raise InputError(f"--set {name}: should be a whole number above 0")
    if not isinstance(settings.get("enable_prefix_caching", True), bool):
        raise InputError("--set enable_prefix_caching: should be true or false")
    if type(share := settings.get("gpu_memory_utilization", 1)) not in (int, float) or not 0 < share <= 1:
        raise InputError("--set gpu_memory_utilization: should be above 0 and at most 1")
    return settings


def _respelt(name: str, value: Any) -> tuple[str, Any]:
    """disable_prefix_caching=true becomes enable_prefix_caching=false, and max_model_len=32k a number."""
    flag = vllm_flags.table().flags.get(name)
    if flag and flag.opposite_of and flag.opposite_of in READ and isinstance(value, bool):
        return flag.opposite_of, not value
    if flag and flag.same_as and flag.same_as in READ:
        return flag.same_as, value
    if flag and name in _COUNTS and "size" in flag.kinds:
        return name, vllm_flags.size_of(value) or value
    return name, value


def nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With each dotted setting inside the one that it is a key of."""
    whole = {name: value for name, value in settings.items() if "." not in name}
    for name, value in settings.items():
        if "." in name and value is not None:
            whole = templates.merged(
                whole, functools.reduce(lambda inner, key: {key: inner}, name.split(".")[::-1], value)
            )
    return whole


def check_quantization(method: object, is_usual_image: bool) -> None:
    """Some releases before the usual one have bitsandbytes."""
    if method in ("int4", "int8", "nf4") or (method == "bitsandbytes" and is_usual_image):
        raise InputError(
            f"this vLLM has no quantization {method}; take an unquantised model with --set quantization=fp8, "
            "an AWQ or GPTQ one, or --engine triton"
        )


def for_model(config: Mapping[str, Any]) -> dict[str, Any]:
    """Gemma 4 does not start unless a batch holds a whole video, which no request has."""
    whole_media = (config.get("text_config") or {}).get("use_bidirectional_attention") == "vision"
    return {"limit_mm_per_prompt": {"video": 0}} if whole_media else {}


def gpus_needed(settings: Mapping[str, Any]) -> int:
    return int(math.prod(settings.get(name, 1) for name in PARALLEL))


def processes(settings: Mapping[str, Any]) -> int:
    """Those that each keep a core busy: the API servers, the engine cores and one worker for each GPU."""
    engine_cores = int(settings.get("data_parallel_size", 1))
    api_servers = count if type(count := settings.get("api_server_count")) is int else engine_cores
    return api_servers + engine_cores + gpus_needed(settings)


def usual_space(most_gpus: int) -> dict[str, Dimension]:
    """A trial holds GPUs for the widest choice, so only one step of tensor parallel is tried unasked."""
    return {
        "max_num_seqs": doubling(16, 512),
        "max_num_batched_tokens": doubling(512, 16384),
        "gpu_memory_utilization": Dimension(low=0.8, high=0.95, step=0.05),
    } | ({"tensor_parallel_size": Dimension(choices=[1, 2])} if most_gpus > 1 else {})


def sized(settings: Mapping[str, Any], tokens: int, context: int | None, streams: int) -> dict[str, Any]:
    """For `streams` requests of up to `tokens`. The model's whole `context` may not fit a small GPU."""
    length = min(context_for(tokens), context or 2**31)
    whole = _DEFAULTS | {"max_model_len": length, "max_num_seqs": max(streams, 256)} | dict(settings)
    if "max_num_seqs" not in settings:  # As vLLM itself does.
        whole["max_num_seqs"] = min(whole["max_num_seqs"], settings.get("max_num_batched_tokens", math.inf))
    # vLLM refuses a batch of fewer tokens than sequences or, unchunked, than its longest prompt.
    least = max(whole["max_num_seqs"], whole["max_model_len"] if whole.get("enable_chunked_prefill") is False else 0)
    return whole | {"max_num_batched_tokens": settings.get("max_num_batched_tokens", max(2048, least))}


def arguments(settings: Mapping[str, Any]) -> list[str]:
    words: list[str] = []
    whole = nested(settings)
    for name, value in settings.items():
        head, dot, keys = name.partition(".")  # What follows a dot is a key of JSON, and keeps its spelling.
        flag, known = (
            head.replace("_", "-") + dot + keys,
            vllm_flags.table().flags.get(vllm_flags.full_name(name) or ""),
        )
        if dot and head in settings:  # Given beside the whole object, its dotted keys would replace it.
            continue
        value = value if dot else whole[name]
        if value is False and known and known.switch:
            # A switch with no negative form is off unless it is given.
            opposite = known.opposite_of and notation.flag(known.opposite_of)
            words += filter(None, [known.off or opposite])
        elif isinstance(value, bool) and not dot:
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, list) and not dot and not (known and known.nargs is None):
            words += [f"--{flag}", *map(text_of, value)]
        elif value is not None:
            words.append(f"--{flag}={text_of(value)}")
    return words
