"""Raises InputError for settings that vLLM refuses at its start. In case of doubt, the settings pass.

`pinned` says that these checks know the vLLM that will start. Otherwise only what holds for all releases is checked.
"""

import math
from collections.abc import Mapping
from typing import Any

from labctl.core.errors import InputError
from labctl.engines.vllm import vllm_flags, vllm_settings
from labctl.engines.vllm.vllm_names import INTERDEPENDENT
from labctl.models.architecture import language_model

# Each switch, and the setting that it needs.
_NEEDS = {"enable_auto_tool_choice": "tool_call_parser", "enable_log_outputs": "enable_log_requests"}
_NOT_LOCAL = ("uds", "data_parallel_address", "data_parallel_multi_port_external_lb", "master_addr")
_SPECULATIVE_FLAGS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
_WITHOUT_A_DRAFT_MODEL = ("ngram", "ngram_gpu", "suffix", "extract_hidden_states", "dspark")
# Where configs state their context. The smallest counts, unless model_max_length is there.
_CONTEXT_KEYS = (
    "max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions",
    "max_sequence_length", "max_seq_length", "seq_len",
)  # fmt: skip
# With these kinds of rotary scaling, the stated context already includes the factor.
_SCALED_ALREADY = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")


def check_start(sized: Mapping[str, Any], pinned: bool, config: Mapping[str, Any] | None) -> None:
    """Without `config`, the settings are not checked against the model."""
    settings = vllm_settings.nested(sized)
    check_values(settings, pinned)
    check_batch(settings)
    if pinned:
        _check_speculation(settings)
        for switch, needed in _NEEDS.items():
            if settings.get(switch) and not settings.get(needed):
                raise InputError(f"{switch} needs {needed}; set that too")
    if config is not None:
        check_context(sized, config, pinned)


def check_quantization(method: object, pinned: bool) -> None:
    """Some releases before the pinned one have bitsandbytes."""
    if method in ("int4", "int8", "nf4") or (method == "bitsandbytes" and pinned):
        raise InputError(
            f"this vLLM has no quantization {method}; use an unquantized model with --set quantization=fp8, "
            "an AWQ or GPTQ model, or --engine triton"
        )


def check_values(settings: Mapping[str, Any], pinned: bool) -> None:
    """Checks each setting by itself."""
    check_quantization(settings.get("quantization"), pinned)
    if not pinned:
        return
    check_names(settings)
    vllm_flags.table().check(vllm_settings.nested(settings))
    if settings.get("headless") or settings.get("grpc"):
        raise InputError("with headless or grpc, vLLM has no HTTP server to measure; leave that setting out")


def check_stays_local(settings: Mapping[str, Any]) -> None:
    """With these, vLLM starts processes that labctl cannot stop, or listens elsewhere than on its loopback port."""
    for name, value in settings.items():
        full = vllm_flags.table().full_name(name) or name
        # Data parallel ranks meet through torch's TCP store, which listens on every address.
        is_spread = (full in ("data_parallel_size", "nnodes") and value != 1) or value == "ray"
        if value and (is_spread or full in _NOT_LOCAL):
            raise InputError(f"{name} cannot be used with --gpu local; start vLLM yourself and pass --url")


def check_names(settings: Mapping[str, Any]) -> None:
    for name in vllm_settings.nested(settings):
        full = vllm_flags.table().known_name(name)
        # vLLM would accept the prefix, but labctl would not recognise a setting that it depends on.
        if full != name and (full in vllm_settings.USED_BY_LABCTL or full.startswith(INTERDEPENDENT)):
            raise InputError(f"vLLM has no setting {name}; did you mean {full}?")


def check_batch(settings: Mapping[str, Any]) -> None:
    tokens, sequences, length = (settings[name] for name in ("max_num_batched_tokens", "max_num_seqs", "max_model_len"))
    if tokens < sequences:
        raise InputError(
            f"max_num_batched_tokens ({tokens}) must be at least max_num_seqs ({sequences}); "
            "raise the first or lower the second"
        )
    if settings.get("enable_chunked_prefill") is False and tokens < length:
        raise InputError(
            f"without chunked prefill, max_num_batched_tokens ({tokens}) must be at least max_model_len ({length}); "
            "raise it or leave it out"
        )
    if type(active := settings.get("max_num_active_seqs")) is int and active > sequences:
        raise InputError(f"max_num_active_seqs ({active}) must be at most max_num_seqs ({sequences})")


def _check_speculation(settings: Mapping[str, Any]) -> None:
    if not isinstance(given := settings.get("speculative_config"), dict):
        given = {}
    config = {key.replace("-", "_"): value for key, value in given.items() if value is not None}
    for flag, key in _SPECULATIVE_FLAGS.items():
        if settings.get(flag) is not None:
            if key in config:
                raise InputError(f"give either {flag} or speculative_config.{key}, not both")
            config[key] = settings[flag]
    if not config and settings.get("speculative_config") != {}:
        return
    method, model = str(config.get("method", "")), config.get("model")
    # The layers for multi-token prediction come with the model itself.
    if not (model or method in _WITHOUT_A_DRAFT_MODEL or "mtp" in method):
        raise InputError(
            "speculative decoding needs a draft model in speculative_config.model, "
            "or a method that has none, such as speculative_config.method=ngram"
        )
    if "num_speculative_tokens" not in config and method != "suffix" and model in (None, "ngram"):
        raise InputError("speculative decoding needs speculative_config.num_speculative_tokens")


def overridden(config: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """The model's config as vLLM will see it, or None if that is not known."""
    overrides = vllm_settings.nested(settings).get("hf_overrides") or {}
    reads_another = settings.get("hf_config_path") or settings.get("config_format") not in (None, "auto", "hf")
    if reads_another or not isinstance(overrides, dict) or (overrides and "text_config" in config):
        return None
    return {**config, **overrides}


def check_context(sized: Mapping[str, Any], config: Mapping[str, Any], pinned: bool) -> None:
    # Older releases take the rotary scaling as a flag of its own.
    seen = None if "rope_scaling" in vllm_settings.nested(sized) else overridden(config, sized)
    if seen and (length := sized["max_model_len"]) > (most := _longest_context(language_model(seen), pinned)):
        raise InputError(
            f"max_model_len ({length}) is above the model's context of {most:.0f} tokens; lower it, or extend the "
            "context with rotary scaling and max_position_embeddings in hf_overrides"
        )


def _longest_context(config: Mapping[str, Any], pinned: bool) -> float:
    stated = [config[key] for key in _CONTEXT_KEYS if isinstance(config.get(key), int | float)]
    if isinstance(own := config.get("model_max_length"), int | float) and own:
        stated = [own]
    scalings = [each for key in ("rope_scaling", "rope_parameters") if isinstance(each := config.get(key), dict)]
    scalings += [layer for each in scalings for layer in each.values() if isinstance(layer, dict)]
    # Older releases apply the factor of more kinds.
    factors = [
        each["factor"]
        for each in scalings
        if isinstance(each.get("factor"), int | float)
        and not (pinned and each.get("rope_type", each.get("type")) in _SCALED_ALREADY)
    ]
    is_scaled = pinned and "gemma3" in str(config.get("model_type"))
    return float(min(stated, default=math.inf) * (1 if is_scaled else max([1, *factors])))
