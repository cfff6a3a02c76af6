import json

import pytest

from labctl.core.errors import InputError
from labctl.workload.prompts_file import read_prompts

ONE, TWO = "Hello, world", "¿Qué tal?"
TALK = [("gpt", "…"), ("human", ONE), ("gpt", "Hi"), ("human", TWO)]


def lines(*items):
    return "\n".join(map(json.dumps, items))


def read(tmp_path, name, text, turns=1):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_prompts(tmp_path / name, turns)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.jsonl", lines({"text": ONE}, {"text": TWO})),
        ("p.JSONL", "\ufeff" + lines({"Text": ONE}, {"text": " "}, {"TEXT": TWO}).replace("\n", "\r\n\r\n")),
        ("p.json", json.dumps([ONE, TWO], indent=2)),
        ("p.jsonl", lines(*({"messages": [{"role": "user", "content": text}]} for text in (ONE, TWO)))),
        ("p.json", json.dumps([{"conversations": [{"from": "human", "value": text}]} for text in (ONE, TWO)])),
        ("p.csv", f'id,prompt\n1,"{ONE}"\n2,{TWO}\n'),
        ("p.csv", f"My prompts\n\nID;Text\n1;{ONE}\n;\n2;{TWO}"),
        ("p.csv", f"input\r\n{ONE}\r\n{TWO}\r\n"),
        ("p.tsv", f"text\tnote\n{ONE}\t\n{TWO}\tx\n"),
        ("p.txt", f"{ONE}\n\n{TWO}\n"),
    ],
)
def test_every_format_gives_the_same_prompts(tmp_path, name, text):
    assert [prompt.messages for prompt in read(tmp_path, name, text)] == [
        [{"role": "user", "content": text}] for text in (ONE, TWO)
    ]


def test_a_sharegpt_conversation_gives_its_user_turns(tmp_path):
    text = json.dumps([{"conversations": [{"from": role, "value": value} for role, value in TALK]}])
    (prompt,) = read(tmp_path, "p.json", text, turns=5)
    assert (prompt.messages, prompt.followups) == ([{"role": "user", "content": ONE}], [TWO])


def test_a_chat_is_sent_whole_less_its_answer(tmp_path):
    messages = [{"role": role, "content": "x"} for role in ("system", "user", "assistant", "user", "assistant")]
    assert read(tmp_path, "p.jsonl", lines({"messages": messages}))[0].messages == messages[:-1]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.txt", "\n", "holds no prompt"),
        ("p.txt", TWO.encode("utf-16"), "save it as UTF-8"),
        ("p.jsonl", '{"text": "a"}\n{"text": ', "line 2 is not valid JSON"),
        ("p.jsonl", '{"question": "a"}', "has no text"),
        ("p.jsonl", '{"text": "a", "output_length": 0}', "output length must be"),
        ("p.json", "[" * 100_000, "not valid JSON"),
        ("p.csv", "a,b\n1,2\n", "no header with a column named text"),
        ("p.csv", "id,text\n1,a, b\n", "line 2 has more cells"),
        ("p.csv", 'id,text\n1,"a\n2,b\n', "check the quotes"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_wrong_file_says_where_and_why(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, text)
