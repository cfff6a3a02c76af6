"""Loads a model, its adapter and its tokenizer, as the parameters in config.pbtxt say."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers


def load(parameters: Mapping[str, str]) -> tuple[Any, Any]:
    try:
        return _load(parameters)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise ValueError(
            "this model comes with Python code of its own; read it, then pass --trust-remote-code"
        ) from None


def _load(parameters: Mapping[str, str]) -> tuple[Any, Any]:
    base, on_gpu = parameters["base_model_path"], torch.cuda.is_available()
    adapter = parameters["adapter_model_path"] if parameters.get("is_adapter_model") == "true" else None
    trust = {"trust_remote_code": parameters.get("trust_remote_code") == "true"}
    if threads := parameters.get("threads"):
        torch.set_num_threads(int(threads))
    own_tokenizer = adapter if adapter and Path(adapter, "tokenizer_config.json").exists() else base
    tokenizer = transformers.AutoTokenizer.from_pretrained(parameters.get("tokenizer_path") or own_tokenizer, **trust)

    # Most CPUs have no instructions for 16 bits.
    dtype = named if (named := parameters.get("dtype", "auto")) != "auto" or on_gpu else "float32"
    options = {"dtype": dtype, "device_map": "cuda:0" if on_gpu else "cpu", **trust}
    if quantization := parameters.get("quantization"):
        options["quantization_config"] = _quantization(quantization, "bfloat16" if dtype == "auto" else dtype)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, **options)

    rows = _embedding_rows(adapter) if adapter else None
    if rows and rows != model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(rows, mean_resizing=False)
    if (missing := len(tokenizer) - model.get_input_embeddings().num_embeddings) > 0:
        raise ValueError(
            f"the tokenizer has {missing} added token(s) for which the checkpoint holds no embeddings; "
            "save it again after resize_token_embeddings, and an adapter with save_embedding_layers=True"
        )
    if adapter:
        import peft

        # It stays unmerged, so that its cost is measured.
        model = peft.PeftModel.from_pretrained(model, adapter).get_base_model()
    return model.eval(), tokenizer


def _quantization(kind: str, dtype: str) -> Any:
    if kind == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    if kind == "int4":
        return transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    raise ValueError(f"quantization must be int4 or int8, not {kind}")


def _embedding_rows(adapter: str) -> int | None:
    """The number of rows of the embeddings that were saved with the adapter, if any were."""
    import peft

    tables = ("embed_tokens", "wte", "word_embeddings", "embed_in")
    for name, tensor in peft.load_peft_weights(adapter, device="cpu").items():
        if name.endswith(".weight") and "lora_" not in name and any(f".{table}." in name for table in tables):
            return int(tensor.shape[0])
    return None
