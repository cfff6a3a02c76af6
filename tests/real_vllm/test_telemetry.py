"""labctl's reading of the real vLLM's metrics, on a simulated GPU fast enough to outrun the front end."""

import pytest
from pytest import approx

from tests.testbed import truth, vllm

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with vllm.serving(vllm.small_model(), "--max-num-seqs=256", step_ms=4, decode_ms=0, prefill_ms=0.01) as server:
        yield server


def bottleneck_warnings(point):
    return [warning for warning in point["warnings"] if "bottleneck" in warning]


@pytest.mark.wall_clock
def test_a_healthy_engine_agrees_with_the_client_and_with_the_gpu(labctl, server):
    run = labctl.run(server, "--concurrency 1 --requests 24 --input-tokens 64 --output-tokens 32")
    (point,), requests = run["points"], truth.requests_in(server.steps())[-24:]
    telemetry = point["telemetry"]
    assert (run["versions"]["vllm"], telemetry["engine_requests"], bottleneck_warnings(point)) == (vllm.VERSION, 24, [])
    assert telemetry["engine_tpot_ms"] == approx(truth.tpot_ms(requests), rel=0.1)
    assert telemetry["engine_prefill_ms"] < telemetry["engine_ttft_ms"] < point["ttft_ms"]["mean"]


@pytest.mark.wall_clock
def test_a_front_end_that_cannot_keep_up_is_named(labctl, server):
    point = labctl.point(server, "--concurrency 256 --requests 512 --warmup 0 --input-tokens 48 --output-tokens 64")
    assert (point["telemetry"]["engine_requests"], len(bottleneck_warnings(point))) == (512, 1)
