"""SGLang's settings. Those that it shares with vLLM have vLLM's names and defaults, and are translated here."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from labctl.core import notation
from labctl.core.errors import InputError
from labctl.engines.engine import ModelConfig, Settings
from labctl.engines.flag_table import FlagTable
from labctl.engines.vllm import vllm_settings
from labctl.models import lora
from labctl.spec.target import EngineOptions

FLAGS_FILE = Path(__file__).with_name("sglang_flags.json")
# From vLLM's name to SGLang's, where the value means the same.
_RENAMED = {
    "max_num_seqs": "max_running_requests",
    "max_num_batched_tokens": "chunked_prefill_size",
    "max_model_len": "context_length",
    "tensor_parallel_size": "tp_size",
    "pipeline_parallel_size": "pp_size",
    "data_parallel_size": "dp_size",
    "enable_prompt_tokens_details": "enable_cache_report",
    "hf_overrides": "json_model_override_args",
    "block_size": "page_size",
    "seed": "random_seed",
}
_VLLM_NAMES = {own: name for name, own in _RENAMED.items()}
_SWITCHES = ("enable_prefix_caching", "enable_chunked_prefill", "enforce_eager")
COMMON = {*_RENAMED, *_SWITCHES, "gpu_memory_utilization", "dtype", "quantization", "kv_cache_dtype"}
_RESERVED = ("model_path", "admin_api_key")
# The flags whose values labctl depends on. An abbreviation of one must not get past it.
USED_BY_LABCTL = (*_VLLM_NAMES, *_RESERVED, *vllm_settings.RESERVED, "mem_fraction_static", "disable_radix_cache")

# SGLang refuses a prompt that comes within 6 tokens of the context, and EAGLE keeps its drafts there too.
_SPARE_TOKENS, _SPARE_TOKENS_WITH_DRAFTS = 6, 128
# About what vLLM needs for activations and CUDA graphs: 2 GiB with the default batch.
_WORKING_MIB, _WORKING_MIB_PER_BATCH_TOKEN = 1792, 0.125
_ASSUMED_GPU_MIB = 24 * 1024


@functools.cache
def table() -> FlagTable:
    """`python -m tests.testbed.sglang` generates the file from SGLang's own parser."""
    return FlagTable.read(FLAGS_FILE, "SGLang", "sglang serve --help")


def parse(given: Mapping[str, Any]) -> dict[str, Any]:
    """SGLang's own name for a common setting becomes vLLM's, so that labctl sees it and runs can be compared."""
    settings = dict(_with_common_name(notation.key(name), value) for name, value in given.items())
    settings = vllm_settings.parse(settings)
    if reserved := settings.keys() & _RESERVED:
        raise InputError(f"--set cannot set {min(reserved)}: labctl sets it itself")
    if {"gpu_memory_utilization", "mem_fraction_static"} <= settings.keys():
        raise InputError("give either gpu_memory_utilization or mem_fraction_static, not both")
    if wrong := [name for name in _SWITCHES if not isinstance(settings.get(name, True), bool)]:
        raise InputError(f"--set {wrong[0]}: should be true or false")
    return settings


def _with_common_name(name: str, value: Any) -> tuple[str, Any]:
    if (flag := table().flags.get(name)) and flag.same_as in USED_BY_LABCTL:
        name = str(flag.same_as)
    if name == "disable_radix_cache" and isinstance(value, bool):
        return "enable_prefix_caching", not value
    if name == "chunked_prefill_size" and value == -1:
        return "enable_chunked_prefill", False
    return _VLLM_NAMES.get(name, name), value


def sized(spec: EngineOptions, changes: Settings, request_tokens: int, config: ModelConfig) -> dict[str, Any]:
    """SGLang would choose the size of a batch, its CUDA graphs and its memory by the GPU. These defaults do not."""
    given = parse({**spec.set, **changes})
    spare_tokens = _SPARE_TOKENS_WITH_DRAFTS if given.get("speculative_algorithm") else _SPARE_TOKENS
    settings = vllm_settings.with_defaults(given, spec, request_tokens + spare_tokens, config)
    if "mem_fraction_static" in given:
        del settings["gpu_memory_utilization"]
    return settings


def translated(settings: Settings, gpu_mib: float | None = None) -> dict[str, Any]:
    """The settings under SGLang's names. `gpu_mib` is the memory of one GPU, if that is known."""
    flags = {_RENAMED.get(name, name): value for name, value in vllm_settings.nested(settings).items()}
    if flags.pop("enable_prefix_caching", True) is False:
        flags["disable_radix_cache"] = True
    if flags.pop("enable_chunked_prefill", True) is False:
        flags = {"max_prefill_tokens": flags.get("chunked_prefill_size")} | flags | {"chunked_prefill_size": -1}
    if flags.pop("enforce_eager", False):
        flags |= {"disable_decode_cuda_graph": True, "disable_prefill_cuda_graph": True}
    if flags.get("kv_cache_dtype") == "fp8":
        flags["kv_cache_dtype"] = "fp8_e4m3"
    if share := flags.pop("gpu_memory_utilization", None):
        # vLLM's share includes its working memory. SGLang's covers only the weights and the KV cache.
        working_mib = _WORKING_MIB + _WORKING_MIB_PER_BATCH_TOKEN * settings.get("max_num_batched_tokens", 0)
        flags["mem_fraction_static"] = max(0.01, round(share - working_mib / (gpu_mib or _ASSUMED_GPU_MIB), 3))
    return flags


def arguments(spec: EngineOptions, folders: lora.ModelFolders, settings: Settings, gpu_mib: float | None) -> list[str]:
    """What follows `sglang serve`, without the model's path and the address."""
    flags = {"served_model_name": spec.model[0], "enable_metrics": True, **translated(settings, gpu_mib)}
    if folders.tokenizer != folders.base:
        flags["tokenizer_path"] = folders.tokenizer
    if spec.trusts_remote_code:
        flags["trust_remote_code"] = True
    return [word for name, value in flags.items() for word in table().words(name, value)]
