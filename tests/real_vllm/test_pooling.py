"""Embeddings and rerank against the real vLLM's pooling runner, started with labctl's own settings."""

import pytest

from labctl.engines.vllm import vllm_settings
from tests.specs import parse_spec
from tests.testbed import vllm

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    spec = parse_spec({"model": "m", "gpu": "l4", "endpoint": "embeddings", "concurrency": "4"})
    with vllm.serving(vllm.small_model(), *vllm_settings.arguments(vllm_settings.sized(spec, {}, 256, {}))) as server:
        yield server


@pytest.mark.parametrize("kind", ["embeddings", "rerank"])
def test_texts_that_fill_the_context_are_counted_exactly(labctl, server, kind):
    point = labctl.point(server, f"--endpoint {kind} --batch-size 4 --input-tokens 256 --concurrency 4 --requests 40")
    assert (point["ok"], point["input_tokens"]["mean"], point["tokens_from"]) == (40, 1024, "usage")
    assert point["texts_per_s"] > 0
    assert point["telemetry"]["engine_e2e_ms"] < point["e2e_ms"]["mean"]
