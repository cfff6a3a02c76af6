import json
import socket

import pytest
from pytest import approx

from labctl.core.request_kinds import REQUEST_KINDS
from labctl.engines import read_metrics
from labctl.serving.endpoint import Endpoint
from labctl.sites.url import look_up
from tests.measure.test_sse import CAPTURES
from tests.small_models import MODEL
from tests.standins.tls import terminating

FEW = "--concurrency 2 --requests 4 --warmup 0 --input-tokens 48 --output-tokens 4"
KEY = "sk-very-secret-key"


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("", "/v1/models"),
        ("/v1/", "/v1/models"),
        ("/v1/chat/completions", "/v1/models"),
        ("/team/a", "/team/a/models"),
        ("/chat/completions", "/models"),
        ("/v1beta/openai?version=2", "/v1beta/openai/models?version=2"),
    ],
)
def test_a_url_may_stop_anywhere(path, expected):
    assert Endpoint(f"http://host{path}", "m").api_path("models") == expected


def test_completions_with_extra_headers_and_fields(labctl, serve):
    server = serve()
    point = labctl.point(server, f"{FEW} --endpoint completions --header 'x-team: a b' --body temperature=0.5")
    entry = server.requests()[0]
    assert (entry["url"], entry["headers"]["x-team"], entry["body"]["temperature"]) == ("/v1/completions", "a b", 0.5)
    assert (len(entry["body"]["prompt"].split()), point["input_tokens"]["mean"]) == (48, 48)


def test_https_is_verified(labctl, serve, tmp_path):
    server = serve()
    with terminating(server.port, tmp_path / "ca.pem") as server.url:
        assert labctl.point(server, FEW.replace("48", "20000"), "--ca-cert=ca.pem")["ok"] == 4
        assert "--ca-cert" in labctl.refusal(f"bench --model m --url {server.url} {FEW}", status=1)
    with terminating(server.port, tmp_path / "ca.pem", name="other.example") as url:
        assert "mismatch" in labctl.refusal(f"bench --model m --url {url} --ca-cert ca.pem {FEW}", status=1)


def test_secrets_reach_the_server_and_nothing_else(labctl, serve, tmp_path):
    server = serve(api_key=KEY)
    labctl.environment["LABCTL_API_KEY"] = KEY
    options = f"--url {server.url}/v1?key={KEY} --header 'X-Token: {KEY}' --body api_key={KEY} {FEW}"
    results = [labctl(f"bench --model m {options} {more}") for more in ("", "--json", "--dry-run --json")]
    assert server.requests()[0]["headers"]["x-token"] == KEY
    assert [run["points"][0]["ok"] for run in labctl.stored()] == [4, 4]
    assert not any(KEY in result.stdout + result.stderr for result in results)
    assert not any(KEY.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_a_wrong_key_that_the_server_echoes_is_hidden(labctl, serve):
    labctl.environment["MINE"] = KEY
    message = labctl.refusal(f"bench --model m --url {serve(api_key='other').url} --api-key-env MINE {FEW}")
    assert "HTTP 401: Incorrect key: Bearer <hidden>" in message


def test_openais_key_goes_to_no_other_server(labctl, serve):
    labctl.environment["OPENAI_API_KEY"] = KEY
    labctl.point(server := serve(), FEW)
    assert "authorization" not in server.requests()[0]["headers"]


def test_fields_that_the_server_refuses_are_left_out(labctl, serve):
    run = labctl.run(serve(refuses=["skip_special_tokens", "ignore_eos", "max_tokens"]), FEW)
    assert run["points"][0]["ok"] == 4
    assert "rejects ignore_eos" in run["notes"][0]


@pytest.mark.parametrize("names_refused", [True, False])
@pytest.mark.parametrize("options", ["", "--body ignore_eos=false"])
def test_a_hosted_api_gives_the_lengths_that_came(labctl, serve, options, names_refused):
    server = serve(refuses=["skip_special_tokens", "ignore_eos"], names_refused=names_refused, stops_after=3)
    point = labctl.point(server, f"{FEW} {options}")
    assert (point["valid"], point["ok"], point["output_tokens"]["mean"]) == (True, 4, 3)


def test_a_server_that_refuses_a_limit_of_one_token_is_measured(labctl, serve):
    point = labctl.point(serve(least_max_tokens=4), FEW)
    assert (point["ok"], point["input_tokens"]["mean"]) == (4, 48)


def test_a_url_with_a_path_is_the_base_url_and_an_error_shows_the_path_tried(labctl, serve):
    url = serve(base="/api").url
    assert labctl(f"bench --model m --url {url}/api {FEW}").stdout.count("valid") == 1
    assert f"{url}/other/chat/completions answered HTTP 404" in labctl.refusal(
        f"bench --model m --url {url}/other {FEW}"
    )


def test_a_bare_host_whose_api_is_at_the_root_is_measured_there(labctl, serve):
    server = serve(base="")
    assert labctl.point(server, FEW)["ok"] == 4
    assert {entry["url"] for entry in server.requests()} == {"/chat/completions"}


@pytest.mark.parametrize(
    ("config", "path", "expected"),
    [
        ({"base": ""}, "/?key=k", "/completions?key=k"),
        ({"base": ""}, "/v1", "/v1/completions"),
        ({"base": "", "list_models": False}, "", "/v1/completions"),
        ({}, "", "/v1/completions"),
    ],
)
def test_the_root_is_used_only_for_a_bare_host_that_lists_its_models_there(serve, config, path, expected):
    assert look_up(Endpoint(serve(**config).url + path, "m", REQUEST_KINDS["completions"])).endpoint.path == expected


def test_without_usage_the_tokenizer_counts_and_adds_no_special_token(labctl, serve):
    point = labctl.point(serve(usage=False, tokens_per_chunk=2), f"{FEW} --tokenizer {MODEL}")
    assert (point["tokens_from"], point["input_tokens"]["mean"], point["output_tokens"]["mean"]) == ("tokenizer", 48, 4)


def test_without_usage_or_a_tokenizer_nothing_is_guessed(labctl, serve, hub):
    assert "pass --tokenizer" in labctl.refusal(f"bench --model m --url {serve(usage=False).url} {FEW}")


def test_an_unreachable_endpoint(labctl):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert f"cannot reach http://{address}" in labctl.refusal(f"bench --model m --url {address} {FEW}", status=1)


@pytest.mark.parametrize("list_models", [True, False])
@pytest.mark.parametrize(
    ("options", "word"), [("--model nope", "nope"), ("--model m --input-tokens 2000", "lower --input-tokens")]
)
def test_a_wrong_model_or_too_long_a_prompt_is_refused_before_any_load(labctl, serve, list_models, options, word):
    server = serve(context=1024, list_models=list_models)
    assert word in labctl.refusal(f"bench --url {server.url} --rate 1 {options}")
    assert len(server.requests()) <= 1
    assert labctl.stored() == []


def test_the_json_has_the_keys_that_scripts_rely_on(labctl, serve):
    result = labctl(f"bench --json --model m --url {serve().url} {FEW} --price url=3.6 --slo e2e=9s")
    (run,) = json.loads(result.stdout)["runs"]
    assert [run[key] for key in ("model", "gpu", "engine", "tool")] == ["m", "url", "vllm", "builtin"]
    (point,) = run["points"]
    assert (point["load"], point["slo_attainment"]) == ({"concurrency": 2}, 1)
    assert point["cost_per_mtok"] == approx(1000 / point["output_tokens_per_s"])
    for metric in ("ttft_ms", "tpot_ms", "itl_ms", "e2e_ms", "input_tokens", "output_tokens"):
        assert list(point[metric]) == ["mean", "p50", "p90", "p95", "p99", "max"]


def test_real_metrics_pages():
    vllm, llamacpp = (read_metrics((CAPTURES / name / "metrics.http").read_text()) for name in ("vllm", "llama.cpp"))
    assert llamacpp == {"requests_running": 0, "requests_waiting": 0}
    counters = {"prefix_cache_queries": 139, "prefix_cache_hits": 0, "preemptions": 0}
    gauges = {name: value for name, value in vllm.items() if not name.startswith("engine_")}
    assert gauges == llamacpp | counters | {"kv_cache_use": 0}
