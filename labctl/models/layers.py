"""The attention of one layer: its matrices, and what it keeps for a request. The sizes are those of vLLM."""

from typing import Literal, NamedTuple

from labctl.models.config_fields import ConfigFields, not_modelled

_KINDS_WITH_A_CACHE = (
    None,
    "full_attention",
    "sliding_attention",
    "chunked_attention",
    "indexed_attention",
    "deepseek_sparse_attention",
)

Role = Literal["dense", "expert", "router", "embedding", "head", "encoder"]


class Matrix(NamedTuple):
    # As a checkpoint names it, because quantization configs select by name.
    name: str
    parameters: int
    role: Role = "dense"
    # The most GPUs among which tensor parallelism divides it. Further GPUs hold copies.
    max_split: int | None = None


class Attention(NamedTuple):
    """A layer that keeps keys and values for each token."""

    heads: int
    # 1 with latent attention, where every GPU holds the entire KV cache.
    kv_heads: int
    # How many values a token adds to the cache.
    kv_values: int
    # The multiplications of one head for a pair of tokens, in a prompt and while decoding.
    prefill_products: int
    decode_products: int
    # How many tokens it keeps. None means all.
    window: int | None = None
    # Sparse attention reads only this many tokens, which it chooses by an index with these bytes for each token.
    top_tokens: int | None = None
    index_bytes: int = 0


class LinearAttention(NamedTuple):
    """A layer that keeps a state of fixed size for each request."""

    state_bytes: int


def attention_of(fields: ConfigFields, layer: int, hidden: int) -> tuple[list[Matrix], Attention | LinearAttention]:
    kind = fields.of_layer("layer_types", layer)
    if (interval := fields.number("full_attention_interval", default=0)) and not kind:
        kind = "linear_attention" if (layer + 1) % interval else "full_attention"
    if kind == "linear_attention" and fields.model_type.startswith("qwen3"):
        return _gated_delta_net(fields, hidden)
    if kind not in _KINDS_WITH_A_CACHE:
        raise not_modelled(f"layers of the type {kind}")
    if fields.of_layer("attn_type_list", layer) == 0:  # MiniMax writes 1 for full attention.
        raise not_modelled("linear attention in attn_type_list")
    heads = fields.number("num_attention_heads", "n_head", "n_heads")
    if fields.get("kv_lora_rank"):
        return _latent_attention(fields, layer, hidden, heads)

    size = fields.number("head_dim", default=hidden // heads)
    kv_heads = fields.number("num_key_value_heads", "num_kv_heads", default=heads)
    if fields.get("multi_query") and not fields.get("new_decoder_architecture"):
        kv_heads = 1
    if kind == "full_attention" and fields.model_type == "gemma4_text":
        size = fields.number("global_head_dim", default=size)
        if fields.get("attention_k_eq_v"):  # vLLM still keeps both keys and values.
            kv_heads = fields.number("num_global_key_value_heads", default=kv_heads)
    matrices = [
        Matrix("self_attn.q_proj", hidden * heads * size * (2 if fields.get("attn_output_gate") else 1)),
        Matrix("self_attn.k_proj", hidden * kv_heads * size, max_split=kv_heads),
        Matrix("self_attn.v_proj", hidden * kv_heads * size, max_split=kv_heads),
        Matrix("self_attn.o_proj", hidden * heads * size),
    ]
    return matrices, Attention(heads, kv_heads, 2 * kv_heads * size, 2 * size, 2 * size, _window(fields, layer, kind))


def _window(fields: ConfigFields, layer: int, kind: str | None) -> int | None:
    if fields.model_type == "llama4_text":  # Every fourth layer sees all tokens, and the others one chunk.
        chunk = fields.number("attention_chunk_size", default=8192)
        return chunk if kind == "chunked_attention" or (not kind and (layer + 1) % 4) else None
    window, full_every = fields.get("sliding_window", "sliding_window_size"), fields.get("sliding_window_pattern")
    full_layers = fields.number("max_window_layers", default=0)
    if fields.is_false("use_sliding_window") or type(window) is not int or window < 1:
        return None
    if kind:
        return window if kind == "sliding_attention" else None
    return None if layer < full_layers or (full_every and (layer + 1) % full_every == 0) else window


def _latent_attention(fields: ConfigFields, layer: int, hidden: int, heads: int) -> tuple[list[Matrix], Attention]:
    latent, rank = fields.number("kv_lora_rank"), fields.number("q_lora_rank", default=0)
    rotary, plain, value = (fields.number(f"{part}_head_dim") for part in ("qk_rope", "qk_nope", "v"))
    fields.get("head_dim", "qk_head_dim", "num_key_value_heads")  # These repeat the sizes above.
    matrices = [
        Matrix("self_attn.q_a_proj", hidden * rank, max_split=1),
        Matrix("self_attn.q_b_proj" if rank else "self_attn.q_proj", (rank or hidden) * heads * (rotary + plain)),
        Matrix("self_attn.kv_a_proj_with_mqa", hidden * (latent + rotary), max_split=1),
        Matrix("self_attn.kv_b_proj", latent * heads * (plain + value)),
        Matrix("self_attn.o_proj", heads * value * hidden),
    ]
    attention = Attention(heads, 1, latent + rotary, rotary + plain + value, 2 * latent + rotary)
    if not (top_tokens := fields.number("index_topk", default=0)):
        return matrices, attention
    size, index_heads = fields.number("index_head_dim"), fields.number("index_n_heads")
    fields.get("indexer_types")  # vLLM derives the same from the next two fields.
    every, offset = fields.number("index_topk_freq", default=1), fields.number("index_skip_topk_offset", default=2)
    if max(layer - offset + 1, 0) % every:  # It uses the choice of an earlier layer.
        return matrices, attention._replace(top_tokens=top_tokens)
    matrices.append(Matrix("self_attn.indexer.wq_b", rank * index_heads * size, max_split=1))
    matrices.append(Matrix("self_attn.indexer.wk", hidden * (size + index_heads), max_split=1))
    # The index is in FP8, with a 4-byte scale for every 128 values.
    return matrices, attention._replace(top_tokens=top_tokens, index_bytes=size + size // 128 * 4)


def _gated_delta_net(fields: ConfigFields, hidden: int) -> tuple[list[Matrix], LinearAttention]:
    key_size, value_heads = fields.number("linear_key_head_dim"), fields.number("linear_num_value_heads")
    keys = key_size * fields.number("linear_num_key_heads")
    values = value_heads * fields.number("linear_value_head_dim")
    is_fused = fields.model_type == "qwen3_next"
    matrices = [
        Matrix("linear_attn.in_proj_qkvz" if is_fused else "linear_attn.in_proj_qkv", hidden * (2 * keys + values)),
        Matrix("linear_attn.in_proj_qkvz" if is_fused else "linear_attn.in_proj_z", hidden * values),
        Matrix("linear_attn.in_proj_ba" if is_fused else "linear_attn.in_proj_a", hidden * value_heads),
        Matrix("linear_attn.in_proj_ba" if is_fused else "linear_attn.in_proj_b", hidden * value_heads),
        Matrix("linear_attn.out_proj", hidden * values),
    ]
    convolution_bytes = 2 * (2 * keys + values) * (fields.number("linear_conv_kernel_dim") - 1)
    value_bytes = 4 if fields.get("mamba_ssm_dtype") == "float32" else 2
    return matrices, LinearAttention(convolution_bytes + value_bytes * values * key_size)
