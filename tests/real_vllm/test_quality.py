"""`quality` on the real vLLM, whose simulated GPU picks its tokens at random."""

import json

import pytest

from tests.small_models import MODEL
from tests.testbed import vllm

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def test_a_simulated_gpu_comes_out_as_noise(labctl, tmp_path):
    labctl.environment |= vllm.on_path(tmp_path / "bin")
    found = json.loads(
        labctl(f"quality --json --model {MODEL} --gpu local --engine vllm --tokens 200", status=1).stdout
    )
    (variant,), (run,) = found["variants"], found["runs"]
    assert (run["status"], run["quality"]["method"], variant["tokens"]) == ("complete", "token ids", 200)
    assert variant["agreement"] < 0.2
    assert "noise" in variant["problem"]
