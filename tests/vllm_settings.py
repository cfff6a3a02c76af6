"""Settings that vLLM takes, and settings that it refuses. One test holds labctl to them, and one the real vLLM."""

# What the config of the tests' small model says.
CONFIG = {
    "model_type": "llama", "max_position_embeddings": 8192, "hidden_size": 576, "intermediate_size": 1536,
    "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152,
}  # fmt: skip
NGRAM = {"speculative_config.method": "ngram", "speculative_config.num_speculative_tokens": 3}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192, "rope_theta": 100000}
LINEAR = {"rope_type": "linear", "factor": 2.0, "rope_theta": 100000}

ACCEPTED = [
    {},
    {"headless": False, "aggregate_engine_logging": False, "disable_log_stats": False, "enforce_eager": False},
    {"aggregate_engine_logging": True, "disable_prefix_caching": True, "disable_log_requests": False},
    {"max_num_batched_tokens": 64},
    {"max_num_batched_tokens": 64, "max_num_seqs": 64},
    {"max_num_batched_tokens": "4k", "max_model_len": "8K", "device_memory_utilization": 0.8},
    {"enable_chunked_prefill": False, "max_model_len": 4096},
    {"max_model_len": 16384, "hf_overrides": {"max_position_embeddings": 16384}},
    {"max_model_len": 16384, "hf_overrides.rope_parameters": LINEAR},
    {"max_model_len": 32768, "hf_overrides": {"rope_parameters": YARN}, "hf_overrides.max_position_embeddings": 32768},
    NGRAM,
    {"speculative_config": {"method": "ngram"}, "speculative_config.num_speculative_tokens": 3},
    {"spec_method": "ngram", "spec_tokens": 2},
    {"kv_cache_dtype": "fp8", "dtype": "half", "block_size": 32, "kv_cache_memory": "2G", "seed": None},
    {"quantization": "FP8", "attention_backend": "flash_attn"},
    {"allowed_origins": ["*"], "cudagraph_capture_sizes": [1, 2], "limit_mm_per_prompt": {"video": 0}},
    {"compilation_config": {"cudagraph_mode": "NONE"}, "scheduling_policy": "priority"},
    {"enable_lora": True, "max_lora_rank": 32, "lora_modules": [{"name": "a", "path": "/a"}]},
    {"tensor_parallel_size": 3},
]
# Each with a part of labctl's message.
REFUSED = [
    ({"swap_space": 4}, "vLLM 0.33.0 has no setting swap_space"),
    ({"rope_scaling.factor": 2}, "has no setting rope_scaling"),
    ({"max_num_batched_tokens": 64, "max_num_seqs": 65}, "(64) must be at least max_num_seqs (65)"),
    ({"enable_chunked_prefill": False, "max_num_batched_tokens": 512}, "must be at least max_model_len (768)"),
    ({"disable_chunked_prefill": True, "max_num_batched_tokens": 512}, "without chunked prefill"),
    ({"max_model_len": 8193}, "above the model's context of 8192 tokens"),
    ({"max_model_len": 16385, "hf_overrides.rope_parameters": LINEAR}, "context of 16384 tokens"),
    ({"max_model_len": 16384, "hf_overrides.rope_parameters": YARN}, "context of 8192 tokens"),
    ({"speculative_config.num_speculative_tokens": 3}, "needs a draft model"),
    ({"speculative_config.method": "ngram"}, "needs speculative_config.num_speculative_tokens"),
    (NGRAM | {"speculative_config.method": "eagle"}, "needs a draft model"),
    (NGRAM | {"speculative_config.method": "ngrams"}, "speculative_config.method cannot be ngrams"),
    (NGRAM | {"speculative_config.prompt_lookup": 4}, "has no key prompt_lookup"),
    (NGRAM | {"spec_tokens": 2}, "not both"),
    ({"dtype": "fp16"}, "it can be auto, bfloat16, float"),
    ({"kv_cache_dtype": "int8"}, "kv_cache_dtype cannot be int8"),
    ({"quantization": "gguf4"}, "quantization cannot be gguf4"),
    ({"attention_backend": "flash"}, "attention_backend cannot be flash"),
    ({"block_size": "large"}, "should be a whole number, not large"),
    ({"block_size": 0}, "should be above 0"),
    ({"seed": 1.5}, "should be a whole number"),
    ({"enforce_eager": "yes"}, "should be true or false"),
    ({"dtype": True}, "is not a switch"),
    ({"limit_mm_per_prompt": "image=1"}, "should be JSON"),
    ({"compilation_config": {"level": 3}}, "has no key level"),
    ({"enable_auto_tool_choice": True}, "needs tool_call_parser"),
    ({"tensor_parallel_size": 2}, "9 attention heads do not divide among 2 GPUs"),
]
