"""vLLM's settings, as the arguments of `vllm serve`."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from labctl.core import notation
from labctl.core.errors import InputError
from labctl.core.notation import text_of
from labctl.engines import flag_table
from labctl.engines.base_settings import context_for, streams_per_replica
from labctl.engines.vllm import vllm_flags
from labctl.engines.vllm.vllm_names import PARALLEL
from labctl.spec.target import EngineOptions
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
_COUNTS = (*PARALLEL, "max_num_seqs", "max_num_batched_tokens", "max_model_len")
RESERVED = ("model", "served_model_name", "host", "port", "api_key", "hf_token", "revision", "config")
# The settings whose values labctl itself depends on.
USED_BY_LABCTL = (*_DEFAULTS, *_COUNTS, *RESERVED, "enable_chunked_prefill", "quantization", "dtype", "kv_cache_dtype")


def parse(given: Mapping[str, Any]) -> dict[str, Any]:
    """Normalises the names, and checks the values that labctl depends on. `vllm_checks` checks the rest."""
    settings = dict(_normalised(notation.key(name), value) for name, value in given.items())
    for name, value in settings.items():
        if name in RESERVED or not re.fullmatch(r"[a-z][\w.]*", name, re.ASCII):
            raise InputError(f"--set cannot set {name}: labctl sets it itself, or it is not a valid name")
        if name in _COUNTS and (type(value) is not int or value < 1):
            raise InputError(f"--set {name}: should be a whole number above 0")
    if not isinstance(settings.get("enable_prefix_caching", True), bool):
        raise InputError("--set enable_prefix_caching: should be true or false")
    if type(share := settings.get("gpu_memory_utilization", 1)) not in (int, float) or not 0 < share <= 1:
        raise InputError("--set gpu_memory_utilization: should be above 0 and at most 1")
    return settings


def _normalised(name: str, value: Any) -> tuple[str, Any]:
    """disable_prefix_caching=true becomes enable_prefix_caching=false, and max_model_len=32k a number."""
    flag = vllm_flags.table().flags.get(name)
    if flag and flag.opposite_of and flag.opposite_of in USED_BY_LABCTL and isinstance(value, bool):
        return flag.opposite_of, not value
    if flag and flag.same_as and flag.same_as in USED_BY_LABCTL:
        return flag.same_as, value
    if flag and name in _COUNTS and "size" in flag.kinds:
        return name, flag_table.size_of(value) or value
    return name, value


def nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Turns dotted names such as a.b into nested objects."""
    merged = {name: value for name, value in settings.items() if "." not in name}
    for name, value in settings.items():
        if "." in name and value is not None:
            merged = templates.merged(
                merged, functools.reduce(lambda inner, key: {key: inner}, name.split(".")[::-1], value)
            )
    return merged


def _required_by_model(config: Mapping[str, Any]) -> dict[str, Any]:
    """Gemma 4 does not start unless a batch holds a whole video, which no request has."""
    attends_to_video = (config.get("text_config") or {}).get("use_bidirectional_attention") == "vision"
    return {"limit_mm_per_prompt": {"video": 0}} if attends_to_video else {}


def sized(
    spec: EngineOptions, changes: Mapping[str, Any], request_tokens: int, config: Mapping[str, Any]
) -> dict[str, Any]:
    return with_defaults(parse({**_required_by_model(config), **spec.set, **changes}), spec, request_tokens, config)


def with_defaults(
    given: Mapping[str, Any], spec: EngineOptions, request_tokens: int, config: Mapping[str, Any]
) -> dict[str, Any]:
    """The defaults leave room for the spec's load. The model's full context might not fit on a small GPU."""
    settings: dict[str, Any] = _DEFAULTS | {"max_model_len": context_for(request_tokens, config)}
    if pools := not spec.request_kind.streams_text:
        # No room is needed for an answer. Most pooling models are encoders, which cannot use a prefix cache.
        settings |= {"runner": "pooling", "max_model_len": context_for(request_tokens - 1, config)}
        settings["enable_prefix_caching"] = False
    settings |= given
    if "max_num_seqs" not in given:  # vLLM itself also limits it to the size of a batch.
        streams = max(streams_per_replica(spec), settings["max_num_seqs"])
        settings["max_num_seqs"] = min(streams, given.get("max_num_batched_tokens", streams))
    if "max_num_batched_tokens" not in given:
        # vLLM refuses a batch with fewer tokens than sequences or, without chunked prefill, than the longest prompt.
        longest = settings["max_model_len"] if pools or settings.get("enable_chunked_prefill") is False else 0
        settings["max_num_batched_tokens"] = max(settings["max_num_batched_tokens"], settings["max_num_seqs"], longest)
    return settings


def arguments(settings: Mapping[str, Any]) -> list[str]:
    words: list[str] = []
    merged = nested(settings)
    for name, value in settings.items():
        head, dot, keys = name.partition(".")  # What follows a dot is a key of JSON, and keeps its spelling.
        if not dot:
            words += vllm_flags.table().words(name, merged[name])
        # Otherwise it is in the merged object. As a flag of its own, it would replace that object.
        elif head not in settings and value is not None:
            words.append(f"--{head.replace('_', '-')}.{keys}={text_of(value)}")
    return words
