"""What a cell holds, and which answers are listed."""

import json

import pytest

from labctl.measure.loadgen.sse import StreamedResponse
from labctl.studies.batch.reply_parser import parse_reply
from tests.studies.batch.conftest import table


def reply(deltas, ending):
    answer = StreamedResponse()
    answer.feed(b"HTTP/1.0 200 OK\r\n\r\n", 0)
    for choice in [*({"delta": each} for each in deltas), {"delta": {}, "finish_reason": ending}]:
        answer.feed(b"data: %b\n\n" % json.dumps({"choices": [choice]}).encode(), 0)
    return parse_reply(0, answer, 512)


def call(arguments, name=None, **more):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}, **more}]}


@pytest.mark.parametrize(
    ("deltas", "ending", "text", "warning", "error"),
    [
        ([{"content": [{"type": "thinking", "thinking": "Hm"}]}, {"content": "Paris"}], "stop", "Paris", "", ""),
        ([{"content": "<think>Hm"}, {"content": "</think>\n\nParis"}], "stop", "Paris", "", ""),
        ([{"content": "Par"}], "length", "Par", "length", ""),
        ([{"content": "Par"}], "content_filter", "Par", "content_filter", ""),
        ([{"content": "Par"}], "recitation", "Par", "other", ""),
        ([{"refusal": "I can"}, {"refusal": "not"}], "stop", "I cannot", "refusal", ""),
        ([], "stop", "", "empty", ""),
        ([], "content_filter", "", "", "content_filter"),
        ([{"content": "<think>Hm"}], "length", "", "", "reasoning_only"),
        ([{"reasoning": "Hm"}], "stop", "", "", "reasoning_only"),
        ([call("{", "f")], "tool_calls", '{"tool_calls": [{"name": "f", "arguments": "{"}]}', "bad_tool_call", ""),
    ],
)
def test_how_an_answer_ended(deltas, ending, text, warning, error):
    parsed = reply(deltas, ending)
    kinds = [(each or "").partition(":")[0] for each in (parsed.warning, parsed.error)]
    assert [parsed.text, *kinds] == [text, warning, error]


@pytest.mark.parametrize("second_index", [0, 1])
def test_tool_calls_are_joined(second_index):
    pieces = [call('{"city":', "weather", index=0, id="a"), call('"Paris"}', index=0)]
    parsed = reply([{"content": "Wait"}, *pieces, call("", "time", index=second_index, id="b")], "tool_calls")
    calls = [{"name": "weather", "arguments": {"city": "Paris"}}, {"name": "time", "arguments": {}}]
    assert (json.loads(parsed.text), parsed.warning) == ({"content": "Wait", "tool_calls": calls}, None)


def test_they_are_counted_and_listed(labctl, batch, echo):
    echo.reply = lambda prompt, body: {"a": "fine", "b": "x" * 99, "c": "", "d": "<think>" * 9}[prompt]
    (totals,) = json.loads(batch("input\na\nb\nc\nd\n", "--model m --max-tokens 20 --json", status=1).stdout)["models"]
    assert [totals[name] for name in ("answered", "warnings", "cut", "failed", "output_tokens")] == [3, 2, 1, 1, 44]
    listed = [row for kind in ("warnings", "errors") for row in table(labctl.folder / f"out.{kind}.csv")[1:]]
    assert [(row[0], row[3].partition(":")[0]) for row in listed] == [
        ("2", "length"),
        ("3", "empty"),
        ("4", "reasoning_only"),
    ]


def test_a_wrong_path_is_named(labctl, batch, echo):
    echo.reply = lambda prompt, body: (404, {})
    batch("input\na\n", status=1)
    assert "/v1/chat/completions" in table(labctl.folder / "out.errors.csv")[1][3]
