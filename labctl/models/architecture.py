"""Computes a model's size from its config.json, and from the size of its weight files where that is known."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from labctl.core.errors import InputError
from labctl.models.config_fields import ConfigFields, not_modelled
from labctl.models.feed_forward import FeedForward
from labctl.models.layers import Attention, LinearAttention, Matrix, Role, attention_of
from labctl.models.quantization import StoredQuantization, WeightFormat

# Defaults of transformers that the published configs of these model types leave out.
_IMPLICIT_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma3_text": {
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "vocab_size": 262_208,
        "max_position_embeddings": 131_072, "sliding_window_pattern": 6, "tie_word_embeddings": True,
    },
    "gemma2": {"sliding_window_pattern": 2, "tie_word_embeddings": True},
    "gemma": {"tie_word_embeddings": True},
    "gpt2": {"tie_word_embeddings": True},
    "qwen3_next": {"attn_output_gate": True},
    "qwen3_5_text": {"attn_output_gate": True},
    "qwen3_5_moe_text": {"attn_output_gate": True},
}  # fmt: skip
_MAX_LAYERS = 1000
_GATED_ENCODERS = ("pixtral", "gemma4_vision", "qwen2_5_vl")


class Weights(NamedTuple):
    """Matrices that are alike in what memory and speed depend on."""

    role: Role
    # None if they are not quantised.
    stored_as: WeightFormat | None
    max_split: int | None


@dataclass(frozen=True)
class ModelShape:
    layers: int
    hidden: int
    heads: int
    vocabulary: int
    context_tokens: int | None
    # The parameters of each kind of weights, and the number of layers with each kind of attention.
    weights: Mapping[Weights, int]
    attention: Mapping[Attention, int]
    linear_attention: Mapping[LinearAttention, int]
    mlp_width: int
    expert_layers: int
    experts: int
    chosen_experts: int
    expert_width: int
    # The quantization of the stored weights. Empty if there is none.
    quantization: str
    has_fp8_cache: bool
    # The size of the weights by their files, relative to their size by the config.
    size_correction: float

    @property
    def parameters(self) -> int:
        """Those of the language model, without an encoder of images or sound."""
        return sum(count for kind, count in self.weights.items() if kind.role != "encoder")


def language_model(full_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config of the language model alone. A multimodal model nests it under `text_config`."""
    config = {**full_config, **(inner if isinstance(inner := full_config.get("text_config"), dict) else {})}
    return _IMPLICIT_DEFAULTS.get(str(config.get("model_type")), {}) | config


def context_of(full_config: Mapping[str, Any]) -> int | None:
    config = language_model(full_config)
    tokens = config.get("max_position_embeddings") or config.get("n_positions")
    return tokens if type(tokens) is int and tokens > 0 else None


def shape_of(full_config: Mapping[str, Any], stored_bytes: int | None = None) -> ModelShape:
    """`stored_bytes` is the size of the model's safetensors files. Raises InputError for what is not modelled."""
    fields = ConfigFields(config := language_model(full_config))
    hidden = fields.number("hidden_size", "n_embd", "n_embed", "d_model")
    # These replace the usual layers, so they are named before a usual field is missed.
    for name in ("is_encoder_decoder", "hybrid_override_pattern", "layers_block_type", "block_configs"):
        if config.get(name):
            raise not_modelled(name)
    if (layers := fields.number("num_hidden_layers", "n_layer", "n_layers")) > _MAX_LAYERS:
        raise InputError("its config.json gives no usable num_hidden_layers")
    vocabulary, is_tied = fields.number("vocab_size", default=0), bool(config.get("tie_word_embeddings"))
    matrices = [Matrix("lm_head", vocabulary * hidden, "head")]
    if not is_tied:
        matrices.append(Matrix("embed_tokens", vocabulary * hidden, "embedding"))
    feed_forward, attentions = FeedForward(fields, hidden), list[Attention | LinearAttention]()
    for layer in range(layers):
        own, attention = attention_of(fields, layer, hidden)
        attentions.append(attention)
        matrices += [each._replace(name=f"layers.{layer}.{each.name}") for each in own + feed_forward.matrices(layer)]
    fields.get("vocab_size_per_layer_input")  # It has no effect without hidden_size_per_layer_input, which is refused.
    if fields.number("word_embed_proj_dim", default=hidden) != hidden:
        raise not_modelled("word_embed_proj_dim")
    fields.refuse_unread(full_config.get("text_config") or full_config)

    quantization = StoredQuantization(config.get("quantization_config") or {})
    weights = Counter[Weights]()
    for matrix in matrices:
        weights[Weights(matrix.role, quantization.format_of(matrix), matrix.max_split)] += matrix.parameters
    encoder, unknown_encoder = _encoder_parameters(full_config, hidden)
    weights[Weights("encoder", None, None)] = encoder
    size_correction = 1.0
    if stored_bytes:
        size_correction = _fit_to_files(weights, stored_bytes, config, layers, bool(unknown_encoder))
    elif unknown := unknown_encoder or quantization.unknown_selection(matrices):
        raise InputError(f"{not_modelled(unknown)} without the model's safetensors files or their index")
    return ModelShape(
        layers=layers,
        hidden=hidden,
        heads=fields.number("num_attention_heads", "n_head", "n_heads"),
        vocabulary=vocabulary,
        context_tokens=context_of(full_config),
        weights=weights,
        attention=Counter(each for each in attentions if isinstance(each, Attention)),
        linear_attention=Counter(each for each in attentions if isinstance(each, LinearAttention)),
        mlp_width=feed_forward.width,
        expert_layers=sum(matrix.role == "router" for matrix in matrices),
        experts=feed_forward.experts,
        chosen_experts=feed_forward.chosen_experts,
        expert_width=feed_forward.expert_width,
        quantization=quantization.method,
        has_fp8_cache=quantization.has_fp8_cache,
        size_correction=size_correction,
    )


def _encoder_parameters(full_config: Mapping[str, Any], text_hidden: int) -> tuple[int, str | None]:
    """Those of a vision transformer and its projection, and the field of an encoder whose size is not known."""
    if full_config.get("audio_config"):
        return 0, "audio_config"
    if not (vision := full_config.get("vision_config")):
        return 0, None
    fields = ConfigFields(vision)
    try:
        hidden = fields.number("embed_dim", "vt_hidden_size", "hidden_size")
        layers = fields.number("depth", "vt_num_hidden_layers", "num_hidden_layers")
        width = fields.number("vt_intermediate_size", "intermediate_size", default=4 * hidden)
    except InputError:
        return 0, "vision_config"
    is_gated = fields.model_type in _GATED_ENCODERS or full_config.get("model_type") in _GATED_ENCODERS
    merged = hidden * fields.number("spatial_merge_size", default=1) ** 2
    projections = 1 + len(fields.get("deepstack_visual_indexes") or ())
    layer = hidden * (4 * hidden + (3 if is_gated else 2) * width)
    return layers * layer + projections * merged * (merged + text_hidden), None


def _fit_to_files(
    weights: Counter[Weights], stored_bytes: float, config: Mapping[str, Any], layers: int, has_unknown_encoder: bool
) -> float:
    """Returns the size correction. What the files hold for an encoder of unknown size is added to `weights`."""
    sizes = {kind: count * (kind.stored_as.bits / 8 if kind.stored_as else 2) for kind, count in weights.items()}
    expected = sum(sizes.values())
    if not config.get("quantization_config") and stored_bytes > 1.9 * expected:
        stored_bytes /= 2  # The files hold 32-bit weights, which vLLM loads in 16 bits.
    if has_unknown_encoder:
        weights[Weights("encoder", None, None)] += int(max(0, stored_bytes - expected) / 2)
        return min(1, stored_bytes / expected)
    # The files may also hold what vLLM does not load: a copy of tied embeddings, and layers for speculative decoding.
    fields = ConfigFields(config)
    head = sum(count * 2 for kind, count in weights.items() if kind.role == "head")
    layer = sum(count * 2 for kind, count in weights.items() if kind.role in ("dense", "expert")) / layers
    draft_layers = fields.number("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules", default=0)
    not_loaded = (head if config.get("tie_word_embeddings") else 0) + draft_layers * (1.1 * layer + 2 * head)
    return max(min(stored_bytes, expected), stored_bytes - not_loaded) / expected
