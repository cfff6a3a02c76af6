"""The flags that give vLLM a model and its adapter, and the models that it cannot load."""

import json
import math
from pathlib import Path
from typing import Any

from labctl.core.errors import InputError
from labctl.engines.engine import Settings
from labctl.engines.vllm import vllm_checks
from labctl.models import hub, lora
from labctl.models.architecture import language_model
from labctl.spec.target import EngineOptions

_UNSUPPORTED_PEFT_OPTIONS = (
    "modules_to_save", "trainable_token_indices", "use_dora", "bias", "lora_bias", "alora_invocation_tokens",
    "layer_replication", "use_qalora", "use_bdlora",
)  # fmt: skip
# Other ways to initialise an adapter, such as PiSSA, also change the base model's weights.
_SUPPORTED_INITIALISATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "lora_ga")
# The values of --max-lora-rank that vLLM accepts.
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def check(spec: EngineOptions, folders: lora.ModelFolders, pinned: bool) -> None:
    """Raises InputError for an adapter or a quantized checkpoint that vLLM cannot load."""
    adapter_settings(spec, folders)
    quantization = hub.config_in(Path(folders.base)).get("quantization_config") or {}
    vllm_checks.check_quantization(quantization.get("quant_method"), pinned)


def flags(spec: EngineOptions, folders: lora.ModelFolders, settings: Settings) -> dict[str, Any]:
    """The settings, and with them those that describe the model."""
    remote_code = {"trust_remote_code": True} if spec.trusts_remote_code else {}
    return {"served_model_name": spec.model[0], **settings, **adapter_settings(spec, folders), **remote_code}


def adapter_settings(spec: EngineOptions, folders: lora.ModelFolders) -> dict[str, Any]:
    """The adapter gets the model's name, so that no request can reach the base model by mistake."""
    tokenizer = {"tokenizer": folders.tokenizer} if folders.tokenizer != folders.base else {}
    if not folders.adapter:
        return tokenizer
    config = lora.config_of(Path(folders.adapter))
    rank = max([config.get("r") or 8, *(config.get("rank_pattern") or {}).values()])
    unsupported = [name for name in _UNSUPPORTED_PEFT_OPTIONS if config.get(name) not in (None, False, [], "none")]
    if rank > _RANKS[-1]:
        unsupported.append(f"a rank over {_RANKS[-1]}")
    if _has_new_tokens(folders):
        unsupported.append("new tokens")
    if (initialisation := str(config.get("init_lora_weights", True)).lower()) not in _SUPPORTED_INITIALISATIONS:
        unsupported.append(f"init_lora_weights {initialisation}")
    if unsupported:
        raise InputError(
            f"vLLM cannot load an adapter with {unsupported[0]}; merge it into its base model, or pass --engine triton"
        )
    return tokenizer | {
        "served_model_name": "labctl-base",
        "enable_lora": True,
        "max_lora_rank": next(each for each in _RANKS if each >= rank),
        "lora_modules": [{"name": spec.model[0], "path": folders.adapter}],
    }


def _has_new_tokens(folders: lora.ModelFolders) -> bool:
    """vLLM silently ignores the embeddings that are saved with an adapter."""
    config, tokenizer = hub.config_in(Path(folders.base)), Path(folders.tokenizer, "tokenizer.json")
    added = json.loads(tokenizer.read_bytes()).get("added_tokens", []) if tokenizer.exists() else []
    return any(each["id"] >= language_model(config).get("vocab_size", math.inf) for each in added)
