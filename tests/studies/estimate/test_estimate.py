import json

import pytest
from pytest import approx

from labctl.core.gpus import CARDS
from labctl.models.architecture import shape_of
from labctl.models.roofline import RooflineModel
from tests.small_models import CONFIGS, MODEL


def deployed(model, gpu="h100-sxm", config=None, **settings):
    return RooflineModel(shape_of(CONFIGS[model] | (config or {})), CARDS[gpu], settings)


@pytest.fixture
def qwen(labctl):
    (labctl.folder / "qwen").mkdir()
    (labctl.folder / "qwen" / "config.json").write_text(json.dumps(CONFIGS["Qwen/Qwen3-8B"]))
    return "--model qwen"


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


def test_one_stream_reads_only_the_experts_that_it_uses():
    sparse, dense = (deployed(model).latencies_s(512, 128, 1)[1] for model in ("Qwen/Qwen3-30B-A3B", "Qwen/Qwen3-32B"))
    assert sparse < dense / 3


def test_the_command_says_that_it_estimates(labctl, qwen):
    small, large = json.loads(labctl(f"estimate {qwen} --gpu T4,a100_80 --json").stdout)["options"]
    assert (small["fits"], small["max_concurrency"], small["tpot_ms"]) == (False, 0, None)
    assert (large["gpu"], large["fits"], large["max_concurrency"]) == ("a100-80", True, approx(630, abs=10))
    assert 8 < large["tpot_ms"] < 13
    assert "An estimate, not a measurement" in labctl(f"estimate {qwen}").stdout
    assert not (labctl.folder / "results").exists()


def test_a_real_config_from_the_hub(labctl):
    (found,) = json.loads(labctl(f"estimate --model {MODEL} --gpu local --json").stdout)["models"]
    assert found["parameters"] == approx(134.5e6, rel=0.001)


def test_the_catalog_can_be_extended(labctl, qwen):
    assert "did you mean rtx4090?" in labctl.refusal(f"estimate {qwen} --gpu rtx4009")
    (labctl.folder / "lab.yaml").write_text("catalog:\n  My Card: {memory_mib: 32000}\n  T4: {memory_mib: 32000}\n")
    mine, t4 = json.loads(labctl(f"estimate {qwen} --gpu mycard,t4 --json").stdout)["options"]
    assert (mine["fits"], mine["tpot_ms"], t4["fits"], t4["tpot_ms"] > 0) == (True, None, True, True)


@pytest.mark.parametrize("text", ["[]", "{", '{"hidden_size": "wide"}', '{"text_config": 3}'])
def test_a_config_that_cannot_be_read_is_named(labctl, text):
    (labctl.folder / "config.json").write_text(text)
    assert "config.json" in labctl.refusal("estimate --model ./config.json")


def test_a_benchmark_that_fits_nowhere_is_refused_before_any_cluster_is_reached(labctl, qwen):
    assert "qwen on t4: it does not fit" in labctl.refusal(f"bench {qwen} --gpu t4 --rate 1")
    (labctl.folder / "qwen" / "config.json").write_text("{}")
    assert "Continuing without knowing whether qwen fits" in labctl(f"bench {qwen} --gpu t4 --rate 1", status=2).stderr
