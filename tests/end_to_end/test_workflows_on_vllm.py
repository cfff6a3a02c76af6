"""`bench` and `size` on a real node against the real vLLM, compared with what vLLM and its simulated GPU recorded."""

import contextlib
import http.client
import json
import threading
from pathlib import Path
from statistics import fmean

import msgspec
import numpy as np
import pytest
import yaml
from pytest import approx

from labctl.cluster import engine_pods, workflow_status
from labctl.core.engine_model import EngineModel
from labctl.kube.health import is_ready
from labctl.simulate.step_time import duration_s
from tests.command import as_reported
from tests.end_to_end.conftest import TOKEN, engines
from tests.small_models import CONFIGS, MODEL
from tests.testbed import truth, vllm

ON_ONE_NODE = f"--model {MODEL} --gpu L4 --resources cpu=500m,memory=64Mi"


@pytest.fixture
def requests_by_engine(lab):
    """Gives the requests of each engine that the test has started, in the order of their first request."""
    earlier = set(lab.node.exchange.glob("steps-*"))

    def read():
        logs = set(lab.node.exchange.glob("steps-*")) - earlier
        return sorted((truth.requests_in(vllm.read_steps(log)) for log in logs), key=lambda each: each[0].start_s)

    return read


@contextlib.contextmanager
def reading_metrics(lab):
    """Yields a list that fills with readings of the engine's metrics, which are gone once labctl has removed it."""
    readings, stopping, url = [], threading.Event(), None

    def read():
        nonlocal url
        while not stopping.wait(0.25):
            if url := url or next(
                (engine_pods.endpoint_of_pod(pod).url for pod in engines(lab) if is_ready(pod)), None
            ):
                with contextlib.suppress(OSError, http.client.HTTPException):
                    readings.append(truth.metrics(url))

    (thread := threading.Thread(target=read)).start()
    try:
        yield readings
    finally:
        stopping.set()
        thread.join()


def growth_over_last(count, readings):
    """What the last `count` requests added to each metric. The engine is idle while genai-perf starts and ends."""
    last = readings[-1]
    before = [each for each in readings if each["request_success_total"] == last["request_success_total"] - count]
    idle = next(each for each in before if not each["num_requests_running"])
    return last - idle


@pytest.mark.wall_clock
def test_bench_with_genai_perf_agrees_with_vllm_and_with_the_gpu(lab, requests_by_engine):
    count, input_tokens, output_tokens = 32, 400, 32
    options = f"--concurrency 4 --requests {count} --input-tokens {input_tokens} --output-tokens {output_tokens}"
    with reading_metrics(lab) as readings:
        (run,) = json.loads(lab(f"bench --json {ON_ONE_NODE} {options}", status=as_reported).stdout)["runs"]
    (point,), (requests,) = run["points"], requests_by_engine()
    on_gpu, in_vllm = requests[-count:], growth_over_last(count, readings)

    assert (run["tool"], point["tool"], point["ok"], point["failed"]) == ("genai-perf", None, count, 0)
    assert (run["engine"], run["versions"]["vllm"]) == ("vllm", vllm.VERSION)
    assert (run["gpu"], run["hardware"]["device"]) == ("l4", "1 × NVIDIA-L4")

    assert {(each.prompt_tokens, len(each.tokens_s)) for each in on_gpu} == {(input_tokens, output_tokens)}
    assert point["input_tokens"]["mean"] == in_vllm["prompt_tokens_total"] / count == input_tokens
    assert point["output_tokens"]["mean"] == in_vllm["generation_tokens_total"] / count == output_tokens

    assert point["tpot_ms"]["mean"] == approx(truth.tpot_ms(on_gpu), rel=0.03)
    assert point["tpot_ms"]["mean"] == approx(truth.mean_ms(in_vllm, "request_time_per_output_token"), rel=0.03)
    assert point["e2e_ms"]["mean"] == approx(truth.mean_ms(in_vllm, "e2e_request_latency"), rel=0.05)
    # vLLM's time adds its queue to the GPU's, and the client's adds HTTP to vLLM's.
    prefill_ms, ttft_ms = fmean(each.prefill_ms for each in on_gpu), truth.mean_ms(in_vllm, "time_to_first_token")
    assert prefill_ms < ttft_ms < point["ttft_ms"]["mean"] < 1.2 * ttft_ms
    assert point["output_tokens_per_s"] == approx(truth.tokens_per_s(on_gpu, point["window"]), rel=0.05)
    assert point["cost_per_mtok"] == approx(0.5 / 3600 / point["output_tokens_per_s"] * 1e6)

    telemetry = point["telemetry"]
    assert (telemetry["requests_running_max"], telemetry["preemptions"], telemetry["pod_restarts_max"]) == (4, 0, 0)
    assert telemetry["prefix_cache_hits"] == sum(each.cached_tokens for each in on_gpu)
    assert telemetry["joules_per_token"] == approx(100 / point["output_tokens_per_s"])

    folder = Path("genaiperf-smollm2-135m-instruct-l4", run["id"])
    for store in (lab.share, lab.folder / "results"):
        assert list((store / folder).glob("tool/000/*/profile_export.json"))
    assert "tok/s" in workflow_status.named(lab.kube, None)["metadata"]["annotations"][workflow_status.FIGURES]
    assert "Starting vLLM" in lab("jobs logs").stdout


@pytest.mark.wall_clock
def test_size_finds_the_capacity_and_confirms_two_replicas_through_the_router(lab, requests_by_engine, monkeypatch):
    lab.hub.repositories["org/big"] = {"config.json": json.dumps(CONFIGS["meta-llama/Llama-3.1-70B"]).encode()}
    for name, value in {"HF_ENDPOINT": lab.hub.url, "HF_HOME": str(lab.folder / "hub"), "HF_HUB_OFFLINE": "0"}.items():
        monkeypatch.setitem(lab.environment, name, value)
    slots, rate = 4, 26
    options = "--model org/big --input-tokens 48 --output-tokens 8"
    options += f" --vary tensor_parallel_size=16,1 --vary max_num_seqs={slots}"
    winner = f"tensor_parallel_size=1 max_num_seqs={slots}"
    result = lab(f"size --json {ON_ONE_NODE} {options} --rate {rate} --slo ttft=600ms --time-limit 15s")
    found = json.loads(result.stdout)
    assert f"Skipping org/big on l4 {winner}: it does not fit" in result.stderr
    best, *skipped = found["options"]
    assert (found["recommended"], best["replicas"], best["confirmed"], best["cost_per_month"]) == ("l4", 2, True, 730)
    assert (found["recommended_variant"], [each["capacity_per_s"] for each in skipped]) == (winner, [None] * 3)

    searched, *replicas = requests_by_engine()
    true_per_s = truth.capacity_per_s([each for each in searched if len(each.tokens_s) == 8], slots, ttft_s=0.6)
    assert best["capacity_per_s"] == approx(true_per_s, rel=0.2)  # A search of 15 s sees only about 250 requests.

    search, confirmation = sorted(found["runs"], key=lambda run: run["started"])
    (point,) = confirmation["points"]
    assert (confirmation["hardware"]["device"], point["load"], point["failed"]) == ("2 × NVIDIA-L4", {"rate": rate}, 0)
    assert (len(replicas), confirmation["variant"], confirmation["engine_settings"]["max_num_seqs"]) == (
        2,
        winner,
        slots,
    )
    on_gpus = sorted((each for requests in replicas for each in requests), key=lambda each: each.start_s)
    assert point["tpot_ms"]["mean"] == approx(truth.tpot_ms(on_gpus[-point["ok"] :]), rel=0.05)
    # More than one engine can run, so both are counted. The router's gauge of the same name reads 1000.
    assert slots < point["telemetry"]["requests_running_max"] <= 2 * slots

    values = yaml.safe_load(Path(search["path"], "values.yaml").read_text())
    (model,) = values["servingEngineSpec"]["modelSpec"]
    assert (model["modelURL"], model["replicaCount"], values["routerSpec"]["enableRouter"]) == (MODEL, 2, True)
    assert f"--max-num-seqs={slots}" in json.dumps(model)


@pytest.mark.slow
def test_calibrate_finds_the_step_time_of_the_simulated_gpu(lab):
    options = "--set max_num_seqs=16 --input-tokens 300 --output-tokens 40 --time-limit 30s"
    (run,) = json.loads(lab(f"calibrate --json {ON_ONE_NODE} {options}").stdout)["runs"]
    model = msgspec.convert(run["calibration"]["model"], EngineModel)
    assert (model.batches, model.max_num_seqs, run["engine_settings"]["max_model_len"]) == (True, 16, 1024)
    # 500 prompt tokens beside 10 decoding requests.
    step_s = duration_s(model.step, *map(np.array, (500, 10, 3000, 500**2 / 2)))
    assert step_s == approx(0.02 + 500 * 1e-4 + 10 * 2e-4, rel=0.1)


def test_no_run_above_has_stored_the_hub_token(lab):
    """A test of its own, because those above are retried."""
    runs = [manifest.parent for manifest in lab.share.glob("*/*/manifest.json")]
    files = [file for run in runs for file in run.rglob("*") if file.is_file()]
    assert {"profile_export.json", "values.yaml"} <= {file.name for file in files}
    assert [file for file in files if TOKEN.encode() in file.read_bytes()] == []
