"""The real genai-perf and AIPerf, against a server of known timings."""

import json
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from labctl.measure.tools import genaiperf
from tests.command import records

pytestmark = pytest.mark.timeout(600)  # The first use installs the tool.
TOOLS = ["genai-perf", pytest.param("aiperf", marks=pytest.mark.slow)]


@pytest.mark.wall_clock
@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("load", ["--rate 20", pytest.param("--concurrency 12", marks=pytest.mark.slow)])
def test_a_tool_agrees_with_the_builtin_one(labctl, serve, tool, load):
    options = f"{load} --requests 61 --input-tokens 32 --output-tokens 16 --seed 1 --warmup 0"
    builtin = labctl.point(serve(ttft_s=0.6, gap_s=0.04), options)
    run = labctl.run(server := serve(ttft_s=0.6, gap_s=0.04), f"{options} --tool {tool}")
    (point,) = run["points"]
    assert (run["tool"], point["tool"], point["ok"], point["input_tokens"]["mean"]) == (tool, None, 61, 32)
    for metric in ("ttft_ms", "tpot_ms"):
        assert point[metric]["p50"] == approx(builtin[metric]["p50"], rel=0.03)
    assert point["output_tokens_per_s"] == approx(builtin["output_tokens_per_s"], rel=0.03)
    assert len({tuple(entry["words"]) for entry in server.requests()}) == len(server.requests()) >= 61
    assert list((Path(run["path"]) / "tool" / "000").rglob("profile_export*"))
    if "rate" in load:
        gaps_s = np.diff([entry["received_s"] for entry in server.requests()])
        assert (gaps_s.mean(), gaps_s.std()) == (approx(0.05, rel=0.1), approx(0.05, rel=0.4))


@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_sends_the_users_prompts_once_each_to_completions(labctl, serve, tmp_path, tool):
    texts = [f'{n} "$(id)" {{{{x}}}}\n🦙' for n in range(6)]
    (tmp_path / "p.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts + texts))
    options = f"--tool {tool} --concurrency 1 --prompts p.jsonl --output-tokens 3 --endpoint completions --warmup 1"
    assert labctl.point(server := serve(), options)["tool"] is None
    assert sorted(entry["body"]["prompt"] for entry in server.requests()[-6:]) == texts


def test_when_genai_perf_gives_up_the_builtin_tool_measures_and_says_so(labctl, serve):
    server = serve(fault="http_500", fault_every=5)
    point = labctl.point(server, "--tool genai-perf --rate 20 --requests 20 --output-tokens 4 --warmup 0")
    assert (point["tool"], point["ok"], point["failed"]) == ("builtin", 16, 4)
    causes = ("OpenAI response returns HTTP code 500", "a request failed, and perf_analyzer hung")
    assert any(f"genai-perf gave up: {cause}" in point["warnings"][-1] for cause in causes)


def test_a_genai_perf_that_hangs_before_it_names_the_cause_is_not_waited_for(labctl, serve, tmp_path):
    said = "Failed to retrieve results from inference request."
    (tmp_path / "genai-perf").write_text(f"#!/bin/sh\necho '{said}'\nexec sleep 3600\n")
    (tmp_path / "genai-perf").chmod(0o755)
    labctl.environment["PATH"] = f"{tmp_path}:{labctl.environment['PATH']}"
    point = labctl.point(serve(), "--tool genai-perf --rate 20 --requests 4 --output-tokens 2 --warmup 0")
    assert "perf_analyzer hung" in point["warnings"][-1]


def test_a_genai_perf_that_hangs_after_giving_up_is_not_waited_for(labctl, serve, tmp_path):
    (tmp_path / "genai-perf").write_text("#!/bin/sh\necho 'Thread [0] had error: no room'\nexec sleep 3600\n")
    (tmp_path / "genai-perf").chmod(0o755)
    labctl.environment["PATH"] = f"{tmp_path}:{labctl.environment['PATH']}"
    point = labctl.point(serve(), "--tool genai-perf --rate 20 --requests 4 --output-tokens 2 --warmup 0")
    assert point["warnings"][-1].endswith("gave up: no room")


@pytest.mark.slow
def test_aiperfs_failures_become_records(labctl, serve):
    server = serve(fault="http_500", fault_every=5)
    run = labctl.run(server, "--tool aiperf --concurrency 2 --requests 10 --output-tokens 4 --warmup 0")
    assert [(each["cause"], each["message"][:6]) for each in records(run) if each["cause"]] == [
        ("http_500", "out of")
    ] * 2


@pytest.mark.slow
def test_extra_flags_reach_the_tool(labctl, serve):
    options = "--tool genai-perf --concurrency 1 --requests 2 --output-tokens 2 --tool-arg '--extra-inputs top_k:7'"
    labctl.point(server := serve(), options)
    assert server.requests()[-1]["body"]["top_k"] == 7


@pytest.mark.parametrize(
    "options", ["--turns 2", "--header 'A: b'", "--workers 2", "--requests 200000", "--prompts p.txt --requests 3"]
)
def test_what_a_tool_cannot_do_is_refused_beforehand(labctl, tmp_path, options):
    (tmp_path / "p.txt").write_text("one\ntwo\n")
    assert "--tool builtin" in labctl.refusal(f"bench --model m --url 127.0.0.1:1 --rate 1 --tool genai-perf {options}")


def test_an_export_that_is_cut_inside_a_character_is_read_whole(tmp_path):
    event = 'data: {"choices": [{"text": "🦙", "finish_reason": "stop"}]}\n\n'.encode()
    cut = event.index(b"\xf0") + 2
    reads = [{"response": part.decode(errors="surrogateescape")} for part in (event[:cut], event[cut:])]
    request = {"timestamp": 0, "request_inputs": {"payload": "{}"}, "response_timestamps": [10**6, 10**9]}
    export = json.dumps({"experiments": [{"requests": [request | {"response_outputs": reads}]}]}, ensure_ascii=False)
    (tmp_path / "export").write_bytes(export.encode(errors="surrogateescape"))
    (sent,) = genaiperf.read_export(tmp_path / "export")
    assert (sent.response.content.decode(), sent.response.times_s[0] - sent.sent_s) == ("🦙", approx(1))
