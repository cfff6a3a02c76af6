"""The real Triton, with a real small model."""

import contextlib
import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import urllib3

from labctl.engines.triton import triton_install
from labctl.engines.triton.triton_api import triton_name
from labctl.models.hub import find
from tests.command import Labctl
from tests.small_models import MODEL
from tests.studies.batch.conftest import table

PROMPTS = [
    ("Once upon a time", {"max_new_tokens": 12}),
    ([{"role": "user", "content": "What is the capital of France?"}], {"max_new_tokens": 16}),
    ("one two one two one two one", {"max_new_tokens": 8, "repetition_penalty": 1.8}),
    ("Café ☕☕☕☕ " * 12 + "Café", {"max_new_tokens": 6}),
]
SMALL = "--gpu local --concurrency 2 --requests 2 --warmup 0 --input-tokens 40 --output-tokens 4 --json"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    find(MODEL).fetch(["*.json", "*.safetensors"])
    environment, folder = triton_install.on_this_machine(False, print)[1], tmp_path_factory.mktemp("trained")
    command = ["python", Path(__file__).with_name("training.py"), MODEL, folder]
    return folder, json.loads(subprocess.check_output(command, input=json.dumps(PROMPTS).encode(), env=environment))


class Served:
    def __init__(self, url, model):
        self.url, self._route = url, f"{url}/v2/models/{triton_name(model)}/generate"

    def post(self, prompt, route="", **fields):
        text = prompt if isinstance(prompt, str) else json.dumps(prompt)
        return urllib3.request("POST", self._route + route, json={"text_input": text, **fields}, timeout=120)

    def text(self, prompt, fields):
        return self.post(prompt, **fields).json()["text_output"]


@contextlib.contextmanager
def serving(folder, options, name):
    with Labctl(folder) as labctl:
        process = labctl.start(f"serve --gpu local {options}")
        url = process.stdout.readline().strip()
        assert url, process.stderr.read()
        yield Served(url, name)
        process.send_signal(signal.SIGINT)
        labctl.finish(process)


@pytest.fixture(scope="module")
def base(trained):
    with serving(trained[0], f"--model {MODEL} --engine triton --set max_model_len=512", MODEL) as served:
        yield served


def test_greedy_answers_are_those_of_plain_transformers_alone_and_in_a_batch(base, trained):
    assert [base.text(*each) for each in PROMPTS] == trained[1]["base"]
    others = [("A story:", {"do_sample": True, "temperature": 1.5, "top_k": 50, "top_p": 0.9, "max_new_tokens": 20})]
    with ThreadPoolExecutor(8) as pool:
        bad = pool.submit(base.post, "x", top_p=7.0)
        assert list(pool.map(lambda each: base.text(*each), others + PROMPTS))[1:] == trained[1]["base"]
    assert (bad.result().status, "top_p" in bad.result().json()["error"]) == (400, True)


def test_a_stream_joins_to_the_same_text_and_ends_with_the_counts(base, trained):
    for (prompt, fields), expected in zip(PROMPTS, trained[1]["base"], strict=True):
        lines = base.post(prompt, "_stream", stream=True, **fields).data.decode().split("\n\n")
        events = [json.loads(line.removeprefix("data: ")) for line in lines if line.strip()]
        assert ("".join(each["text_output"] for each in events), len(events) > 1) == (expected, True)
    assert (events[-1]["output_tokens"], events[-1]["finish_reason"]) == (6, "length")


def test_lengths_and_sampling(base):
    assert base.post("Once upon a time", max_length=7).json()["output_tokens"] == 3
    free, forced = (base.post(PROMPTS[1][0], max_new_tokens=24, ignore_eos=each).json() for each in (False, True))
    assert (free["finish_reason"], forced["output_tokens"]) == ("stop", 24)
    sampled = [base.text("A story:", {"temperature": 1.2, "seed": seed, "max_new_tokens": 8}) for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]


@pytest.mark.parametrize(
    ("prompt", "fields", "message"),
    [("", {}, "empty"), ("x", {"max_new_tokens": 600}, "context of 512"), ("x y z", {"max_length": 2}, "no room")],
)
def test_a_bad_request_gets_an_error(base, prompt, fields, message):
    response = base.post(prompt, **fields)
    assert (response.status, message in response.json()["error"]) == (400, True)


def test_bench_size_and_batch_speak_to_it(base, labctl):
    where = f"--model {MODEL} --url {base.url} --json"
    lengths = "--input-tokens 40 --output-tokens 4"
    (run,) = json.loads(labctl(f"bench {where} --concurrency 2 --requests 4 {lengths}").stdout)["runs"]
    (point,) = run["points"]
    assert (run["engine"], point["ok"], point["input_tokens"]["mean"], point["output_tokens"]["mean"]) == (
        "triton",
        4,
        40,
        4,
    )
    sized = json.loads(labctl(f"size {where} --slo tpot=0.1ms {lengths}", status=1).stdout)
    assert sized["options"][0]["binding"] == "tpot"
    (labctl.folder / "in.csv").write_text("input\nWhat is the capital of France?\n")
    labctl(f"batch in.csv {where} --max-tokens 16")
    assert "Paris" in table(labctl.folder / "in-answers.csv")[1][1]


def test_an_adapter_with_a_grown_tokenizer_finds_its_base_and_changes_the_answers(trained):
    folder, expected = trained
    with serving(folder, "--model exp@latest", "checkpoint-20") as served:
        assert [served.text(*each) for each in PROMPTS] == expected["adapted"] != expected["base"]
        assert served.post("<tool></tool>", max_new_tokens=1).json()["input_tokens"] == 2


def test_an_adapter_without_its_new_embeddings_says_so(trained, labctl):
    message = labctl.refusal(f"serve --model {MODEL} --adapter {trained[0]}/forgetful --gpu local", status=1)
    assert "2 added token(s) for which the checkpoint holds no embeddings" in message


def test_int8_and_int4_load_and_are_smaller(trained, labctl):
    def measured(options):
        (run,) = json.loads(labctl(f"bench {options} --engine triton {SMALL}").stdout)["runs"]
        assert run["points"][0]["ok"] == 2
        return run

    int8 = measured(f"--model {MODEL} --set quantization=int8")
    int4 = measured(f"--model {trained[0]}/exp@latest --set quantization=int4")
    assert int4["hardware"]["weights_mib"] < int8["hardware"]["weights_mib"] < 134.5e6 * 4 / 2**20 / 2
    assert int4["checkpoint"]["step"] == 20


def test_a_models_own_code_runs_only_when_trusted(labctl):
    (folder := labctl.folder / "custom").mkdir()
    for file in find(MODEL).fetch(["*.json", "*.safetensors"]).iterdir():
        (folder / file.name).symlink_to(file)
    (folder / "config.json").unlink()
    (folder / "config.json").write_text(json.dumps({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}))
    (folder / "mine.py").write_text("raise RuntimeError('my code ran')\n")
    labctl.environment["HF_MODULES_CACHE"] = str(labctl.folder / "modules")
    line = "serve --model custom --engine triton --gpu local"
    assert "--trust-remote-code" in labctl.refusal(line, status=1)
    assert "my code ran" in labctl.refusal(f"{line} --trust-remote-code", status=1)
