"""`labctl bench --url` against one real vLLM, whose model stops by itself at its tenth token."""

import json
import secrets

import pytest
from pytest import approx

from tests.testbed import truth, vllm

pytestmark = pytest.mark.slow

STOPS_AT = 10
BLOCK_TOKENS = 16


@pytest.fixture(scope="module")
def server():
    with vllm.serving(vllm.small_model(), eos_after=STOPS_AT, step_ms=40) as server:
        yield server


def measured(labctl, server, options):
    """The point, and the same requests as the simulated GPU saw them."""
    point = labctl.point(server, options)
    return point, truth.requests_in(server.steps())[-point["ok"] :]


@pytest.mark.wall_clock
@pytest.mark.parametrize("tool", ["builtin", "genai-perf"])
@pytest.mark.parametrize("endpoint", ["chat", "completions"])
def test_tpot_is_right_when_the_model_stops_by_itself(labctl, server, tool, endpoint):
    options = f"--tool {tool} --endpoint {endpoint} --concurrency 4 --requests 32 --input-tokens 64 --output-tokens 64"
    point, requests = measured(labctl, server, f"{options} --body ignore_eos=false")
    assert {(len(request.tokens_s), request.stopped) for request in requests} == {(STOPS_AT, True)}
    assert point["output_tokens"]["mean"] == STOPS_AT
    # To count the last token, which has no text, but not its time would be 11% too low.
    assert point["tpot_ms"]["mean"] == approx(truth.tpot_ms(requests), rel=0.03)


@pytest.mark.wall_clock
def test_tpot_is_right_when_a_forced_length_ends_in_tokens_with_no_text(labctl, server):
    point, requests = measured(labctl, server, "--concurrency 4 --requests 16 --input-tokens 64 --output-tokens 20")
    assert point["output_tokens"]["mean"] == 20
    assert point["tpot_ms"]["mean"] == approx(truth.tpot_ms(requests), rel=0.03)


def write_prompts(labctl, system):
    """Each is several blocks of the cache long, and no test has sent it before."""
    start = [{"role": "system", "content": system}] if system else []
    rows = [{"messages": [*start, {"role": "user", "content": secrets.token_hex(100)}]} for _ in range(12)]
    (labctl.folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))


def cached_tokens(labctl, server):
    options = "--prompts prompts.jsonl --concurrency 1 --requests 12 --warmup 0 --output-tokens 2"
    point, requests = measured(labctl, server, options)
    cached = [request.cached_tokens for request in requests]
    assert point["telemetry"]["prefix_cache_hits"] == sum(cached)
    return cached


def test_a_second_run_of_the_same_prompts_gets_nothing_from_the_first(labctl, server):
    write_prompts(labctl, system=None)
    first, second = cached_tokens(labctl, server), cached_tokens(labctl, server)
    # The chat template begins every prompt with the same block.
    assert max(first + second) <= BLOCK_TOKENS
    assert sum(second) <= sum(first) + BLOCK_TOKENS


def test_a_system_prompt_that_the_file_shares_is_cached_within_each_run(labctl, server):
    write_prompts(labctl, system=f"{secrets.token_hex(4)}{' word' * 8 * BLOCK_TOKENS}")
    for _ in range(2):
        first, *rest = cached_tokens(labctl, server)
        assert first <= BLOCK_TOKENS
        assert 8 * BLOCK_TOKENS <= min(rest) <= max(rest) <= 10 * BLOCK_TOKENS
