"""Writes a Llama-architecture safetensors model as GGUF, one tensor at a time and with no torch."""

import contextlib
import json
import math
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  Importing it teaches numpy bfloat16.
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from labctl.core.errors import InputError
from labctl.engines.llamacpp.gguf_weights import WHAT_TO_PASS, read_config
from labctl.files.atomic import replacing

_Type = gguf.GGMLQuantizationType
# Two norms, four matrices of attention and three of the feed-forward network.
_TENSORS_PER_LAYER = 9


def convert(folder: Path, target: Path, quantization: str) -> None:
    """`quantization` is the type of the matrices: f16, q8_0 or q4_0."""
    try:
        config = read_config(folder)
        config.setdefault("num_key_value_heads", config["num_attention_heads"])
        config["head_dim"] = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        with replacing(target) as temporary:
            writer = gguf.GGUFWriter(temporary, "llama")
            with contextlib.closing(writer):
                writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quantization.upper()}"])
                _add_shape(writer, config)
                _add_vocabulary(writer, folder, config["vocab_size"])
                _write_tensors(writer, folder, config, gguf.GGMLQuantizationType[quantization.upper()])
    except (KeyError, ValueError, SafetensorError) as error:
        raise InputError(f"cannot convert {folder} ({type(error).__name__}: {error}); {WHAT_TO_PASS}") from error


def _add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope"]["rope_theta"])
    if config["rope"]["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config["rope"]["factor"])


def _add_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    if tokenizer["model"].get("type", "BPE") != "BPE":
        raise ValueError(f"its tokenizer is {tokenizer['model']['type']}, not BPE")
    sentencepiece = bool(tokenizer["model"].get("byte_fallback"))
    entries = [(f"[PAD{index}]", gguf.TokenType.UNUSED) for index in range(size)]
    for text, index in tokenizer["model"]["vocab"].items():
        is_byte = sentencepiece and len(text) == 6 and text.startswith("<0x")
        entries[index] = text, gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        if added["id"] >= size:
            raise ValueError(f"its tokenizer has more than the model's {size} tokens")
        entries[added["id"]] = (
            added["content"],
            (gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED),
        )
    writer.add_tokenizer_model("llama" if sentencepiece else "gpt2")
    writer.add_tokenizer_pre("default" if sentencepiece else _splitting_rule(tokenizer))
    writer.add_token_list([text for text, _ in entries])
    writer.add_token_types([kind for _, kind in entries])
    if sentencepiece:  # It merges by score, and lists its pieces from the highest down.
        writer.add_token_scores([-float(index) for index in range(size)])
    gguf.SpecialVocab(folder, load_merges=not sentencepiece, n_vocab=size).add_to_gguf(writer, quiet=True)


def _splitting_rule(tokenizer: dict[str, Any]) -> str:
    """llama.cpp's name for the way that text is cut into words before merging."""
    splitter = tokenizer["pre_tokenizer"] or {}
    steps = splitter.get("pretokenizers", [splitter])
    kinds = [step.get("type") for step in steps]
    if kinds == ["ByteLevel"]:
        return "gpt-2"
    if kinds == ["Digits", "ByteLevel"]:
        return "smollm"
    if kinds == ["Split", "ByteLevel"] and r"\p{L}+|\p{N}{1,3}|" in steps[0]["pattern"].get("Regex", ""):
        return "llama-bpe"
    raise ValueError("its tokenizer splits text in a way that labctl does not know")


def _write_tensors(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any], matrix_type: _Type) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    # The header lists every tensor before any data, so the shapes are read first and the values after.
    listed = []
    for path in sorted(folder.glob("model*.safetensors")):
        file = safe_open(path, "numpy")
        for source in file.keys():  # noqa: SIM118  It is not a dict.
            if source.endswith("rotary_emb.inv_freq"):
                continue
            if not (name := names.get_name(source, try_suffixes=(".weight", ".bias"))):
                raise ValueError(f"it has a tensor that Llama models do not have: {source}")
            shape = file.get_slice(source).get_shape()
            fits = shape[-1] % gguf.GGML_QUANT_SIZES[matrix_type][0] == 0
            kind = _Type.F32 if len(shape) == 1 else matrix_type if fits else _Type.F16
            in_bytes = gguf.quant_shape_to_byte_shape(shape, kind)
            writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), math.prod(in_bytes), kind)
            listed.append((file, source, name, kind))
    if len(listed) < _TENSORS_PER_LAYER * config["num_hidden_layers"] + 2:
        raise ValueError("some of its safetensors files are missing")
    divisors = _llama3_divisors(config) if config["rope"]["rope_type"] == "llama3" else None
    if divisors is not None:
        writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for file, source, name, kind in listed:
        values = file.get_tensor(source).astype(np.float32)
        if ".attn_q." in name or ".attn_k." in name:
            # transformers pairs the two halves of a head for the rotation, and llama.cpp pairs neighbouring rows.
            values = (
                values.reshape(-1, 2, config["head_dim"] // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
            )
        writer.write_tensor_data(gguf.quantize(values, kind))
    if divisors is not None:
        writer.write_tensor_data(divisors)


def _llama3_divisors(config: dict[str, Any]) -> NDArray[np.float32]:
    """Llama 3.1 divides its low rotary frequencies by `factor`, keeps the high ones, and blends those between."""
    rope, size = config["rope"], config["head_dim"]
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, size, 2) / size)
    waves = rope["original_max_position_embeddings"] / wavelengths
    kept = np.clip((waves - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return np.asarray(1 / ((1 - kept) / rope["factor"] + kept), dtype=np.float32)
