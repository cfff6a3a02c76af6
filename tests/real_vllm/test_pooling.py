"""Embeddings and rerank against the real vLLM's pooling runner, started with labctl's own settings."""

import pytest

from labctl.engines.vllm import vllm_settings
from labctl.models import hub
from tests.small_models import MODEL
from tests.specs import parse_spec
from tests.testbed import vllm

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("model", "tokens_by_kind"),
    [
        # An embedding model reads the query's 16 tokens once, and a cross-encoder reads them with each document.
        (MODEL, {"embeddings": 4 * 256, "rerank": 4 * 256 - 3 * 16}),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", {"rerank": 4 * 256}),
    ],
)
def test_texts_that_fill_the_context_are_counted_exactly(labctl, model, tokens_by_kind):
    spec = parse_spec({"model": "m", "gpu": "l4", "endpoint": "embeddings", "concurrency": "4"})
    folder = hub.find(model).fetch(["config.json", *hub.TOKENIZER_FILES])
    with vllm.serving(folder, *vllm_settings.arguments(vllm_settings.sized(spec, {}, 256, {}))) as server:
        for kind, tokens in tokens_by_kind.items():
            options = f"--endpoint {kind} --batch-size 4 --input-tokens 256 --concurrency 4 --requests 40"
            point = labctl.point(server, options)
            assert (point["ok"], point["input_tokens"]["mean"], point["tokens_from"]) == (40, tokens, "usage")
            assert point["texts_per_s"] > 0
