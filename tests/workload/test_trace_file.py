import pytest

from labctl.core.errors import InputError
from labctl.files import rows
from labctl.workload.trace_file import read_trace

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens"


def read(tmp_path, text):
    (tmp_path / "trace").write_bytes(text.encode())
    return read_trace(tmp_path / "trace")


@pytest.mark.parametrize(
    "text",
    [
        f"{AZURE}\r\n2023-11-16 18:15:46.6805900,1374,44\r\n2023-11-16 18:15:48.1805900,20,5\r\n",
        f"{AZURE}\n2023-11-16T19:15:48.5+01:00,20,5\n2023-11-16T18:15:47Z,1374,44",
        'Export\n\ntimestamp;context tokens;generated tokens\n16.11.2023 18:15:46.5;"1.374";44\n;;\n'
        "16.11.2023 18:15:48;20;5,0",
        '{"timestamp": 500, "input_length": 1374, "output_length": 44}\n'
        '{"timestamp": 2000, "input_length": 20, "output_length": 5}\n',
        "Timestamp,Model,Request tokens,Response tokens,Log Type\n5,a,1374,44,API log\n6,a,9,0,API log\n6.5,a,20,5,x",
        "Timestamp;Request tokens;Response tokens\n5;1374;44\n6,5;20;5",
    ],
    ids=["Azure", "out of order, in zones", "from a spreadsheet", "Mooncake", "BurstGPT", "decimal comma"],
)
def test_every_format_gives_the_same_trace(tmp_path, text):
    trace = read(tmp_path, text)
    assert list(zip(trace.offsets_s, trace.input_tokens, trace.output_tokens, strict=True)) == [
        (0, 1374, 44),
        (1.5, 20, 5),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (AZURE, "holds no request"),
        ("time,in,out\n1,2,3", "no header with the columns"),
        (f"{AZURE}\n2023-11-16 18:15:46,many,4", "line 2: 'many' is not a count"),
        (f"{AZURE}\n2023-11-16 18:15:46,-3,4", "is not a count"),
        (f"{AZURE}\n15:46.7,3,4", "not a date with hours, minutes and seconds"),
        (f"{AZURE}\n01/02/2024 23:59:59,3,4\n02/02/2024 00:00:01,3,4", "either day or month"),
        ('{"timestamp": 0, "input_length": 99999999, "output_length": 1}', "over the limit"),
    ],
)
def test_a_wrong_trace_says_where_and_why(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_a_count_with_an_exponent_is_taken_only_if_no_digit_is_lost():
    assert rows.parse_count("4.808000000000000000e+03", "") == rows.parse_count("4.808E+03", "") == 4808
    for text in ("4.81E+03", "4.85E+01"):
        with pytest.raises(InputError, match="not a count"):
            rows.parse_count(text, "")
