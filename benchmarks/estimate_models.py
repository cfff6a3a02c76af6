"""The configs of the models in the public measurements of `benchmarks.estimate`."""

from labctl.models import hub
from labctl.models.architecture import language_model
from tests.small_models import CONFIGS, dimensions

_AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
_FP8 = {"quantization_config": {"quant_method": "fp8"}}
_GEMMA = {"tie_word_embeddings": True, "head_dim": 256}
_GLM = {"head_dim": 128, "n_shared_experts": 1, "num_experts_per_tok": 8}
_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
_LATENT |= {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "moe_intermediate_size": 1408}
_SIGLIP = {"vision_config": {"hidden_size": 1152, "num_hidden_layers": 27, "intermediate_size": 4304}}


def _gemma2(*sizes, **more):
    return dimensions(*sizes, 256000, model_type="gemma2", sliding_window=4096) | _GEMMA | more


def _gemma3(*sizes, **more):
    return dimensions(*sizes, 262208, model_type="gemma3_text", sliding_window=1024) | _GEMMA | _SIGLIP | more


# By a part of the model's name, in lower case. A name with a slash stands for a file of aiconfigurator.
_MODELS = {
    "codellama-7b": dimensions(4096, 32, 32, 32, 11008, 32016),
    "deepseek-v2-lite": dimensions(2048, 27, 16, 16, 10944, 102400, first_k_dense_replace=1) | _LATENT,
    "kimi-vl": dimensions(2048, 27, 16, 16, 11264, 163840, first_k_dense_replace=1) | _LATENT | _SIGLIP,
    "kimi-dev-72b": dimensions(8192, 80, 64, 8, 29568, 152064),
    "gemma-7b": dimensions(3072, 28, 16, 16, 24576, 256000) | _GEMMA,
    "gemma-2-2b": _gemma2(2304, 26, 8, 4, 9216),
    "gemma-2-9b": _gemma2(3584, 42, 16, 8, 14336),
    "gemma-2-27b": _gemma2(4608, 46, 32, 16, 36864, head_dim=128),
    "gemma-3-4b": _gemma3(2560, 34, 8, 4, 10240),
    "gemma-3-12b": _gemma3(3840, 48, 16, 8, 15360),
    "gemma-3-27b": _gemma3(5376, 62, 32, 16, 21504, head_dim=128),
    "granite-3.1-2b": dimensions(2048, 40, 32, 8, 8192, 49155, tie_word_embeddings=True),
    "granite-vision": dimensions(2048, 40, 32, 8, 8192, 49156, tie_word_embeddings=True) | _SIGLIP,
    "granite-3": dimensions(4096, 40, 32, 8, 12800, 49155, tie_word_embeddings=True),
    "phi-2": dimensions(2560, 32, 32, 32, 10240, 51200, model_type="phi"),
    "phi-4": dimensions(5120, 40, 40, 10, 17920, 100352),
    "mistral-small": dimensions(5120, 40, 32, 8, 32768, 131072, head_dim=128)
    | {"vision_config": {"model_type": "pixtral", "hidden_size": 1024, "num_hidden_layers": 24}},
    "mistral-7b": CONFIGS["mistralai/Mistral-7B-v0.1"],
    "mixtral-8x7b": "mistralai/Mixtral-8x7B-v0.1",
    "llama-2-7b": CONFIGS["meta-llama/Llama-2-7b-hf"],
    "llama-4-scout": "meta-llama/Llama-4-Scout-17B-16E-Instruct",
    "llama-3.1-70b": "meta-llama/Meta-Llama-3.1-70B",
    "llama-3.3-70b": "meta-llama/Meta-Llama-3.1-70B",
    "llama-3.1-8b": "meta-llama/Meta-Llama-3.1-8B",
    "llama-3-8b": "meta-llama/Meta-Llama-3.1-8B",
    "distill-llama-8b": "meta-llama/Meta-Llama-3.1-8B",
    "distill-qwen-1.5b": dimensions(1536, 28, 12, 2, 8960, 151936),
    "distill-qwen-7b": CONFIGS["Qwen/Qwen2-7B"],
    "distill-qwen-14b": dimensions(5120, 48, 40, 8, 13824, 152064),
    "qwen1.5-moe": dimensions(2048, 24, 16, 16, 5632, 151936, num_experts=60, num_experts_per_tok=4)
    | {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632},
    "qwen2-7b": CONFIGS["Qwen/Qwen2-7B"],
    "qwen2.5-7b": CONFIGS["Qwen/Qwen2-7B"],
    "qwen2.5-72b": dimensions(8192, 80, 64, 8, 29568, 152064),
    "qwen3-8b": "Qwen/Qwen3-8B",
    "qwen3-32b": "Qwen/Qwen3-32B",
    "30b-a3b": "Qwen/Qwen3-30B-A3B",
    "235b-a22b": "Qwen/Qwen3-235B-A22B",
    "480b-a35b": "Qwen/Qwen3-Coder-480B-A35B-Instruct",
    "qwen3.5-122b": "Qwen/Qwen3.5-122B-A10B",
    "qwen3-coder-next": CONFIGS["Qwen/Qwen3-Next-80B-A3B"],
    "glm-4.5-air": dimensions(4096, 46, 96, 8, 10944, 151552, n_routed_experts=128, moe_intermediate_size=1408)
    | _GLM
    | {"first_k_dense_replace": 1},
    "glm-4.6": dimensions(5120, 92, 96, 8, 12288, 151552, n_routed_experts=160, moe_intermediate_size=1536)
    | _GLM
    | {"first_k_dense_replace": 3},
    "gpt-oss-20b": "openai/gpt-oss-20b",
    "gpt-oss-120b": "openai/gpt-oss-120b",
    "minimax-m2.5 fp4": "nvidia/MiniMax-M2.5-NVFP4",
    "minimax-m2.5": "MiniMaxAI/MiniMax-M2.5",
    "kimi-k2.5 int4": "moonshotai/Kimi-K2.5",
    "kimi-k2.5": "nvidia/Kimi-K2.5-NVFP4",
}


def config_of(folder, model):
    """`model` is a name, with its precision after a space if the name does not say it. None if it is not known."""
    name = model.lower()
    config = next((each for part, each in _MODELS.items() if part in name), None)
    if isinstance(config, str):
        config = hub.read_json(folder / "model-configs" / f"{config.replace('/', '--')}_config.json")
    if not config or "quantization_config" in language_model(config):
        return config
    if "awq" in name or "w4a16" in name:
        return config | _AWQ
    if "llama" in name and name.endswith((" fp8", " fp4")):  # These are NVIDIA's checkpoints.
        algorithm = "FP8" if name.endswith("fp8") else "NVFP4"
        return config | {"quantization_config": {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}}
    return config | _FP8 if "fp8" in name or "w8a8" in name else config
