"""Rows are sent as their format means, and the output keeps every cell."""

import gzip
import json

import pyarrow
import pyarrow.parquet

from labctl.core.messages import user
from tests.studies.batch.conftest import table

TOOLS = [{"type": "function", "function": {"name": "f"}}]
BODY = {"messages": [{"role": "system", "content": "own"}, user("hi")], "tools": TOOLS, "temperature": 0.7}
LINE = {"custom_id": "1", "url": "/v1/chat/completions", "body": BODY | {"max_tokens": 9}}


def test_an_openai_batch_file_with_gzip(labctl, echo):
    (labctl.folder / "in.jsonl.gz").write_bytes(gzip.compress(json.dumps(LINE).encode()))
    labctl(f"batch in.jsonl.gz --model m --url {echo.url}")
    assert {name: echo.bodies[0][name] for name in LINE["body"]} == LINE["body"]
    assert json.loads((labctl.folder / "in-answers.jsonl").read_text()) == LINE | {"m": "hi"}


def test_a_given_option_overrides_the_row_and_says_so(batch, echo):
    result = batch(json.dumps(LINE), "--model m --temperature 0 --max-tokens 5 --system given", "in.jsonl")
    (body,) = echo.bodies
    assert ([each["content"] for each in body["messages"]], body["temperature"], body["max_tokens"]) == (
        ["given", "hi"],
        0,
        5,
    )
    assert result.stderr.count("overrides") == 3


def test_alpaca_in_parquet(labctl, batch, echo):
    rows = [
        {"instruction": "Translate", "input": "hi", "output": "x"},
        {"instruction": "Sing", "input": "", "output": "y"},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), labctl.folder / "in.parquet")
    batch(None, name="in.parquet")
    assert table(labctl.folder / "out.csv")[1:] == [
        ["Translate", "hi", "x", "Translate\n\nhi"],
        ["Sing", "", "y", "Sing"],
    ]


def test_the_expected_answer_is_never_sent(batch, echo):
    result = batch("input,system\nhi,Linux\n", "--model m --expected system")
    assert (echo.bodies[0]["messages"], "system" in result.stderr) == ([user("hi")], False)
