"""Images, tool calls, JSON schemas and speculative decoding."""

import base64
import io
import json
import shlex

import pytest
from PIL import Image
from pytest import approx

from labctl import engines
from labctl.core.errors import InputError
from labctl.core.messages import plain_text
from labctl.core.request_kinds import REQUEST_KINDS
from labctl.measure.answer_check import outcome_of
from labctl.measure.loadgen.exchange import StructuredAnswer
from labctl.spec.variants import variants_of
from labctl.workload import inputs
from labctl.workload.conversations import Prompt, Workload
from labctl.workload.images import Images
from labctl.workload.tokenizer import Tokenizer
from tests.small_models import MODEL
from tests.specs import parse_spec

LOAD = "--concurrency 1 --requests 6 --warmup 0 --output-tokens 4"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
AS_JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}}
TOOLS = {"tools": [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]}


def body_options(fields):
    return " ".join(f"--body {shlex.quote(f'{name}={json.dumps(value)}')}" for name, value in fields.items())


def call(name, arguments):
    return {"index": 0, "function": {"name": name, "arguments": arguments}}


def test_every_image_has_other_pixels_and_its_tokens_add_to_the_input(labctl, serve):
    server = serve(ttft_s=0.01, image_tokens=100)
    point = labctl.point(server, f"{LOAD} --input-tokens 30 --images 2 --image-size 64x48")
    assert (point["input_tokens"]["mean"], point["image_tokens"]) == (230, 200)

    parts = [part for each in server.requests() for part in each["body"]["messages"][0]["content"][1:]]
    images = [Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2]))) for part in parts]
    assert {image.size for image in images} == {(64, 48)}
    assert len({image.tobytes() for image in images}) == 12


@pytest.mark.parametrize(
    ("config", "reason"),
    [({}, "counts no tokens for the images"), ({"image_tokens": 100, "context": 150}, "lower --images")],
)
def test_images_that_the_server_ignores_or_has_no_room_for_are_refused(labctl, serve, config, reason):
    server = serve(ttft_s=0.01, **config)
    assert reason in labctl.refusal(f"bench --model m --url {server.url} {LOAD} --input-tokens 60 --images 1")
    assert server.requests() == []


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--gpu local --images 1", "cannot start llama.cpp for images"),
        ("--gpu local --images 1 --endpoint completions", "--images needs --endpoint chat"),
        ("--gpu local --images 1 --image-size 10x10", "as in 1024x768"),
        (f"--gpu local --engine triton {body_options(AS_JSON)}", "Triton cannot call tools"),
        (f"--gpu local {body_options({'guided_json': {'type': 5}})}", "JSON schema that is not valid"),
    ],
)
def test_what_cannot_be_served_is_refused_before_anything_starts(labctl, options, reason):
    assert reason in labctl.refusal(f"bench --model ./absent --rate 1 {options}")


def test_vllm_needs_a_parser_for_tool_calls():
    vllm, options = engines.ENGINES["vllm"], {"model": "m", "gpu": "l4", "rate": "1"}
    vllm.check_requests(parse_spec(options | {"set": "tool_call_parser=hermes"}), False, [TOOLS])
    with pytest.raises(InputError, match="tool_call_parser"):
        vllm.check_requests(parse_spec(options), False, [TOOLS])


def test_answers_are_checked_against_the_schema_and_their_length_is_not_forced(labctl, serve):
    answers = [[{"content": '{"city":'}, {"content": '"Oslo"}'}]] * 2 + [[{"content": '{"city":1}'}]]
    server = serve(ttft_s=0.01, answers=answers, finish_reason="stop", stops_after=3)
    point = labctl.point(server, f"{LOAD} {body_options(AS_JSON)}")
    assert point["answer_outcomes"] == {"valid": 4, "schema_mismatch": 2}
    assert any("2 schema_mismatch" in each for each in point["warnings"])
    assert not any(each["body"].keys() & {"ignore_eos", "skip_special_tokens"} for each in server.requests())


def test_a_server_that_ignores_the_schema_gives_no_valid_point(labctl, serve):
    point = labctl.point(serve(ttft_s=0.01, finish_reason="stop"), f"{LOAD} {body_options(AS_JSON)}", status=1)
    assert point["problems"][0].startswith("most answers did not have the requested form (6 not_json)")


def test_only_the_prompts_that_have_tools_are_checked_and_not_forced(labctl, serve, tmp_path):
    rows = [{"text": f"Question {number}", **(TOOLS if number % 2 else {})} for number in range(6)]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    answer = [{"tool_calls": [call("weather", '{"city":')]}, {"tool_calls": [call(None, '"Oslo"}')]}]
    server = serve(ttft_s=0.01, answers=[answer], finish_reason="tool_calls")
    point = labctl.point(server, f"{LOAD} --prompts prompts.jsonl")
    assert point["answer_outcomes"] == {"valid": 3}
    assert all(("tools" in each["body"]) != ("ignore_eos" in each["body"]) for each in server.requests())


@pytest.mark.parametrize(
    ("fields", "text", "calls", "ending", "outcome"),
    [
        (TOOLS, "It rains.", [], "stop", "no_call"),
        (TOOLS | {"tool_choice": "required"}, "It rains.", [], "stop", "missing_call"),
        (TOOLS | {"tool_choice": {"function": {"name": "time"}}}, "", [call("weather", "{}")], "stop", "wrong_tool"),
        (TOOLS, "", [call("time", "{}")], "stop", "wrong_tool"),
        (TOOLS, "", [call("weather", "{}")], "stop", "schema_mismatch"),
        (TOOLS, "", [call("weather", '{"ci')], "stop", "not_json"),
        (TOOLS, "", [call("weather", '{"ci')], "length", "cut"),
        ({"response_format": {"type": "json_object"}}, "[]", [], "stop", "schema_mismatch"),
        ({"structured_outputs": {"json": json.dumps(SCHEMA)}}, '{"city": ""}', [], "length", "valid"),
    ],
)
def test_the_outcome_of_an_answer(fields, text, calls, ending, outcome):
    assert outcome_of(StructuredAnswer(text, calls), fields, ending) == outcome


def test_only_plain_generation_is_simulated():
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]}]
    others = [
        (Workload(0, 9, 0), {}),
        (Workload(0, 9, 9), AS_JSON),
        (Workload(0, 9, 9, images=Images.of_size(1, 32, 32)), {}),
        (Workload(0, 9, 9, prompts=[Prompt(picture)]), {}),
    ]
    assert inputs.can_be_simulated(Workload(0, 9, 9), {"temperature": 0})
    assert not any(inputs.can_be_simulated(*each) for each in others)


def test_random_words_on_a_server_that_speculates_are_not_valid_unless_chosen(labctl, serve):
    server = serve(ttft_s=0.01, acceptance_rate=0.6)
    point = labctl.point(server, LOAD, status=1)
    assert point["acceptance_rate"] == approx(0.6)
    assert "--text natural" in point["problems"][0]
    assert any("speculative" in each for each in labctl.point(server, f"{LOAD} --text random")["warnings"])


def test_all_variants_get_natural_text_if_one_speculates():
    options = {"model": "m", "gpu": "l4", "rate": "1"}
    matrix = parse_spec(options | {"vary": {"speculative_config": [None, {"method": "ngram"}]}})
    assert [each.spec.text for each in variants_of(matrix)] == ["natural", "natural"]
    assert parse_spec(options | {"set": "spec-method=ngram"}).text == "natural"
    assert parse_spec(options | {"set": "specialize_active_lora=true"}).text is None


def test_natural_text_has_the_exact_length_and_never_the_same_beginning():
    tokenizer, chat = Tokenizer.named(MODEL), REQUEST_KINDS["chat"]
    workload = inputs.with_tokenizer(Workload(1, 400, 8, input_stddev=150), tokenizer, chat)
    workload = inputs.with_natural_text(workload, tokenizer)
    prompts = [workload.conversation(0, index) for index in range(200)]
    assert [tokenizer.count_prompt(each.messages, chat) for each in prompts] == [each.input_tokens for each in prompts]
    assert len({tuple(plain_text(each.messages).split()[:3]) for each in prompts}) == 200
    assert sum(plain_text(each.messages).endswith("Answer in detail.") for each in prompts) > 180


def test_sglangs_acceptance_rate_is_averaged_over_its_engines():
    page = "".join(f'sglang:spec_accept_rate{{dp_rank="{rank}"}} {rate}\n' for rank, rate in enumerate((0.4, 0.6)))
    assert engines.read_metrics(page)["acceptance_rate"] == approx(0.5)
