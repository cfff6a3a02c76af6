import pytest
from pytest import approx

from labctl.core.gpus import CARDS, GpuSpecs
from labctl.models.architecture import shape_of
from labctl.models.roofline import RooflineModel
from labctl.simulate.step_time import curve_s
from tests.models.test_memory import deployed
from tests.small_models import CONFIGS


def step_s(deployment, tokens):
    return curve_s(deployment.engine_model(640).step.tokens_s, tokens)


def test_a_step_reads_only_the_experts_that_its_tokens_use():
    sparse, dense = deployed("Qwen/Qwen3-30B-A3B"), deployed("Qwen/Qwen3-32B")
    assert step_s(sparse, 1) < step_s(dense, 1) / 3
    assert step_s(sparse, 64) > 3 * step_s(sparse, 1)
    assert step_s(dense, 64) < 1.2 * step_s(dense, 1)
    assert sparse.step_error > dense.step_error


@pytest.mark.parametrize("gpu", CARDS)
def test_no_card_exceeds_its_peak_speed(gpu):
    model, card = deployed("Qwen/Qwen3-8B", gpu), CARDS[gpu]
    assert step_s(model, 1) > 15.1e9 / (card.bandwidth_gb_s * 1e9)
    assert step_s(model, 2048) > 2048 * 2 * 6.9e9 / (card.tflops * 1e12)


def test_tensor_parallelism_is_slower_over_pcie():
    pcie, sxm = (deployed("Qwen/Qwen3-32B", gpu, tensor_parallel_size=4) for gpu in ("a100-40", "a100-40-sxm"))
    assert step_s(pcie, 2048) > 2 * step_s(sxm, 2048)


def test_a_full_window_costs_the_same_whatever_the_context():
    short, long = (deployed("google/gemma-3-12b-it").engine_model(tokens) for tokens in (640, 8000))
    assert long.step.context_token_s == approx(short.step.context_token_s / 6)
    assert long.step.decoding_s[1] > short.step.decoding_s[1]
    assert long.cache_tokens > 3 * short.cache_tokens


def test_the_limits_are_the_settings_and_the_cache_holds_the_streams_that_fit():
    model = deployed("linear-attention", max_num_seqs=32, enable_prefix_caching=False)
    engine = model.engine_model(640)
    assert (engine.max_num_seqs, engine.max_num_batched_tokens, engine.prefix_caching) == (32, 2048, False)
    assert engine.cache_tokens // 640 == model.max_concurrency(640)


def test_a_card_of_unknown_speed_has_no_model():
    assert RooflineModel(shape_of(CONFIGS["Qwen/Qwen3-8B"]), GpuSpecs(32000), {}).engine_model(640) is None
