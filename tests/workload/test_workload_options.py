import json

import pytest
from pytest import approx

from tests.command import records


def test_a_shared_prefix_is_shared_and_the_rest_is_not(labctl, serve):
    server = serve(prefix_cache=True)
    point = labctl.point(server, "--concurrency 2 --requests 8 --input-tokens 64 --prefix-tokens 32 --output-tokens 2")
    assert (point["input_tokens"]["mean"], point["cache_hit_rate"]) == (64, 0.5)
    assert point["telemetry"]["prefix_cache_hit_rate"] == 0.5


def test_later_turns_carry_the_answers_and_wait_for_the_think_time(labctl, serve):
    server = serve()
    options = "--concurrency 1 --requests 3 --turns 3 --think-time 200ms --input-tokens 17 --output-tokens 2 --warmup 0"
    first, second, third = records(labctl.run(server, options))
    messages = server.requests()[-1]["body"]["messages"]
    assert [message["role"] for message in messages] == ["user", "assistant", "user", "assistant", "user"]
    assert messages[1]["content"] == " word word"
    assert [record["input_tokens"] for record in (first, second, third)] == [17, 29, 41]
    assert second["start_s"] - first["end_s"] >= 0.2


def test_follow_ups_have_their_own_length_and_the_real_lengths_are_shown(labctl, serve):
    options = "--concurrency 1 --requests 3 --turns 3 --input-tokens 50 --follow-up-tokens 5 --output-tokens 2"
    shown = labctl(f"bench --model m --url {serve().url} {options}").stdout
    assert labctl.stored()[0]["points"][0]["input_tokens_by_turn"] == [50, 57, 64]
    assert "from 50 tokens in the first turn to 64 in the last" in " ".join(shown.split())


@pytest.mark.wall_clock
@pytest.mark.parametrize("length", ["--duration 2s", "--requests 80", "--requests 80 --workers 2"])
def test_conversations_are_measured_in_the_steady_state_at_the_rate_asked(labctl, serve, length):
    options = f"--rate 40 --turns 4 --think-time 400ms --input-tokens 16 --output-tokens 2 --seed 1 {length}"
    run = labctl.run(serve(), options)
    (point,) = run["points"]
    assert point["ok"] == (80 if "requests" in length else approx(80, abs=2))
    assert (point["offered_per_s"], point["requests_per_s"]) == approx((40, 40), rel=0.12)  # Not 24.
    assert [sum(each["turn"] == turn for each in records(run)) for turn in range(4)] == approx([20] * 4, abs=3)


def test_the_users_text_arrives_unchanged(labctl, serve, tmp_path):
    text = 'Say "$(id)" {{x}}\r\n\u2028 🦙 \\n'
    (tmp_path / "p.jsonl").write_text(json.dumps({"text": text, "output_length": 3}))
    labctl.point(server := serve(), "--concurrency 1 --requests 1 --warmup 0 --prompts p.jsonl")
    body = server.requests()[-1]["body"]
    assert (body["messages"], body["max_tokens"]) == ([{"role": "user", "content": text}], 3)


def test_a_trace_is_replayed_at_each_speed(labctl, serve, tmp_path):
    rows = [f"2023-11-16 18:15:{46 + n}.6805900,{20 + n},{2 + n}" for n in range(3)]
    (tmp_path / "t.csv").write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows]))
    run = labctl.run(serve(), "--trace t.csv --speed 4,10")
    for number, speed in enumerate((4, 10)):
        replayed = records(run, number)
        assert [record["start_s"] for record in replayed] == approx([0, 1 / speed, 2 / speed])
        assert [(record["input_tokens"], record["output_tokens"]) for record in replayed] == [(20, 2), (21, 3), (22, 4)]


def test_several_workers_send_one_schedule(labctl, serve):
    options = "--rate 100 --requests 50 --seed 1 --input-tokens 16 --output-tokens 2"
    one, three = (labctl.run(serve(), f"{options} --workers {count}") for count in (1, 3))
    assert three["points"][0]["workers"] == 3
    assert [record["start_s"] for record in records(three)] == [record["start_s"] for record in records(one)]


@pytest.mark.slow
@pytest.mark.wall_clock
def test_with_no_length_a_point_runs_until_it_is_steady(labctl, serve):
    point = labctl.point(serve(), "--concurrency 4 --input-tokens 16 --output-tokens 4")
    assert 59 < point["window"]["end_s"] < 119
    assert "ttft_ms.p95" not in point["unsupported"]
    assert point["warnings"] == []


def test_a_point_that_reaches_the_cap_says_so(labctl, serve):
    point = labctl.point(serve(), "--concurrency 1 --max-duration 1s --input-tokens 16 --output-tokens 4")
    assert any("not yet steady" in warning for warning in point["warnings"])


def test_a_spec_file_and_options_make_a_matrix(labctl, tmp_path):
    (tmp_path / "spec.yaml").write_text("Model: [a, b]\nurl: localhost:1\nrate: 1,2\noutput-tokens: 9\n")
    plan = json.loads(labctl("bench -f spec.yaml --rate 3,4 --dry-run --json").stdout)
    points = [{"load": {"rate": 3}}, {"load": {"rate": 4}}]
    assert [(run["model"], run["points"]) for run in plan["runs"]] == [("a", points), ("b", points)]
    assert plan["spec"]["output_tokens"] == 9
    assert not (tmp_path / "results").exists()
