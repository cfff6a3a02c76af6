import pytest
from pytest import approx

from labctl.core.gpus import CARDS
from labctl.models.architecture import shape_of
from labctl.models.roofline import RooflineModel
from tests.small_models import CONFIGS


def deployed(model, gpu="h100-sxm", config=None, **settings):
    return RooflineModel(shape_of(CONFIGS[model] | (config or {})), CARDS[gpu], settings)


@pytest.mark.parametrize(
    ("model", "billions"),
    [
        ("Qwen/Qwen3-8B", 8.19),
        ("meta-llama/Llama-3.1-70B", 70.55),
        ("mistralai/Mixtral-8x7B-v0.1", 46.7),
        ("Qwen/Qwen3-30B-A3B", 30.5),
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
