import pytest

from labctl.core.errors import InputError
from tests.specs import parse_spec

BASE = {"model": "m", "url": "localhost:8000", "rate": "1"}


def test_values_are_read_as_people_type_them():
    typed = {"rate": ("1, 2", "4"), "duration": "1.5M", "slo": ("TTFT=500ms, e2e = 10s",), "body": ("top_k=5", "a=b")}
    spec = parse_spec(BASE | typed)
    assert (spec.url, spec.rate, spec.duration) == ("http://localhost:8000", [1, 2, 4], 90)
    assert (spec.slo, spec.body) == ({"ttft": 0.5, "e2e": 10}, {"top_k": 5, "a": "b"})


def test_an_option_replaces_the_files_choice():
    spec = parse_spec({"concurrency": "8", "gpu": "Local"}, BASE | {"requests": 20})
    assert (spec.rate, spec.concurrency, spec.url, spec.gpu, spec.requests) == ([], [8], None, ["local"], 20)


def test_the_stored_spec_reads_back_as_itself():
    spec = parse_spec(BASE | {"slo": "tpot=12.5ms", "header": "X-Key: ${KEY}", "turns": 2, "think_time": "1s"})
    assert parse_spec({}, spec.public()) == spec


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rate": "0"}, "--rate: should be greater"),
        ({"rate": "nan"}, "--rate: should be"),
        ({"rate": "fast"}, "--rate: should be a valid number"),
        ({"concurrency": "2"}, "exactly one of --rate, --concurrency, --trace"),
        ({"gpu": "local"}, "exactly one of --gpu, --url"),
        ({"slo": "ttft=500"}, "needs a unit"),
        ({"slo": "latency=1s"}, "not one of ttft, ttfat, tpot and e2e"),
        ({"percentile": "0.95"}, "--percentile: should be greater than 1"),
        ({"duration": "soon"}, "not a time"),
        ({"requests": "20000000"}, "--requests: should be less"),
        ({"url": "ftp://host"}, "not an HTTP address"),
        ({"url": "http://me:pass@host"}, "must not contain a login"),
        ({"header": "A: b\r\nC: d"}, "on one line"),
        ({"body": "stream=false"}, "--body cannot set stream"),
        ({"prompts": "p.txt", "input_tokens": "5"}, "--input-tokens does not apply with --prompts"),
        ({"speed": "2"}, "--speed needs --trace"),
        ({"price": "l4=1"}, "needs --price url=AMOUNT"),
    ],
)
def test_a_wrong_option_is_named(change, message):
    with pytest.raises(InputError, match=message):
        parse_spec(BASE | change)


def test_a_misspelt_field_gets_a_suggestion():
    with pytest.raises(InputError, match="unknown field 'concurency'; did you mean concurrency"):
        parse_spec({}, BASE | {"concurency": 2})
