MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# llama.cpp's threads spin while they wait for each other, so on a busy machine one thread is fastest.
LOCAL = "--gpu local --set threads=1"


def dimensions(hidden, layers, heads, kv_heads, width, vocabulary, **more):
    names = "hidden_size num_hidden_layers num_attention_heads num_key_value_heads intermediate_size vocab_size"
    return dict(zip(names.split(), (hidden, layers, heads, kv_heads, width, vocabulary), strict=True)) | more


# What the configs of these models say of their size.
CONFIGS = {
    "Qwen/Qwen3-8B": dimensions(4096, 36, 32, 8, 12288, 151936, head_dim=128, max_position_embeddings=40960),
    "Qwen/Qwen3-32B": dimensions(5120, 64, 64, 8, 25600, 151936, head_dim=128),
    "Qwen/Qwen3-30B-A3B": dimensions(2048, 48, 32, 4, 6144, 151936, head_dim=128)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "Qwen/Qwen2-7B": dimensions(3584, 28, 28, 4, 18944, 152064),
    "meta-llama/Llama-2-7b-hf": dimensions(4096, 32, 32, 32, 11008, 32000),
    "meta-llama/Meta-Llama-3-8B": dimensions(4096, 32, 32, 8, 14336, 128256),
    "meta-llama/Llama-3.1-70B": dimensions(8192, 80, 64, 8, 28672, 128256),
    "mistralai/Mistral-7B-v0.1": dimensions(4096, 32, 32, 8, 14336, 32000, sliding_window=4096),
    "mistralai/Mixtral-8x7B-v0.1": dimensions(
        4096, 32, 32, 8, 14336, 32000, num_local_experts=8, num_experts_per_tok=2
    ),
    "google/gemma-3-12b-it": {
        "text_config": {"model_type": "gemma3_text", "hidden_size": 3840, "intermediate_size": 15360}
        | {"num_attention_heads": 16, "num_hidden_layers": 48, "num_key_value_heads": 8, "sliding_window": 1024}
    },
    "meta-llama/Llama-4-Maverick": dimensions(5120, 48, 40, 8, 8192, 202048, head_dim=128, model_type="llama4_text")
    | {"num_local_experts": 128, "num_experts_per_tok": 1, "interleave_moe_layer_step": 2}
    | {"intermediate_size_mlp": 16384},
    "Qwen/Qwen3-Next-80B-A3B": dimensions(2048, 48, 16, 2, 5120, 151936, head_dim=256, model_type="qwen3_next")
    | {"full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_value_head_dim": 128}
    | {"num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512}
    | {"shared_expert_intermediate_size": 512},
    "deepseek-ai/DeepSeek-V3": dimensions(7168, 61, 128, 128, 18432, 129280, kv_lora_rank=512, q_lora_rank=1536)
    | {"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "first_k_dense_replace": 3}
    | {"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 2048},
}
