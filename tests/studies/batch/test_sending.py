import collections
import itertools
import json
import signal
import threading
import time

from tests.command import wait_until
from tests.small_models import LOCAL, MODEL
from tests.studies.batch.conftest import table


def numbers(count):
    return "input\n" + "".join(f"p{n}\n" for n in range(count))


def test_the_options_reach_the_server(batch, echo):
    batch(numbers(1), "--model m --system 'Be brief.' --max-tokens 9 --temperature 0.5 --top-p 0.9 --top-k 4 --seed 7")
    (body,) = echo.bodies
    assert body["messages"][0] == {"role": "system", "content": "Be brief."}
    assert [body.get(name) for name in ("max_tokens", "temperature", "top_p", "top_k", "seed", "ignore_eos")] == [
        9,
        0.5,
        0.9,
        4,
        7,
        None,
    ]


def test_passing_failures_are_retried_and_lasting_ones_are_listed(labctl, batch, echo):
    tries = collections.Counter()

    def reply(prompt, body):
        tries[prompt] += 1
        if prompt == "p3":
            return 400, {"Why": "too long"}
        return (
            {"p0": (500, {}), "p1": None}.get(prompt, "" if prompt == "p2" else prompt) if tries[prompt] < 3 else prompt
        )

    echo.reply = reply
    batch(numbers(5), status=1)
    assert [row[1] for row in table(labctl.folder / "out.csv")[1:]] == ["p0", "p1", "", "", "p4"]
    assert table(labctl.folder / "out.errors.csv")[1:] == [["4", "p3", "m", "http_400: too long"]]
    assert tries == {"p0": 3, "p1": 3, "p2": 1, "p3": 1, "p4": 1}

    echo.reply, echo.bodies = (lambda prompt, body: prompt), []
    batch(None)
    assert (echo.prompts, (labctl.folder / "out.errors.csv").exists()) == (["p3"], False)


def test_a_429_honours_retry_after_and_uses_no_attempt_while_others_get_through(batch, echo):
    times_s = []

    def reply(prompt, body):
        if prompt == "p0" and len(times_s) < 8:
            times_s.append(time.monotonic())
            return 429, {"Retry-After": "0.2"}
        time.sleep(0.05)
        return prompt

    echo.reply = reply
    batch(numbers(60), "--model m --concurrency 1")
    assert len(times_s) == 8
    assert min(later - earlier for earlier, later in itertools.pairwise(times_s)) >= 0.2


def test_a_server_that_takes_few_at_once_is_not_flooded(batch, echo):
    room = threading.Semaphore(4)

    def reply(prompt, body):
        if not room.acquire(blocking=False):
            return 429, {"Retry-After": "0"}
        time.sleep(0.01)
        room.release()
        return prompt

    echo.reply = reply
    batch(numbers(400))
    assert len(echo.bodies) < 1.5 * 400


def test_a_large_server_is_filled(labctl, serve):
    server = serve(slots=200, ttft_s=0.02, gap_s=0.1, keep_bodies=False)
    (labctl.folder / "in.csv").write_text(numbers(800))
    labctl(f"batch in.csv --model m --url {server.url} --max-tokens 6")
    assert server.log()["most_running"] == 200


def test_a_model_that_fails_does_not_stop_the_others(labctl, batch, echo):
    echo.reply = lambda prompt, body: {"gone": (404, {}), "dead": (502, {})}.get(body["model"], prompt)
    result = batch(numbers(2000), "--model gone --model dead --model m --timeout 1s --json", status=1)
    assert [each["answered"] for each in json.loads(result.stdout)["models"]] == [0, 0, 2000]
    assert len(table(labctl.folder / "out.errors.csv")) == 1 + 4000
    assert len(echo.bodies) < 2300


def test_a_field_that_the_server_refuses_is_left_out(batch, echo):
    echo.reply = lambda prompt, body: (422, {"Why": "no stream_options"}) if "stream_options" in body else prompt
    assert json.loads(batch(numbers(30), "--model m --json").stdout)["models"][0]["answered"] == 30


def test_after_a_kill_it_goes_on_and_a_change_begins_anew(labctl, batch, echo):
    gate = threading.Event()
    echo.reply = lambda prompt, body: prompt if int(prompt[1:]) < 20 or gate.wait() else None
    (labctl.folder / "in.csv").write_text(numbers(30))
    process = labctl.start(f"batch in.csv --url {echo.url} --model m")
    (kept,) = wait_until(
        lambda: [f for f in labctl.folder.glob("results/answers/*/*.jsonl") if f.read_text().count("\n") == 20]
    )
    process.send_signal(signal.SIGKILL)
    process.wait()
    with kept.open("a") as file:
        file.write('{"row":25,"text":"half')
    gate.set()

    def asked(*arguments):
        echo.bodies = []
        batch(*arguments)
        return len(echo.bodies)

    assert asked(None) == 10
    assert all(prompt == answer for prompt, answer in table(labctl.folder / "out.csv")[1:])
    assert [asked(None), asked(None, "--model m --temperature 1"), asked(numbers(31))] == [30, 30, 31]


def test_the_real_engine_answers_and_a_missing_model_is_passed_over(labctl):
    (labctl.folder / "in.csv").write_text("input\nWhat is the capital of France?\n" + "very " * 9000 + "\n")
    result = labctl(
        f"batch in.csv --model ./none --model {MODEL} {LOCAL} --max-tokens 16 --set max_model_len=512", status=1
    )
    assert "Paris" in table(labctl.folder / "in-answers.csv")[1][2]
    assert "./none stopped: there is no file or folder ./none" in result.stderr
    assert "context" in table(labctl.folder / "in-answers.errors.csv")[-1][3]
