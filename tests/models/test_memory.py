import json
from pathlib import Path

import pytest
from pytest import approx

from labctl.core.errors import InputError
from labctl.core.gpus import CARDS
from labctl.models.architecture import shape_of
from labctl.models.memory import GIB
from labctl.models.roofline import RooflineModel
from tests.small_models import CONFIGS


def config_of(model):
    return CONFIGS.get(model) or json.loads(
        (Path(__file__).parents[1] / f"data/model_configs/{model}.json").read_text()
    )


def deployed(model, gpu="h100-sxm", config=None, **settings):
    return RooflineModel(shape_of(config_of(model) | (config or {})), CARDS[gpu], settings)


@pytest.mark.parametrize(
    ("model", "billions"),
    [
        ("Qwen/Qwen3-8B", 8.19),
        ("meta-llama/Llama-3.1-70B", 70.55),
        ("mistralai/Mixtral-8x7B-v0.1", 46.7),
        ("Qwen/Qwen3-30B-A3B", 30.5),
        ("Qwen/Qwen3-Next-80B-A3B", 79.7),
        ("deepseek-ai/DeepSeek-V3", 671),
        ("google/gemma-3-12b-it", 11.77),
        ("meta-llama/Llama-4-Maverick", 400),
    ],
)
def test_parameters_are_those_that_the_makers_state(model, billions):
    assert shape_of(CONFIGS[model]).parameters == approx(billions * 1e9, rel=0.003)


def test_the_cache_follows_key_heads_windows_and_its_type():
    assert deployed("meta-llama/Llama-2-7b-hf").cache_bytes(1) == 512 << 10
    assert deployed("meta-llama/Meta-Llama-3-8B").cache_bytes(1) == 128 << 10
    assert deployed("meta-llama/Meta-Llama-3-8B", kv_cache_dtype="fp8").cache_bytes(1) == 64 << 10
    assert deployed("meta-llama/Meta-Llama-3-8B", tensor_parallel_size=16).cache_bytes(1) == 256 << 10
    assert deployed("mistralai/Mistral-7B-v0.1").cache_bytes(30_000) == 4096 * 128 << 10
    assert deployed("deepseek-ai/DeepSeek-V3").cache_bytes(1) == 61 * 576 * 2


def test_quantisation_and_tensor_parallel_make_room():
    awq = {"quantization_config": {"quant_method": "awq", "bits": 4}}
    assert deployed("Qwen/Qwen3-8B", config=awq).weight_bytes == approx(6.1e9, rel=0.02)
    assert "needs about" in deployed("meta-llama/Llama-3.1-70B").why_it_cannot_serve(640)
    assert not deployed("meta-llama/Llama-3.1-70B", tensor_parallel_size=2).why_it_cannot_serve(640)
    assert not deployed("meta-llama/Llama-3.1-70B", "h200-sxm", quantization="fp8").why_it_cannot_serve(640)
    assert "do not divide" in deployed("Qwen/Qwen2-7B", tensor_parallel_size=8).why_it_cannot_serve(640)


@pytest.mark.parametrize(
    ("model", "settings", "logged_gib"),
    [
        ("meta-llama/Meta-Llama-3-8B", {}, 58.11),
        ("meta-llama/Meta-Llama-3-8B", {"tensor_parallel_size": 4}, 67.44),
        ("meta-llama/Meta-Llama-3-8B", {"dtype": "float32"}, 42.8),
        ("Qwen/Qwen3-30B-A3B", {}, 15.41),
    ],
)
def test_the_cache_is_what_vllm_logged(model, settings, logged_gib):
    """vLLM 0.19 on H100, which sized the cache before it captured CUDA graphs."""
    limits = {"max_num_seqs": 1024, "max_num_batched_tokens": 8192, "gpu_memory_utilization": 0.95}
    each = deployed(model, enforce_eager=True, **limits, **settings)
    assert each.free_cache_bytes / each.gpus / GIB == approx(logged_gib, abs=0.4)


def test_mxfp4_experts_are_padded_and_the_rest_stays_in_16_bits():
    assert deployed("gpt-oss").weight_bytes / GIB == approx(66.0, abs=0.3)


def test_linear_attention_keeps_a_state_for_each_request():
    model = deployed("linear-attention")
    assert (model.weight_bytes / GIB, model.cache_bytes(640) / 2**20) == approx((50.1, 187), rel=0.002)
    assert model.cache_bytes(1640) - model.cache_bytes(640) == 1000 * 64 << 10
    assert model.allocated_bytes(640) == model.cache_bytes(784)


def test_each_group_of_a_mixed_precision_has_its_own_format():
    model = deployed("mixed-precision", "rtx5090")
    assert model.weight_bytes / GIB == approx(19.5, abs=0.5)
    assert not model.why_it_cannot_serve(640)


def test_ignored_layers_stay_in_16_bits():
    model = deployed("unquantised-layers", "rtx5090")
    assert model.weight_bytes / GIB == approx(29.4, abs=0.3)
    assert model.why_it_cannot_serve(640)


@pytest.mark.parametrize(
    ("ignored", "in_16_bits"),
    [
        (["gate"], 0),
        (["mtp.layers.0*", "visual"], 0),
        (["model.layers.1.mlp"], 3 * 4096 * 12288),
        (["re:.*down_proj$"], 36 * 4096 * 12288),
        (["o_proj"], 36 * 4096 * 4096),
    ],
)
def test_ignored_names_match_whole_parts_of_a_path(ignored, in_16_bits):
    fp8 = deployed("Qwen/Qwen3-8B", quantization="fp8").weight_bytes
    config = {"quantization_config": {"quant_method": "fp8", "modules_to_not_convert": ignored}}
    assert deployed("Qwen/Qwen3-8B", config=config).weight_bytes - fp8 == in_16_bits


def test_a_checkpoint_can_choose_an_fp8_cache():
    config = {"quantization_config": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    assert deployed("meta-llama/Meta-Llama-3-8B", config=config).cache_bytes(1) == 64 << 10
    assert deployed("meta-llama/Meta-Llama-3-8B", config=config, kv_cache_dtype="bfloat16").cache_bytes(1) == 128 << 10


def test_sparse_attention_adds_an_index_to_the_cache():
    sparse = {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64}
    assert deployed("deepseek-ai/DeepSeek-V3", config=sparse).cache_bytes(1) == 61 * (576 * 2 + 132)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"hybrid_override_pattern": "M-M*"}, "hybrid_override_pattern"),
        ({"num_kv_shared_layers": 10}, "num_kv_shared_layers"),
        ({"tomorrows_attention_size": 64}, "tomorrows_attention_size"),
        ({"layer_types": ["mamba"] * 36}, "mamba"),
        ({"audio_config": {"hidden_size": 8}}, "audio_config"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "aqlm"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*": {"bits": 8}}}}, "dynamic"),
        ({"quantization_config": {"quant_algo": "MIXED", "quantized_layers": {"wq": {"quant_algo": "FP8"}}}}, "wq"),
    ],
)
def test_a_feature_that_is_not_modelled_is_refused_by_name(config, named):
    with pytest.raises(InputError, match=named):
        deployed("Qwen/Qwen3-8B", config=config)


@pytest.mark.parametrize(("name", "value"), [("cpu_offload_gb", 10), ("kv_cache_dtype", "nvfp4")])
def test_so_is_a_setting(name, value):
    with pytest.raises(InputError, match=name):
        deployed("Qwen/Qwen3-8B", **{name: value})
