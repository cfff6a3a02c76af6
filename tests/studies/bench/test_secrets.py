"""No secret and no terminal escape leaves labctl, whichever way it came in."""

import base64
import json
import shutil
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest

from labctl.core import redaction
from labctl.serving.endpoint import Endpoint

KEY = "zq9/Xw+81 Kp=77mmt"
COOKIE = "f00dfacecafe1234"
FEW = "--concurrency 2 --requests 4 --warmup 0 --input-tokens 48 --output-tokens 4"


@pytest.mark.parametrize(
    ("sent", "echo"),
    [
        ({"body": {"api_key": KEY}}, KEY),
        ({"body": {"provider": {"accessToken": KEY}}}, quote_plus(KEY)),
        ({"body": {"credentials": [{"value": KEY}]}}, KEY.replace("/", "\\/")),
        ({"body": {"password": "pässwörd-1"}}, json.dumps("pässwörd-1")[1:-1]),
        ({"headers": {"Cookie": f"session={COOKIE}; theme=dark"}}, COOKIE),
        ({"headers": {"X-Key": COOKIE}}, COOKIE[:9]),
        ({"headers": {"Authorization": "Bearer ab/cd+ef=gh"}}, "ab%2fcd%2Bef%253Dgh"),
        ({"headers": {"Authorization": f"Basic {base64.b64encode(b'me:hunter22').decode()}"}}, "hunter22"),
        ({"url": f"http://host/v1?key={quote(KEY, safe='')}"}, KEY),
        ({}, "sk-proj-A1b2C3d4E5f6G7h8I9"),
    ],
)
def test_a_secret_that_a_server_echoes_is_hidden(sent, echo):
    endpoint = Endpoint(**{"url": "http://host", "model": "m"} | sent)
    assert endpoint.redact(f"bad [{echo}] given") == "bad [<hidden>] given"


def test_an_ordinary_message_is_left_as_it_is():
    endpoint = Endpoint("http://host", "m", headers={"Accept": "application/json", "Authorization": f"Bearer {COOKIE}"})
    message = "Basic authentication failed: 100% of max_tokens: 4096, hf_overrides & application/json; Bearer scheme"
    assert endpoint.redact(message) == message


def test_terminal_escapes_are_removed():
    assert redaction.clean("\x1b]0;title\x07out of \x1b[31mluck\x9b2J\x08") == "out of luck\ufffd"


def test_an_error_that_echoes_the_body_reaches_neither_the_terminal_nor_the_store(labctl, serve, tmp_path):
    server = serve(fault="echo", fault_every=2)
    result = labctl(
        f"bench --model m --url {server.url} --body api_key={COOKIE} --header 'Cookie: a=b; id=9{COOKIE[::-1]}' {FEW}"
    )
    assert "<hidden>" in result.stdout
    stored = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    for secret in (COOKIE, COOKIE[::-1]):
        assert not any(secret.encode() in each for each in (result.stdout.encode(), result.stderr.encode(), *stored))


@pytest.mark.parametrize("place", ["--url 127.0.0.1:1", "--gpu l4 --dry-run"])
@pytest.mark.parametrize(
    "argument",
    [
        f"--api-key {COOKIE}",
        f"--api-key={COOKIE}",
        f"-H 'X-Anything: {COOKIE}'",
        f"--header=Cookie:{COOKIE}",
        f"--extra-inputs api_key:{COOKIE}",
        f'--extra-inputs \'{{"token": "{COOKIE}"}}\'',
        f"--server-metrics-url http://me:{COOKIE}@host",
    ],
)
def test_a_secret_for_a_load_tool_is_refused_without_being_repeated(labctl, place, argument):
    message = labctl.refusal(f"bench --model m {place} --rate 1 --tool aiperf", f"--tool-arg={argument}")
    assert "--api-key-env" in message
    assert COOKIE not in message


@pytest.mark.parametrize(
    "argument", ["--extra-inputs top_k:7", "-H 'Accept: text/event-stream'", "--tokenizer-revision main -- -v"]
)
def test_ordinary_flags_for_a_load_tool_are_no_secret(argument):
    assert not redaction.arguments_hold_a_secret([argument])


def test_a_key_that_an_earlier_release_stored_is_not_shown(labctl, tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "data" / "stores" / "1", tmp_path / "results")
    (manifest,) = tmp_path.rglob("manifest.json")
    run = json.loads(manifest.read_text())
    run["spec"]["tool_arg"] = [f"--api-key {COOKIE}"]
    manifest.write_text(json.dumps(run))
    assert labctl.stored()[0]["spec"]["tool_arg"] == ["<hidden>"]
