"""A file is read as its format means, or refused with the cause. Nothing that changes a request is dropped."""

import gzip
import json
import os

import pyarrow.parquet
import pytest

from labctl.core.errors import InputError
from labctl.core.messages import plain_text, user
from labctl.core.request_kinds import DEFAULT_KIND
from labctl.files.table_reader import TableFile
from labctl.files.text import FileLimits
from labctl.workload import inputs
from labctl.workload.conversations import Prompt, Workload
from labctl.workload.prompts_file import PromptReader, read_prompts
from labctl.workload.tokenizer import Tokenizer
from labctl.workload.trace_file import read_trace
from tests.specs import parse_spec

FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}


@pytest.fixture
def file(tmp_path):
    def write(content, name="p.jsonl"):
        if isinstance(content, list):
            content = "\n".join(map(json.dumps, content))
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def texts(path, **options):
    return [plain_text(prompt.messages) for prompt in read_prompts(path, **options)]


def streamed(path, column=None):
    reader = PromptReader(column, prefer="input")
    with TableFile(path).opened(reader.expected_header) as (header, rows):
        reader.check_header(path, header)
        return [reader.prompt(dict(zip(header, cells, strict=True)), "") for cells in rows]


def files_of(**options):
    return inputs.read_files(parse_spec({"model": "m", "url": "localhost:1", **options}), seed=0)


@pytest.mark.parametrize("read", [read_prompts, streamed])
@pytest.mark.parametrize(
    ("row", "messages", "fields"),
    [
        ({"instruction": "Do", "input": "", "output": "x"}, [user("Do")], None),
        ({"instruction": "Do", "input": "Do", "text": "with the answer"}, [user("Do\n\nDo")], None),
        ({"instruction": "Do", "context": "it"}, [user("Do\n\nit")], None),
        (
            {"instruction": "Do", "system": "Be brief", "history": [["q", "a"]]},
            [{"role": "system", "content": "Be brief"}, user("q"), {"role": "assistant", "content": "a"}, user("Do")],
            None,
        ),
        (
            {"messages": [user("a")], "tools": TOOLS, "tool_choice": "auto", "temperature": 0, "top_p": 0.9},
            [user("a")],
            {"tools": TOOLS, "tool_choice": "auto", "temperature": 0, "top_p": 0.9},
        ),
        (
            {
                "conversations": [{"from": role, "value": "a"} for role in ("human", "function_call", "observation")],
                "tools": json.dumps([FUNCTION]),
            },
            [user("a")],
            {"tools": TOOLS},
        ),
        (
            {
                "custom_id": "r0",
                "url": "/v1/chat/completions",
                "body": {"model": "other", "stream": False, "messages": [user("a")], "new_option": 0.5},
            },
            [user("a")],
            {"new_option": 0.5},
        ),
        ({"prompt": [user("a")], "n": 7}, [user("a")], None),
        (
            {"text": "<image>a", "image": IMAGE["image_url"]["url"]},
            [{"role": "user", "content": [IMAGE, {"type": "text", "text": "a"}]}],
            None,
        ),
    ],
    ids=["Alpaca", "Alpaca's text", "Dolly", "history", "tools", "ShareGPT", "OpenAI batch", "TRL", "image"],
)
def test_a_row_gives_its_whole_request(file, read, row, messages, fields):
    (prompt,) = read(file([row]))
    assert json.loads(json.dumps([prompt.messages, prompt.fields])) == [messages, fields]


@pytest.mark.parametrize("read", [read_prompts, streamed])
def test_columns_of_a_table_become_fields_of_the_right_type(file, read):
    content = 'System;input;Temperature;stop;max_tokens;response_format\ns;a;0,5;1,;9;{"type":"json_object"}\n;b;;;;'
    first, second = read(file(content, "p.csv"))
    assert first.fields == {"temperature": 0.5, "stop": "1,", "response_format": {"type": "json_object"}}
    assert (plain_text(first.messages), first.output_tokens) == ("s\na", 9)
    assert (second.messages, second.fields, second.output_tokens) == ([user("b")], None, None)


def test_a_named_column_alone_is_the_text(file):
    path = file("instruction,input,text,Question\nw,x,y,z\nw,x,y,\n", "p.csv")
    assert streamed(path, "question") == [Prompt([user("z")]), None]


def test_batch_prefers_input_and_bench_prefers_text(file):
    path = file("input,text\na,b\n", "p.csv")
    assert (streamed(path)[0].messages, texts(path)) == ([user("a")], ["b"])


def test_a_function_call_that_is_sent_becomes_a_tool_call(file):
    turns = [("user", "q"), ("function_call", '{"name": "f", "arguments": {"a": 1}}'), ("observation", "rain")]
    (prompt,) = read_prompts(file([{"messages": [{"role": role, "content": text} for role, text in turns]}]))
    (call,) = prompt.messages[1]["tool_calls"]
    assert call["function"] == {"name": "f", "arguments": '{"a":1}'}
    assert prompt.messages[2] == {"role": "tool", "content": "rain", "tool_call_id": call["id"]}


def test_what_is_left_out_is_named(file):
    path = file("id,text,topic,seed\n1,a,x,3\n2,,y,4\n", "p.csv")
    assert files_of(prompts=path, rate=1).notes == [
        f"Left out 1 row(s) with no prompt, the first at {path}, line 3.",
        "Sent with the prompts, from their file: seed.",
        "In the prompts file, but not sent: topic.",
    ]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Prompts,\nid,text\n1,a\n2,b\n", ["a", "b"]),
        ("Prompts\nExported today\n\nid;text\n1;a\n2;b\n", ["a", "b"]),
        ("Prompts\n\ntext\na\nb\n", ["a", "b"]),
        ("text\nprompt\nb\n", ["prompt", "b"]),
        ("text\na\nWhich is it, text, or prompt\nb\n", ["a", "Which is it, text, or prompt", "b"]),
        ("prompts,type\na,text\nb,text\n", ["a", "b"]),
        (",text\n0,input\n1,b\n", ["input", "b"]),
        ('id\ttext\n1\t"def f():\n\treturn 1"\n', ["def f():\n\treturn 1"]),
    ],
)
def test_titles_headers_and_rows_are_told_apart(file, content, expected):
    assert texts(file(content, "p.csv")) == expected


@pytest.mark.parametrize("read", [read_prompts, streamed])
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.tsv", 'id\tinput\n1\t"Open\n2\tb\n3\t15"\n4\td\n', "line 2: a quote opens here and closes on line 4"),
        ("p.csv", "question,type\na,text\nb,text\n", "has no header"),
        ("p.csv", "input,temperature\na,warm\n", "cannot be sent as the request's temperature"),
        ("p.jsonl", [{"text": "a", "images": ["cat.png"]}], "must hold http"),
        ("p.jsonl", [{"messages": [user("a")], "n": 3}], "several answers"),
        ("p.jsonl", [{"custom_id": "a", "url": "/v1/embeddings", "body": {"input": "a"}}], "to /v1/embeddings"),
        ("p.jsonl", [{"messages": [{"role": "narrator", "content": "a"}]}], "unknown role 'narrator'"),
        ("p.jsonl.gz", gzip.compress(b'{"text": "a"}')[:-4], "not a complete gzip file"),
        ("p.parquet", "text\na\n", "as a Parquet file"),
        ("p.jsonl.zst", "", "unpack it first"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_sent_as_it_means_is_refused(file, read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(file(content, name))


@pytest.mark.parametrize("row", [{"text": "a", "tools": TOOLS}, {"messages": [{"role": "user", "content": [IMAGE]}]}])
def test_a_completions_request_cannot_carry_tools_or_images(file, row):
    with pytest.raises(InputError, match="needs --endpoint chat"):
        files_of(prompts=file([row]), rate=1, endpoint="completions")


def test_parquet_gzip_and_pipes_are_read(file, tmp_path):
    rows = [{"messages": [user("a")]}, {"messages": [user("b") | {"name": "me"}]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "p.parquet")
    for path in (tmp_path / "p.parquet", file(gzip.compress(json.dumps(rows).encode()), "p.json.gz")):
        for read in (read_prompts, streamed):
            assert [{"messages": prompt.messages} for prompt in read(path)] == rows
    reading, writing = os.pipe()
    os.write(writing, b"a\nb\n")
    os.close(writing)
    assert texts(tmp_path / f"/dev/fd/{reading}") == ["a", "b"]
    os.close(reading)


def test_the_size_limit_holds_for_the_unpacked_text(file):
    with pytest.raises(InputError, match="over the limit of 1 MiB"):
        TableFile(file(gzip.compress(b"a\n" * 10**6), "p.txt.gz"), limits=FileLimits(1 << 20)).text.check()


def test_bench_takes_an_encoding(file):
    path = file("text\n안녕\n".encode("euc-kr"), "p.csv")
    assert files_of(prompts=path, rate=1, encoding="euc-kr").prompts[0].messages == [user("안녕")]
    path = file("Timestamp,Request tokens,Response tokens\n0,5,6\n".encode("utf-16"), "t.csv")
    assert list(files_of(trace=path, encoding="utf-16").trace.input_tokens) == [5]


def trace_rows(times, key="timestamp", **more):
    return [
        {key: time, "input_length": 64, "output_length": 4, "hash_ids": [0, *range(3 * row + 1, 3 * row + 4)], **more}
        for row, time in enumerate(times)
    ]


def test_a_bailian_trace_is_in_seconds_and_blocks_of_16_tokens(file):
    files = files_of(trace=file(trace_rows([0, 1.5, 4], chat_id=1, parent_chat_id=-1)), speed=[1, 2])
    assert list(files.trace.offsets_s) == [0, 1.5, 4]
    assert files.trace_timing == (
        "Replaying 3 requests of the trace, recorded over 4.000 s at 0.5 requests/s. "
        "At --speed 2: 2.000 s at 1 requests/s."
    )
    first, second = (plain_text(Workload(1, 1, 1, trace=files.trace).conversation(0, n).messages) for n in (0, 1))
    assert first.split()[:16] == second.split()[:16]
    assert first.split()[16:19] != second.split()[16:19]


@pytest.mark.parametrize("times", [[0, 1.5, 4], [0, 1, 2, 3, 5], [1_700_000_000, 1_700_000_900]])
def test_mooncake_keys_with_seconds_must_state_the_unit(file, times):
    with pytest.raises(InputError, match="Rename `timestamp` to `timestamp_s`"):
        read_trace(file(trace_rows(times)))
    seconds, milliseconds = (read_trace(file(trace_rows(times, key))) for key in ("timestamp_s", "timestamp_ms"))
    assert (seconds.offsets_s[-1], seconds.block_tokens) == (times[-1] - times[0], 16)
    assert milliseconds.offsets_s[-1] == pytest.approx((times[-1] - times[0]) / 1000)


def test_a_salt_in_the_file_does_not_replace_that_of_the_point():
    workload = Workload(1, 1, 1, prompts=[Prompt([user("a")], fields={"cache_salt": "mine"})], cache_salt="point")
    assert workload.conversation(0, 0).fields == {"cache_salt": "point-0-mine"}


def test_tools_count_in_the_length_of_a_prompt(file, tmp_path):
    words = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"},
    }
    file(json.dumps(words), "tokenizer.json")
    file("{% for t in tools or [] %}{{ t | tojson }} {% endfor %}{{ '' + messages[0].content }}", "chat_template.jinja")
    tokenizer, parts = Tokenizer("m", tmp_path), [{"role": "user", "content": [{"type": "text", "text": "a b"}]}]
    assert tokenizer.count_prompt(parts, DEFAULT_KIND) == 2
    assert tokenizer.count_prompt(parts, DEFAULT_KIND, {"tools": TOOLS}) == 2 + 8
    plain, with_tools = (
        inputs.longest(Workload(1, 1, 1, prompts=[Prompt(parts, fields=fields)]), tokenizer, DEFAULT_KIND).tokens
        for fields in (None, {"tools": TOOLS})
    )
    assert with_tools - plain == 8


def test_a_dry_run_shows_the_duration_and_rate_of_a_trace(labctl):
    rows = trace_rows([0, 1.5, 4], chat_id=1, parent_chat_id=-1)
    (labctl.folder / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    plan = json.loads(labctl("bench --model m --url localhost:1 --trace t.jsonl --dry-run --json").stdout)["plan"]
    assert "4.000 s at 0.5 requests/s" in plan["trace"]
