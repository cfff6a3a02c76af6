"""Computes a model's size from its config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from labctl.core.errors import InputError

# Four-bit formats keep a scale for each small group of weights.
_FOUR_BITS = 4.25
_BITS = {"fp8": 8, "int8": 8, "q8_0": 8.5, "w8a8": 8, "fp4": 4.5, "q4_0": 4.5}
_FOUR_BIT_METHODS = ("awq", "gptq", "int4", "nf4", "bitsandbytes", "w4a16")
# The feed-forward layers of these model types have two matrices instead of the usual three.
_UNGATED = ("gpt2", "gptj", "gpt_neox", "gpt_bigcode", "opt", "bloom", "falcon", "mpt", "phi", "starcoder2", "nemotron")
# Defaults of transformers that the published configs of these model types leave out.
_IMPLICIT_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma3_text": {
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "vocab_size": 262_208,
        "max_position_embeddings": 131_072, "sliding_window_pattern": 6, "tie_word_embeddings": True,
    },
    "gemma2": {"sliding_window_pattern": 2, "tie_word_embeddings": True},
    "gemma": {"tie_word_embeddings": True},
    "gpt2": {"tie_word_embeddings": True},
}  # fmt: skip


@dataclass(frozen=True)
class ModelShape:
    """The dimensions of a model. `dense` and `experts` are numbers of parameters, summed over all layers."""

    layers: int
    hidden: int
    heads: int
    head_size: int
    # None with latent attention, where every GPU holds the entire KV cache.
    kv_heads: int | None
    # How many values a token adds to one layer's KV cache, and how many tokens each layer keeps (None means all).
    kv_numbers: int
    windows: tuple[int | None, ...]
    dense: int
    experts: int
    # The share of the experts that one token passes through.
    active_share: float
    vocabulary: int
    tied: bool
    context_tokens: int | None
    # The quantization of the stored weights. Empty if there is none.
    quantization: str

    @property
    def parameters(self) -> int:
        return self.dense + self.experts + self.vocabulary * self.hidden * (1 if self.tied else 2)


def bits_of(quantization: str) -> float:
    """Returns the bits per weight. The name comes from vLLM or a checkpoint, such as awq_marlin or modelopt_fp4."""
    name = quantization.lower()
    if name in ("", "f16", "none"):
        return 16
    if known := next((bits for part, bits in _BITS.items() if part in name), None):
        return known
    if any(method in name for method in _FOUR_BIT_METHODS):
        return _FOUR_BITS
    raise InputError(f"labctl does not know the size of weights with the quantization {quantization}")


def language_model(full_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config of the language model alone. A multimodal model nests it under `text_config`."""
    config = {**full_config, **(inner if isinstance(inner := full_config.get("text_config"), dict) else {})}
    return _IMPLICIT_DEFAULTS.get(str(config.get("model_type")), {}) | config


def context_of(full_config: Mapping[str, Any]) -> int | None:
    config = language_model(full_config)
    tokens = config.get("max_position_embeddings") or config.get("n_positions")
    return tokens if type(tokens) is int and tokens > 0 else None


def shape_of(full_config: Mapping[str, Any]) -> ModelShape:
    config = language_model(full_config)

    def number(*names: str, default: int | None = None) -> int:
        value = next((config[name] for name in names if config.get(name)), default)
        if type(value) is not int or not 0 <= value < 10**8:
            raise InputError(f"its config.json gives no usable {names[0]}")
        return value

    hidden, layers = number("hidden_size", "n_embd", "d_model"), number("num_hidden_layers", "n_layer", "n_layers")
    heads = number("num_attention_heads", "n_head", "n_heads")
    if (
        layers > 10_000
        or config.get("is_encoder_decoder")
        or config.keys() & {"hybrid_override_pattern", "block_configs"}
    ):
        raise InputError(f"labctl cannot estimate the architecture {config.get('model_type')}")
    head_size = number("head_dim", default=hidden // heads)
    kv_heads = 1 if config.get("multi_query") else number("num_key_value_heads", "num_kv_heads", default=heads)
    attention, kv_numbers = 2 * hidden * head_size * (heads + kv_heads), 2 * kv_heads * head_size
    if latent := number("kv_lora_rank", default=0):
        rotary, plain, value = (number(f"{part}_head_dim") for part in ("qk_rope", "qk_nope", "v"))
        rank, head_size, kv_numbers = number("q_lora_rank", default=0), rotary + plain, latent + rotary
        attention = rank * (hidden + heads * head_size) if rank else hidden * heads * head_size
        attention += hidden * kv_numbers + latent * heads * (plain + value) + heads * value * hidden

    per_width = hidden * (2 if config.get("model_type") in _UNGATED else 3)
    width = number("intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
    experts = number("num_local_experts", "num_experts", "n_routed_experts", default=0)
    expert_width = number("moe_intermediate_size", "expert_intermediate_size", default=width)
    sparse = (layers - number("first_k_dense_replace", default=0)) // number("interleave_moe_layer_step", default=1)
    sparse = sparse if experts else 0
    shared = number("shared_expert_intermediate_size", default=expert_width * number("n_shared_experts", default=0))
    if config.get("model_type") in ("llama4_text", "gemma4_text"):  # These have a dense MLP as well as experts.
        shared, width = width, number("intermediate_size_mlp", default=width)
    return ModelShape(
        layers=layers,
        hidden=hidden,
        heads=heads,
        head_size=head_size,
        kv_heads=None if latent else kv_heads,
        kv_numbers=kv_numbers,
        windows=_windows(config, layers),
        dense=layers * attention + per_width * ((layers - sparse) * width + sparse * shared),
        experts=per_width * sparse * experts * expert_width,
        active_share=number("num_experts_per_tok", "experts_per_token", "top_k_experts") / experts if experts else 0,
        vocabulary=number("vocab_size", default=0),
        tied=bool(config.get("tie_word_embeddings")),
        context_tokens=context_of(full_config),
        quantization=_quantization(config.get("quantization_config") or {}),
    )


def _windows(config: Mapping[str, Any], layers: int) -> tuple[int | None, ...]:
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    window = window if type(window) is int and window > 0 else None
    if kinds := config.get("layer_types"):
        tokens_kept: dict[str, int | None] = {"sliding_attention": window, "linear_attention": 0}
        return tuple(map(tokens_kept.get, kinds))
    full_every = config.get("sliding_window_pattern")
    return tuple(None if full_every and (layer + 1) % full_every == 0 else window for layer in range(layers))


def _quantization(stored: Mapping[str, Any]) -> str:
    if not stored:
        return ""
    groups: list[Any] = list((stored.get("config_groups") or {}).values())
    weights: Any = (groups and groups[0].get("weights")) or {}
    if bits := stored.get("bits") or weights.get("num_bits") or (8 if stored.get("load_in_8bit") else 0):
        return f"{'fp' if weights.get('type') == 'float' else 'int'}{bits}"
    method = str(stored.get("quant_algo") or stored.get("quant_method") or "bitsandbytes")
    return "int4" if method == "mxfp4" else method  # Most GPUs compute it in 16 bits.
