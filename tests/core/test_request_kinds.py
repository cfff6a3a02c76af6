import pytest

from labctl.core.messages import user
from labctl.core.request_kinds import REQUEST_KINDS, kind_named_in, kind_of_body, without_route
from labctl.engines.triton.triton_api import TritonApi
from labctl.serving.endpoint import Endpoint
from tests.command import as_reported

CHAT, COMPLETIONS = REQUEST_KINDS["chat"], REQUEST_KINDS["completions"]
NEW_KIND = """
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
"""


def test_a_new_kind_needs_one_class_and_one_line(labctl, serve, tmp_path):
    # Python runs sitecustomize as each process starts, so the command and its workers both know the kind.
    (tmp_path / "sitecustomize.py").write_text(NEW_KIND)
    labctl.environment["PYTHONPATH"] = str(tmp_path)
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


@pytest.mark.parametrize("name", REQUEST_KINDS)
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
