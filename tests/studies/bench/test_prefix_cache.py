"""No point profits from what an earlier point or run left in the server's prefix cache."""

import json

import pytest
from pytest import approx

SYSTEM = " ".join(f"s{n}" for n in range(45))
OPTIONS = "--prompts p.jsonl --output-tokens 2 --warmup 0"


@pytest.fixture(autouse=True)
def prompts(tmp_path):
    """Ten prompts of 100 tokens with their template, which share a system prompt of 45."""
    rows = [
        {"messages": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"q{n} " * 48}]}
        for n in range(10)
    ]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))


@pytest.mark.parametrize(
    ("config", "hit_rate", "is_marked"),
    [
        pytest.param({"takes_salt": True}, 0.9 * 44 / 100, False, id="takes cache_salt"),
        pytest.param({}, 0.9 * 48 / 103, True, id="ignores it"),
        pytest.param({"refuses": ["cache_salt"]}, 0.9 * 48 / 103, True, id="refuses it"),
    ],
)
def test_each_point_and_pass_hits_only_the_shared_system_prompt(labctl, serve, config, hit_rate, is_marked):
    server = serve(prefix_cache=True, ttft_s=0.002, **config)
    first = labctl.run(server, f"--concurrency 1,2 --requests 10 --seed 1 {OPTIONS}")
    second = labctl.run(server, f"--concurrency 1 --requests 30 --seed 1 {OPTIONS}")
    assert [point["cache_hit_rate"] for point in first["points"] + second["points"]] == approx([hit_rate] * 3)
    assert server.requests()[-1]["body"]["messages"][0]["content"].endswith(f" {SYSTEM}") == is_marked
    assert any("random words" in note for note in second["notes"]) == is_marked
    assert any("20 of 30 requests repeated" in warning for warning in second["points"][0]["warnings"])


@pytest.mark.wall_clock
def test_a_cache_that_shows_only_in_the_ttft_is_found(labctl, serve):
    server = serve(prefix_cache=True, reports_hits=False, ttft_s=0.15)
    first, second = (labctl.point(server, f"--concurrency 5 --requests 10 {OPTIONS}") for _ in range(2))
    assert (first["ttft_ms"]["p50"], second["ttft_ms"]["p50"]) == approx((80, 80), rel=0.15)


def test_the_probes_of_a_sizing_get_no_hits_from_each_other(labctl, serve):
    server = serve(prefix_cache=True, slots=2, ttft_s=0.02)
    line = f"size --json --model m --url {server.url} --slo ttft=1ms --time-limit 30s {OPTIONS}"
    (run,), (again,) = (json.loads(labctl(line, status=1).stdout)["runs"] for _ in range(2))
    assert [each["points"][0]["cache_hit_rate"] for each in (run, again)] == approx([2 / 3 * 48 / 103] * 2)
