"""What vLLM refuses at its start. Where vLLM's answer cannot be told for certain, the settings pass."""

import math
from collections.abc import Mapping
from typing import Any

from labctl.core.errors import InputError
from labctl.engines.vllm import vllm_flags, vllm_settings
from labctl.models.architecture import language_model

# The beginnings of the names of the settings that are checked against others, or against the model.
INTERDEPENDENT = (
    "max_num_", "max_model_len", "enable_chunked_prefill", "disable_chunked_prefill", "long_prefill_token_threshold",
    "spec", "hf_", "config_format", "enable_auto_tool_choice", "tool_call_parser", "enable_log_",
)  # fmt: skip
# Each switch, and the setting that it needs.
_NEEDS = {"enable_auto_tool_choice": "tool_call_parser", "enable_log_outputs": "enable_log_requests"}
_SPECULATIVE_FLAGS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
_WITHOUT_A_DRAFT_MODEL = ("ngram", "ngram_gpu", "suffix", "extract_hidden_states", "dspark")
# Where configs state their context. The smallest counts, unless model_max_length is there.
_CONTEXT_KEYS = (
    "max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions",
    "max_sequence_length", "max_seq_length", "seq_len",
)  # fmt: skip
# With these kinds of rotary scaling, the stated context already includes the factor.
_SCALED_ALREADY = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")


def check(sized: Mapping[str, Any], is_pinned: bool) -> None:
    """Raises InputError. Of another vLLM than the pinned one, only what holds for every release is checked."""
    settings = vllm_settings.nested(sized)
    check_values(settings, is_pinned)
    _check_batch(settings)
    if is_pinned:
        _check_speculation(settings)
        for switch, needed in _NEEDS.items():
            if settings.get(switch) and not settings.get(needed):
                raise InputError(f"{switch} needs {needed}; set that too")


def check_values(settings: Mapping[str, Any], is_pinned: bool) -> None:
    """Each setting by itself."""
    vllm_settings.check_quantization(settings.get("quantization"), is_pinned)
    if not is_pinned:
        return
    check_names(settings)
    vllm_flags.check(vllm_settings.nested(settings))
    if settings.get("headless") or settings.get("grpc"):
        raise InputError("with headless or grpc, vLLM has no HTTP server to measure; leave that setting out")


def check_names(settings: Mapping[str, Any]) -> None:
    for name in vllm_settings.nested(settings):
        whole = vllm_flags.known_name(name)
        # vLLM would take the short form, but labctl would not see that it is a setting that it depends on.
        if whole != name and (whole in vllm_settings.READ or whole.startswith(INTERDEPENDENT)):
            raise InputError(f"vLLM has no setting {name}; did you mean {whole}?")


def _check_batch(settings: Mapping[str, Any]) -> None:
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
    """The model's config as vLLM will see it, or None if that cannot be told."""
    overrides = vllm_settings.nested(settings).get("hf_overrides") or {}
    reads_another = settings.get("hf_config_path") or settings.get("config_format") not in (None, "auto", "hf")
    if reads_another or not isinstance(overrides, dict) or (overrides and "text_config" in config):
        return None
    return {**config, **overrides}


def check_context(sized: Mapping[str, Any], config: Mapping[str, Any], is_pinned: bool) -> None:
    # Older releases take the rotary scaling as a flag of its own.
    seen = None if "rope_scaling" in vllm_settings.nested(sized) else overridden(config, sized)
    if seen and (length := sized["max_model_len"]) > (most := _longest_context(language_model(seen), is_pinned)):
        raise InputError(
            f"max_model_len ({length}) is above the model's context of {most:.0f} tokens; lower it, or extend the "
            "context with rotary scaling and max_position_embeddings in hf_overrides"
        )


def _longest_context(config: Mapping[str, Any], is_pinned: bool) -> float:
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
        and not (is_pinned and each.get("rope_type", each.get("type")) in _SCALED_ALREADY)
    ]
    is_scaled = is_pinned and "gemma3" in str(config.get("model_type"))
    return float(min(stated, default=math.inf) * (1 if is_scaled else max([1, *factors])))
