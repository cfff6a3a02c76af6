"""The real llama.cpp, serving a real model. Tests that take `local_model` also run on a stand-in."""

import contextlib
import json
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
from gguf import GGUFWriter

from labctl.core.request_kinds import DEFAULT_KIND
from labctl.engines import ENGINES
from labctl.engines.llamacpp import gguf_weights, llamacpp_server
from labctl.serving.endpoint import Endpoint
from labctl.sites.local import LocalSite
from labctl.workload.tokenizer import Tokenizer
from tests.command import wait_until
from tests.small_models import LOCAL, MODEL
from tests.specs import parse_spec
from tests.standins import llama_server
from tests.standins.hub import COMMIT

SHORT = "--warmup 0 --input-tokens 40 --output-tokens 4"
LOAD = f"{LOCAL} --concurrency 2 --requests 2"
FEW = f"{LOAD} {SHORT}"


@pytest.fixture(scope="module")
def gguf():
    return gguf_weights.find(MODEL).gguf("q8_0", print)


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def under_load(labctl, gguf):
    """labctl in the middle of a long point, and its engine."""
    process = labctl.start(f"bench --model {gguf} {LOCAL} --concurrency 1 --duration 5m {SHORT}")
    wait_until(lambda: any(log.read_text().count("launch_slot") > 3 for log in labctl.folder.rglob("engine.log")))
    (engine,) = llama_server.children_of(process)
    return process, engine


def test_a_hub_model_is_measured_at_exact_lengths(labctl):
    labctl.draws_plots = True
    result = labctl(f"bench --json --model {MODEL} {LOCAL} --rate 2 --requests 2 --warmup 0")
    (run,) = json.loads(result.stdout)["runs"]
    assert (run["status"], run["engine"], run["notes"], len(run["model_revision"])) == ("complete", "llamacpp", [], 40)
    lengths = (64, 32) if "CPU" in run["hardware"]["device"] else (512, 128)
    for point in run["points"]:
        assert (point["ok"], point["input_tokens"]["mean"], point["output_tokens"]["mean"]) == (2, *lengths)
        assert 0 < point["ttft_ms"]["p50"] < point["e2e_ms"]["p50"]
        assert "requests_running_max" in point["telemetry"]
    assert (Path(run["path"]) / "plots" / "summary.png").read_bytes().startswith(b"\x89PNG")


def test_the_converted_model_talks_sense_and_tokenises_as_the_original(gguf, tmp_path):
    spec = parse_spec({"model": str(gguf), "gpu": "local", "concurrency": 1, "set": {"threads": 1}})
    with LocalSite(spec, str(gguf), print).serving(200, tmp_path, {}) as server:

        def ask(question):
            messages = [{"role": "user", "content": question}]
            request = json.dumps({"messages": messages, "temperature": 0, "max_tokens": 7}).encode()
            answer = json.loads(server.endpoint.fetch("/v1/chat/completions", 60, request)[1])
            assert answer["usage"]["prompt_tokens"] == Tokenizer.named(MODEL).count_prompt(messages, DEFAULT_KIND)
            return answer["choices"][0]["message"]["content"]

        assert ask("What is the capital of France?") == "The capital of France is Paris."
        assert ask("Naïve 🦙 don't add 12345 + 6.78!\n\n  def f(x):\n\treturn 東京")


def test_one_file_of_a_gguf_repository_is_fetched(labctl, hub, gguf):
    hub.repositories["org/tiny-GGUF"] = {"tiny-Q8_0.gguf": gguf.read_bytes(), "tiny-Q4_K_M.gguf": b"", "README.md": b""}
    assert "pass one of org/tiny-GGUF:tiny-Q4_K_M, " in labctl.refusal(f"bench --model org/tiny-GGUF {FEW}")
    (run,) = json.loads(labctl(f"bench --json --model org/tiny-GGUF:q8_0 {FEW}").stdout)["runs"]
    assert (run["points"][0]["ok"], run["model_revision"], hub.fetched) == (2, COMMIT, ["tiny-Q8_0.gguf"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_the_engine_does_not_outlive_labctl(labctl, local_model, number):
    process, engine = under_load(labctl, local_model)
    process.send_signal(number)
    labctl.finish(process, status=-number if number == signal.SIGKILL else 1)
    wait_until(lambda: is_gone(engine), timeout_s=10)
    assert labctl.stored()[0]["status"] == "interrupted"


def test_the_engine_is_stopped_after_success_and_after_an_error(labctl, gguf):
    labctl(f"bench --model {gguf} {FEW} --tag ok")
    assert "it must be at least" in labctl.refusal(f"bench --model {gguf} {LOAD} --output-tokens 4 --input-tokens 5")
    engines = [each for each in psutil.process_iter(["name", "cwd"]) if each.info["cwd"] == str(labctl.folder)]
    assert (engines, [run["status"] for run in labctl.stored()]) == ([], ["complete"])


def test_an_engine_that_dies_fails_the_run(labctl, local_model):
    process, engine = under_load(labctl, local_model)
    engine.kill()
    assert "llama.cpp was killed by signal 9" in labctl.finish(process, status=1).stderr
    assert labctl.stored()[0]["status"] == "failed"


def test_a_model_that_fails_to_load_does_not_stop_the_next(labctl, gguf, tmp_path):
    (tmp_path / "bad.gguf").write_text("not a model")
    assert "llama.cpp exited" in labctl.refusal(f"bench --model bad.gguf --model {gguf} {FEW}", status=1)
    assert [run["status"] for run in labctl.stored()] == ["failed", "complete"]


def test_a_prompt_too_long_for_the_model_starts_no_engine(labctl):
    message = labctl.refusal(f"bench --model {MODEL} {LOAD} --output-tokens 4 --input-tokens 9000")
    assert "needs 9,004 tokens with its answer, but the context holds 8,192" in message
    assert labctl.stored() == []


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("org/missing", "the hub has no such model"),
        ("org/gated", "is gated: accept its terms"),
        (
            "org/qwen",
            "has the architecture qwen3 and not llama, which labctl cannot convert for llama.cpp; try --engine",
        ),
        ("./nowhere", "there is no file or folder"),
        ("'not a name'", "neither a local path nor a hub id"),
        ("org/qwen --set max_num_seq=2", "did you mean max_num_seqs?"),
    ],
)
def test_a_model_that_cannot_be_served_says_what_to_pass(labctl, hub, model, message):
    files = {"config.json": b'{"model_type": "qwen3"}', "model.safetensors": b""}
    hub.repositories |= {"org/gated": files, "org/qwen": files}
    hub.gated.add("org/gated")
    assert message in labctl.refusal(f"bench --model {model} {FEW}")
    assert "model.safetensors" not in hub.fetched


def test_slots_and_context_come_from_the_workload():
    spec = parse_spec({"model": "m", "gpu": "local", "concurrency": 16})
    settings = ENGINES["llamacpp"].sized_settings(spec, {}, request_tokens=640, config={})
    options = " ".join(llamacpp_server.arguments(settings, [llamacpp_server.Device("CUDA0", "a card", 24_000)]))
    assert "--parallel 16 --ctx-size 12288" in options
    assert "--device CUDA0 --n-gpu-layers 999" in options


def test_serve_prints_its_address_and_stops_its_engine(labctl, local_model):
    process = labctl.start(f"serve --model {local_model} {LOCAL}")
    endpoint = Endpoint(process.stdout.readline().strip(), str(local_model))
    assert endpoint.responds_at("/health")
    process.send_signal(signal.SIGINT)
    labctl.finish(process)
    assert not endpoint.responds_at("/health")


@pytest.mark.slow
def test_an_adapter_changes_the_answers(labctl):
    writer, noise = GGUFWriter(labctl.folder / 'my, "lora".gguf', "llama"), np.random.default_rng(0)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 8)
    for name, shape in (("a", (4, 576)), ("b", (576, 4))):
        writer.add_tensor(f"blk.0.attn_output.weight.lora_{name}", noise.normal(size=shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    def continuation(*options):
        process = labctl.start(f"serve --model {MODEL} {LOCAL}", *options)
        endpoint = Endpoint(process.stdout.readline().strip(), MODEL)
        request = json.dumps({"prompt": "The capital of France is", "temperature": 0, "max_tokens": 1}).encode()
        text = json.loads(endpoint.fetch("/v1/completions", 60, request)[1])["choices"][0]["text"]
        process.send_signal(signal.SIGINT)
        labctl.finish(process)
        return text

    assert continuation() == " Paris" != continuation("--adapter", 'my, "lora".gguf')
