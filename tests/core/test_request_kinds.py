import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from labctl.core.messages import user
from labctl.core.records import Record
from labctl.core.request_kinds import REQUEST_KINDS, kind_named_in, kind_of_body, without_route
from labctl.core.results import Load
from labctl.engines.triton.triton_api import TritonApi
from labctl.metrics.columns import RecordColumns
from labctl.metrics.point_summary import summarise
from labctl.serving.endpoint import Endpoint
from tests.command import as_reported

CHAT, COMPLETIONS = REQUEST_KINDS["chat"], REQUEST_KINDS["completions"]
NEW_KINDS = """
import json

from labctl.core.errors import InputError
from labctl.core.messages import plain_text, user
from labctl.core.request_kinds import REQUEST_KINDS, RequestKind


class ShoutKind(RequestKind):
    name = "shout"
    route = "loud/completions"
    prompt_field = "prompt"
    tool_endpoint_type = "completions"
    uses_chat_template = False

    def prompt(self, messages):
        return plain_text(messages).upper()

    def messages(self, prompt):
        return [user(prompt.lower())]

    def check_prompt(self, messages, fields, where):
        if "?" in plain_text(messages):
            raise InputError(f"{where} is a question")


REQUEST_KINDS["shout"] = ShoutKind()


class ScoreKind(ShoutKind):
    name = "score"
    route = "score"
    prompt_field = "text"
    latencies = ("e2e",)

    def request_fields(self, messages, length_field, output_tokens):
        return {"text": self.prompt(messages)}

    def shared_fields(self, forces_length):
        return {"scale": 10}

    def parse_document(self, body, texts):
        document = json.loads(body)
        if not document["scores"]:
            raise ValueError("no scores")
        return document["words"]


REQUEST_KINDS["score"] = ScoreKind()
"""
SCORE_S = 0.05


class Scorer(BaseHTTPRequestHandler):
    """Answers with one JSON document, in several reads. The word BAD or CUT in a text spoils its answer."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, body))
        words = body["text"].split()
        answer = json.dumps({"scores": [] if words[-1] == "BAD" else [0.5] * 20_000, "words": len(words)}).encode()
        self.close_connection = words[-1] == "CUT"
        self.send_response(200)
        self.send_header("Content-Length", len(answer) + self.close_connection)
        self.end_headers()
        self.wfile.write(answer[:10])
        time.sleep(SCORE_S)
        self.wfile.write(answer[10:])


@pytest.fixture
def scorer():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scorer) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def labctl(labctl, tmp_path):
    # Python runs sitecustomize as each process starts, so the command and its workers both know the kinds.
    (tmp_path / "sitecustomize.py").write_text(NEW_KINDS)
    labctl.environment |= {"PYTHONPATH": str(tmp_path), "PYTHONWARNINGS": "error::RuntimeWarning"}
    return labctl


def test_a_new_kind_needs_one_class_and_one_line(labctl, serve, tmp_path):
    server = serve(base="/v1/loud")
    options = "--endpoint shout --concurrency 2 --requests 4 --warmup 0 --output-tokens 4"

    run = labctl.run(server, f"{options} --input-tokens 20", status=as_reported)
    (point,) = run["points"]
    assert (run["spec"]["endpoint"], point["ok"], point["input_tokens"]["mean"]) == ("shout", 4, 20)
    assert {(each["url"], each["body"]["prompt"].isupper()) for each in server.requests()} == {
        ("/v1/loud/completions", True)
    }

    (tmp_path / "prompts.txt").write_text("Hello\nWhy?\n")
    message = labctl.refusal(f"bench --model m --url {server.url} {options} --prompts prompts.txt")
    assert message == "prompts.txt, line 2 is a question"


def test_a_kind_whose_answer_is_one_document_has_only_an_e2e_latency(labctl, scorer):
    options = "--endpoint score --concurrency 2 --requests 20 --warmup 0 --input-tokens 20 --slo e2e=60s"
    point = labctl.point(scorer, options, status=as_reported)

    # Only a busy machine can make it invalid.
    assert [each for each in point["problems"] if "client lagged" not in each] == []
    assert (point["ok"], point["failed"], point["slo_met"], point["input_tokens"]["mean"]) == (20, 0, True, 20)
    assert point["e2e_ms"]["p50"] >= SCORE_S * 1000
    assert 0 < point["requests_per_s"] <= 2 / SCORE_S
    missing = ("ttft_ms", "ttfat_ms", "tpot_ms", "itl_ms", "output_tokens")
    assert {point["output_tokens_per_s"], *(value for name in missing for value in point[name].values())} == {None}
    assert {(path, *sorted(body)) for path, body in scorer.requests} == {("/v1/score", "model", "scale", "text")}


def test_a_document_that_is_wrong_or_incomplete_fails_its_request(labctl, scorer, tmp_path):
    (tmp_path / "prompts.txt").write_text("This one is good\nIt is bad\nIt is cut\n")
    options = "--endpoint score --concurrency 1 --requests 3 --warmup 0 --prompts prompts.txt"
    point = labctl.point(scorer, options, status=as_reported)
    assert (point["ok"], sorted(point["failures"])) == (1, ["malformed", "truncated"])


def test_an_slo_on_a_latency_that_the_kind_lacks_is_refused_before_any_request(labctl, scorer):
    message = labctl.refusal(f"bench --model m --url {scorer.url} --endpoint score --rate 1 --slo e2e=1s,ttft=1s")
    assert message == "--slo cannot limit ttft, which --endpoint score does not have; limit e2e instead"
    assert scorer.requests == []


def test_a_later_slo_on_a_latency_that_the_records_lack_is_not_met():
    columns = RecordColumns(Record(start_s=at_s, last_s=at_s + 1, end_s=at_s + 1) for at_s in range(10))
    verdicts = [summarise(columns, Load(concurrency=1), {name: 2}).slo_met for name in ("ttft", "tpot", "e2e")]
    assert verdicts == [None, None, True]


@pytest.mark.parametrize("name", ["chat", "completions"])
def test_a_request_that_was_sent_can_be_read_back(name):
    kind = REQUEST_KINDS[name]
    endpoint = Endpoint("http://host/api", "m", kind)
    body = endpoint.payload([user("Hi")], 5)
    assert (kind.name, kind_of_body(body), without_route(endpoint.path)) == (name, kind, "/api")
    assert kind.messages(body[kind.prompt_field]) == [user("Hi")]


@pytest.mark.parametrize(
    ("label", "kind"),
    [("openai-chat", CHAT), ("chat_completions", CHAT), ("text_completions", COMPLETIONS), ("vllm", COMPLETIONS)],
)
def test_the_labels_of_other_tools_are_understood(label, kind):
    assert kind_named_in(label) is kind


@pytest.mark.parametrize(("kind", "text"), [(CHAT, '[{"role":"user","content":"Hi"}]'), (COMPLETIONS, "Hi")])
def test_triton_gets_either_kind_as_text_and_no_cache_salt(kind, text):
    endpoint = Endpoint("http://host", "org/model", kind, TritonApi())
    assert endpoint.path == "/v2/models/model/generate_stream"
    assert endpoint.payload([user("Hi")], 5, {"cache_salt": "s", "top_k": 2}) == {
        "text_input": text,
        "max_new_tokens": 5,
        "top_k": 2,
        "stream": True,
        "ignore_eos": True,
    }
