"""`--endpoint embeddings` and `rerank`, against a server whose timings are known."""

import json

import pytest
from pytest import approx

from labctl.core.request_kinds import REQUEST_KINDS
from labctl.engines import ENGINES
from tests.command import as_recommended
from tests.specs import parse_spec

LOAD = "--concurrency 2 --requests 12 --warmup 0"
KINDS = pytest.mark.parametrize("kind", ["embeddings", "rerank"])


def batches(server, size):
    texts = (each["body"].get("input") or each["body"]["documents"] for each in server.log()["requests"])
    return [each for each in texts if len(each) == size]


@KINDS
def test_each_text_has_the_exact_length_and_cost_counts_input_tokens(labctl, serve, kind):
    server = serve(ttft_s=0.02, gap_s=0.001)
    run = labctl.run(server, f"--endpoint {kind} --batch-size 4 --input-tokens 40 {LOAD} --price url=3.6 --slo e2e=9s")
    (point,) = run["points"]

    assert (point["ok"], point["slo_met"], point["texts_per_request"]) == (12, True, 4)
    assert point["input_tokens"]["mean"] == point["input_tokens"]["max"] == 160
    assert point["e2e_ms"]["p50"] >= 24
    assert point["texts_per_s"] == approx(4 * point["requests_per_s"])
    assert point["input_tokens_per_s"] == approx(160 * point["requests_per_s"])
    assert point["cost_per_mtok"] == approx(1000 / point["input_tokens_per_s"])
    assert {point["output_tokens_per_s"], point["ttft_ms"]["p50"], run["spec"]["output_tokens"]} == {None}
    assert len({text for batch in batches(server, 4) for text in batch}) == 48


@KINDS
def test_a_missing_result_fails_its_request(labctl, serve, kind):
    point = labctl.point(serve(fault="one_missing"), f"--endpoint {kind} --batch-size 3 {LOAD}", status=1)
    assert (point["ok"], point["failures"]["malformed"]["count"]) == (0, 12)
    assert "for 3 text(s)" in point["failures"]["malformed"]["message"]


def test_a_server_that_cuts_the_texts_gives_no_valid_point(labctl, serve):
    point = labctl.point(serve(stops_after=128), f"--endpoint embeddings --input-tokens 200 {LOAD}", status=1)
    assert point["problems"][0].startswith("input length was 128.0 tokens, not the 200.0 requested")


@KINDS
def test_each_row_of_a_prompts_file_is_one_text(labctl, serve, tmp_path, kind):
    (tmp_path / "texts.txt").write_text("".join(f"This is text {number}\n" for number in range(36)))
    point = labctl.point(server := serve(), f"--endpoint {kind} --batch-size 3 --prompts texts.txt {LOAD}")
    assert {int(text.split()[-1]) for batch in batches(server, 3) for text in batch} == set(range(36))
    assert point["repeated_prompts"] == 0


def test_tables_and_reports_have_no_figures_of_generation(labctl, serve, tmp_path):
    server = serve(ttft_s=0.02)
    command = f"bench --model m --url {server.url} --endpoint embeddings --concurrency 2 --requests 12 --price url=1"
    shown = [labctl(f"{command} --batch-size {size}").stdout for size in (2, 4)]
    labctl("report -o report.html")
    shown += [labctl("report").stdout, labctl("report --rate 100").stdout, (tmp_path / "report.html").read_text()]
    for text in shown:
        assert "e2e" in text.lower()
        assert [word for word in ("TTFT ", "TPOT ", "output tokens", "per user") if word in text] == []
    assert "texts/s" in shown[0]
    assert shown[2].count("per million input tokens") == 2, "two batch sizes are two workloads"


def test_size_sends_only_probes(labctl, serve):
    server = serve(ttft_s=0.02, gap_s=0, slots=2)
    command = f"size --model m --url {server.url} --endpoint embeddings --slo e2e=1ms --json"
    (run,) = json.loads(labctl(command, status=as_recommended).stdout)["runs"]
    assert (run["calibration"], run["capacity"]["per_s"], run["capacity"]["binding"]) == (None, 0, "e2e")


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("bench --gpu local --rate 1 --engine triton", "cannot start Triton for --endpoint embeddings"),
        ("bench --gpu local --rate 1 --tool genai-perf", "genai-perf cannot send"),
        ("bench --gpu local --rate 1 --tool aiperf", "aiperf cannot send"),
        ("bench --gpu local --rate 1 --output-tokens 5", "--output-tokens does not apply"),
        ("bench --gpu local --rate 1 --turns 2", "--turns does not apply"),
        ("size --gpu local", "such as e2e=200ms"),
        ("calibrate --gpu local", "works only with generated text"),
        ("tune --gpu local --slo e2e=1s", "works only with generated text"),
        ("batch rows.txt --gpu local", "works only with generated text"),
    ],
)
def test_an_unsupported_pairing_is_refused_before_anything_starts(labctl, tmp_path, command, reason):
    (tmp_path / "rows.txt").write_text("Hello\n")
    assert reason in labctl.refusal(f"{command} --model ./absent --endpoint embeddings")
    assert not (tmp_path / "results").exists()


def test_engines_are_sized_for_whole_texts_and_batches():
    options = {"model": "m", "gpu": "l4", "endpoint": "embeddings", "concurrency": "8", "batch_size": 64}
    spec = parse_spec(options)
    vllm, llamacpp = (ENGINES[name].sized_settings(spec, {}, 4096, {}) for name in ("vllm", "llamacpp"))
    assert spec.load_tool == "builtin"
    assert (vllm["runner"], vllm["max_num_seqs"], vllm["enable_prefix_caching"]) == ("pooling", 512, False)
    assert vllm["max_num_batched_tokens"] == vllm["max_model_len"] == 4096
    assert llamacpp["ubatch_size"] == llamacpp["max_num_batched_tokens"] >= 4096


@pytest.mark.parametrize(
    ("kind", "answer", "tokens"),
    [
        ("embeddings", {"data": [{"embedding": "AAAA"}], "usage": {"total_tokens": 7}}, 7),
        ("embeddings", {"data": [{"embedding": [0.5]}]}, None),
        ("rerank", [{"score": 0.5, "index": 0, "meta_info": {"prompt_tokens": 9}}], 9),
    ],
)
def test_the_answers_of_other_servers_are_read(kind, answer, tokens):
    assert REQUEST_KINDS[kind].parse_document(json.dumps(answer).encode(), 1) == tokens


@pytest.mark.parametrize("vector", [None, [], [None, None], ""])
def test_a_vector_without_numbers_does_not_count(vector):
    with pytest.raises(ValueError, match="0 vector"):
        REQUEST_KINDS["embeddings"].parse_document(json.dumps({"data": [{"embedding": vector}]}).encode(), 1)
