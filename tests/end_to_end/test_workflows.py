"""Benchmarks on a real node, which has two GPUs in name. Models named org/... get a quick stand-in engine."""

import contextlib
import json
import os
import pty
import shutil
import signal
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

from labctl.cluster import workflow_status
from labctl.engines.triton import triton_install
from labctl.kube.client import labels_of, name_of
from labctl.kube.health import is_ready
from labctl.models.hub import find
from tests.command import as_reported, records, wait_until
from tests.end_to_end.conftest import engines
from tests.small_models import MODEL
from tests.testbed.node import ADDRESS, GPUS, has_real_argo
from tests.testbed.tools import tool

SMALL = "--input-tokens 48 --output-tokens 8 --resources cpu=10m,memory=64Mi"
QUICK = f"--tool builtin --concurrency 2 --requests 8 {SMALL}"
ENDLESS = f"--model org/fast --gpu l4 --tool builtin --concurrency 1 --duration 10m {SMALL}"


def bench(lab, options, *more, status=as_reported):
    result = lab(f"bench --json {options}", *more, status=status)
    return json.loads(result.stdout)["runs"], result.stderr


def under_load(lab, options=ENDLESS):
    """A detached benchmark whose load has begun: its name, and the pod that sends it."""
    name = lab(f"bench --detach {options}").stdout.strip()
    return name, sending(lab, name, ", ")


def sending(lab, name, words):
    def found():
        pods = lab.kube.find("Pod", f"labctl.dev/benchmark={name},labctl.dev/role=step")
        keys = (workflow_status.ACTIVITY, workflow_status.ACTIVITY_DETAIL)
        said = ((pod, ", ".join(pod["metadata"].get("annotations", {}).get(key, "") for key in keys)) for pod in pods)
        return next((pod for pod, text in said if words in text and "%" in text and "warm" not in text), None)

    return wait_until(found, 120)


def scale_operator(lab, replicas):
    lab.kube.patch("Deployment", "labctl-operator", {"spec": {"replicas": replicas}})
    wait_until(lambda: len(lab.kube.find("Pod", "labctl.dev/role=operator")) == replicas)


@pytest.mark.slow
def test_branches_fail_alone_with_their_cause_and_only_those_are_rerun(lab):
    models = " ".join(f"--model org/{name}" for name in ("fast", "oom", "gated"))
    runs, said = bench(
        lab, f"{models} --gpu l4,h100-sxm {QUICK} --set", 'chat_template=a {{a}} $(HOME) "q"\n$$', status=1
    )
    assert {(run["model"], run["gpu"]): run["status"] for run in runs if run["points"]} == {
        ("org/fast", "l4"): "complete"
    }
    assert "m1-oom-l4: the engine vllm exited with status 1, out of GPU memory (CUDA out of memory" in said
    assert "fetch-m2: org/gated is gated" in said
    assert "m0-fast-h100-sxm: the engine on h100-sxm: no node can run it" in said
    log = next(Path(next(run for run in runs if run["points"])["path"]).glob("logs/*")).read_text()
    assert '--chat-template=a {{a}} $(HOME) "q"\n$$' in json.loads(log.splitlines()[0].removeprefix("arguments:"))

    name = lab("jobs rerun --detach").stdout.strip()
    tasks = [task["name"] for task in workflow_status.named(lab.kube, name)["spec"]["templates"][0]["dag"]["tasks"]]
    assert ("m0-fast-l4" in tasks, "m0-fast-h100-sxm" in tasks, "m2-gated-l4" in tasks) == (False, True, True)
    lab(f"jobs cancel {name}")
    assert "Error: cancelled" in lab(f"jobs attach {name}", status=1).stderr


@pytest.mark.slow
def test_replicas_are_measured_through_the_router_within_the_count_of_gpus(lab):
    single = lab(f"bench --detach --model org/fast --model org/other --gpu l4 {QUICK}").stdout.strip()
    process = lab.start(
        f"bench --json --model org/fast --gpu l4 --replicas 2 --tool builtin --concurrency 4 --duration 3s {SMALL}"
    )
    counts = set()
    while process.poll() is None or not workflow_status.has_ended(lab.kube.get("Workflow", single)):
        counts.add(sum(pod["status"]["phase"] == "Running" for pod in engines(lab)))
        time.sleep(0.1)
    assert max(counts) == GPUS
    (run,) = json.loads(lab.finish(process, status=as_reported).stdout)["runs"]
    assert (run["status"], run["price_per_hour"], run["points"][0]["failed"]) == ("complete", 1, 0)
    # The sum of the engines' gauges. The router's gauge of the same name reads 1000.
    assert run["points"][0]["telemetry"]["requests_running_max"] == 4
    assert len(json.loads(lab(f"jobs attach {single} --json", status=as_reported).stdout)["runs"]) == 2


@pytest.mark.slow
def test_a_local_folder_runs_in_the_real_vllm_on_two_gpus_with_live_progress_in_a_terminal(lab):
    (folder := lab.folder / "my model").mkdir()
    for name, content in lab.hub.repositories[MODEL].items():
        (folder / name).write_bytes(content)
    config = json.loads((folder / "config.json").read_text())
    even_heads = {"num_attention_heads": 6, "num_key_value_heads": 2}  # Its own 9 do not divide among two GPUs.
    (folder / "config.json").write_text(json.dumps(config | even_heads))
    screen, terminal = pty.openpty()
    lab.environment["TERM"] = "xterm"
    process = lab.start(
        f"bench --json --model 'my model' --gpu l4 --set tensor_parallel_size=2 {QUICK}", stderr=terminal
    )
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):
        while data := os.read(screen, 4096):
            shown += data
    output = process.communicate()[0]
    assert process.returncode == as_reported(subprocess.CompletedProcess([], process.returncode, output, shown))
    (run,) = json.loads(output)["runs"]
    assert (run["status"], run["hardware"]["device"], run["price_per_hour"]) == ("complete", "2 × NVIDIA-L4", 1)
    assert b"1 of 2 steps done" in shown
    assert "m0-my-model-l4  Starting vLLM on 2 × l4".encode() in shown


@pytest.mark.slow
def test_a_preempted_engine_is_retried_and_finished_points_are_kept(lab):
    name = lab(
        f"bench --detach --model org/fast --gpu l4 --tool builtin --rate 20,4 --requests 32 {SMALL}"
    ).stdout.strip()
    sending(lab, name, "rate 4")
    (first,) = (
        run for run in json.loads(lab(f"runs --json --results {lab.share}").stdout)["runs"] if run["benchmark"] == name
    )
    lab.kube.delete("Pod", name_of(engines(lab)[0]), grace_s=1)
    (run,) = json.loads(lab(f"jobs attach {name} --json", status=as_reported).stdout)["runs"]
    assert (run["status"], run["points"][0], len(records(run, 1))) == ("complete", first["points"][0], 32)
    assert (run["points"][1]["failed"], run["notes"][0].startswith("Resumed after 1 point")) == (0, True)


def test_ctrl_c_cancels_and_brings_home_what_was_measured(lab):
    process = lab.start(f"bench --json {ENDLESS}")
    sending(lab, next(line for line in process.stderr if line.startswith("Benchmark")).split()[1].rstrip(";"), ", ")
    assert "1 × l4" in lab("status").stdout
    process.send_signal(signal.SIGINT)
    (run,) = json.loads(lab.finish(process, status=1).stdout)["runs"]
    assert (run["status"], run["points"][0]["valid"], engines(lab)) == ("interrupted", False, [])


@pytest.mark.parametrize("ending", ["terminated", "deleted"])
def test_the_gpu_is_freed_though_the_step_is_frozen_and_the_operator_was_down(lab, ending):
    name, _ = under_load(lab)
    scale_operator(lab, 0)
    lab.node.signal_step(signal.SIGSTOP)
    if ending == "deleted":
        lab.kube.delete("Workflow", name)
    else:
        workflow_status.stop(lab.kube, name, "by hand", how="Terminate")
    lab.node.signal_step(signal.SIGKILL)
    if ending == "deleted":  # Kubernetes itself sees to this one.
        wait_until(lambda: not engines(lab))
    scale_operator(lab, 1)


@pytest.mark.skipif(not has_real_argo(), reason="the real Argo is absent")
@pytest.mark.slow
def test_a_benchmark_that_waits_for_another_can_be_cancelled_and_both_give_back_their_gpus(lab):
    wide = f"{ENDLESS} --set tensor_parallel_size=2"
    (first, _), second = under_load(lab, wide), lab(f"bench --detach {wide}").stdout.strip()
    for name in (second, first):
        lab(f"jobs cancel {name}")
        assert "Error: cancelled" in lab(f"jobs attach {name}", status=1).stderr
        assert workflow_status.phase(lab.kube.get("Workflow", name)) == "Failed"
    (run,), _ = bench(lab, f"--model org/fast --gpu l4 --set tensor_parallel_size=2 --deadline 3m {QUICK}")
    assert run["status"] == "complete"


def test_a_budget_ends_the_benchmark(lab):
    (run,), said = bench(lab, f"{ENDLESS} --price l4=3600 --budget 10", status=1)
    assert "the budget of 10 is used up" in said
    assert run["status"] == "failed"


@pytest.mark.slow
def test_a_benchmark_resource_does_what_the_command_does(lab):
    prompts = "\n".join(json.dumps({"text": f"{n} $(id) {{{{x}}}}"}) for n in range(12))
    lab.kube.apply(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "mine"}, "data": {"p.jsonl": prompts}}
    )
    spec = {"model": "org/flaky", "gpu": "l4", "concurrency": [2], "requests": 12, "warmup": 0, "output_tokens": 4}
    spec |= {"prompts_configmap": "mine", "resources": {"cpu": "10m", "memory": "64Mi"}}
    spec |= {"vary": {"tensor_parallel_size": [16, 1]}}
    lab.kube.create({"apiVersion": "labctl.dev/v1alpha1", "kind": "Benchmark", "metadata": {"name": "b"}, "spec": spec})
    status = wait_until(
        lambda: (
            (s := lab.kube.get("Benchmark", "b").get("status", {})).get("headline") and s["phase"] != "Running" and s
        ),
        180,
    )
    assert status["headline"].startswith("flaky on l4 tensor_parallel_size=1, concurrency 2: ")
    assert "m0-flaky-l4-tensor-parallel-size-16: each engine needs 16 GPUs" in status["message"]
    table = subprocess.check_output(
        [tool("kubectl"), *lab.kube.flags(), "get", "benchmarks"], env=lab.environment, text=True
    )
    assert table.split()[:6] == ["NAME", "PHASE", "FIGURES", "AGE", "b", status["phase"]]
    assert status["headline"] in table
    (run,) = json.loads(lab(f"jobs attach {status['workflow']} --json", status=1).stdout)["runs"]
    assert run["points"][0]["tool"] == "builtin"
    assert any(
        "genai-perf gave up: OpenAI response returns HTTP code 500" in each for each in run["points"][0]["warnings"]
    )
    lab.kube.delete("Benchmark", "b")
    lab.kube.delete("ConfigMap", "mine")
    wait_until(lambda: not lab.kube.get("Workflow", status["workflow"]))


@pytest.mark.slow
def test_a_service_that_stands_is_measured_with_a_key_that_no_workflow_holds(lab, serve, tmp_path):
    server = serve(api_key="sk-a-secret-key", address=ADDRESS)
    (tmp_path / "my prompts.txt").write_text("".join(f"prompt {n}\n" for n in range(4)))
    lab.environment["MY_KEY"] = "sk-a-secret-key"
    options = f"--model m --url ours={server.url} --in-cluster --api-key-env MY_KEY --tool builtin --concurrency 1"
    runs, _ = bench(lab, f"{options} --requests 4 --vary output_tokens=2,3 --prompts", tmp_path / "my prompts.txt")
    measured = [(run["gpu"], run["points"][0]["ok"], run["points"][0]["output_tokens"]["mean"]) for run in runs]
    assert measured == [("ours", 4, 2), ("ours", 4, 3)]
    assert "sk-a-secret-key" not in json.dumps([lab.kube.find(kind) for kind in ("Workflow", "Pod")])


@pytest.mark.slow
def test_tune_runs_trials_side_by_side(lab):
    space = '{"max_num_seqs": [1, 2, 13]}'
    process = lab.start(
        f"tune --json --model org/slots --gpu l4 --slo ttft=300ms --trial-time 3s {SMALL} --space", space
    )
    counts = set()
    while process.poll() is None:
        counts.add(sum(map(is_ready, engines(lab))))
        time.sleep(0.1)
    (run,) = json.loads(lab.finish(process).stdout)["runs"]
    outcomes = {trial["settings"].get("max_num_seqs"): trial["outcome"] for trial in run["tuning"]["trials"]}
    assert (max(counts), set(outcomes), outcomes[13]) == (GPUS, {None, 1, 2, 13}, "crashed")
    assert "--max-num-seqs=256" in Path(run["path"], "values.yaml").read_text()


@pytest.mark.slow
def test_a_batch_runs_models_and_shards_side_by_side_and_is_joined_after_a_detach(lab):
    (lab.folder / "p.csv").write_text("id,input\n" + "".join(f"00{n},{'word ' * n}\n" for n in range(1, 7)))
    line = "batch p.csv --model org/fast --model org/gated --gpu l4 --parallel 2 --max-tokens 2"
    name = lab(f"{line} --resources cpu=10m,memory=64Mi --detach").stdout.strip()
    result = lab(f"{line} --resources cpu=10m,memory=64Mi --json", status=1)
    fast, gated = json.loads(result.stdout)["models"]
    assert (name in result.stderr, fast["answered"], fast["input_tokens"], fast["cost"] > 0) == (True, 6, 63, True)
    assert (gated["failed"], "is gated" in gated["error"]) == (6, True)
    assert (lab.folder / "p-answers.csv").read_text().splitlines()[1] == "001,word , word word,"
    assert len(list((lab.folder / "results").glob("answers/*/*.jsonl"))) == 2


@pytest.mark.slow
def test_a_checkpoint_is_served_by_the_real_triton_until_ctrl_c(lab):
    lab.node.lend_triton()
    shutil.copytree(find(MODEL).fetch(["*.json", "*.safetensors"]), folder := lab.folder / "exp" / "checkpoint-5")
    (folder / "optimizer.pt").write_text("not needed")
    # The node reaches no index; its stand-in for NVIDIA's image has the libraries.
    (libraries := lab.share / ".labctl/cache/programs" / triton_install.LIBRARIES_FOLDER).mkdir(parents=True)
    (libraries / ".installed").touch()
    os.chown(libraries.parent, 1000, 1000)
    process = lab.start("serve --model exp@latest --engine triton --gpu l4 --resources cpu=10m,memory=64Mi")
    url = process.stdout.readline().strip()
    assert url, process.stderr.read()
    request = json.dumps({"text_input": "The capital of France is", "max_new_tokens": 1}).encode()
    assert (
        json.load(urllib.request.urlopen(f"{url}/v2/models/checkpoint-5/generate", request))["text_output"] == " Paris"
    )
    assert not list(lab.share.rglob("optimizer.pt"))
    process.send_signal(signal.SIGINT)
    lab.finish(process)


@pytest.mark.slow
def test_a_template_can_be_submitted_as_from_the_ui(lab):
    template = lab.kube.get("WorkflowTemplate", "labctl-concurrency")
    values = {"model": "org/fast", "concurrency": "2", "requests": "8", "tool": "builtin", "output_tokens": "8"}
    values |= {"gpu": "l4", "resources": "cpu=10m,memory=64Mi"}
    for parameter in template["spec"]["arguments"]["parameters"]:
        parameter["value"] = values.get(parameter["name"], parameter["value"])
    metadata = {"name": "from-ui", "labels": labels_of(template)}
    lab.kube.create(
        {"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow", "metadata": metadata, "spec": template["spec"]}
    )
    wait_until(lambda: workflow_status.has_ended(lab.kube.get("Workflow", "from-ui")), 120)
    assert workflow_status.phase(ended := lab.kube.get("Workflow", "from-ui")) == "Succeeded", ended["status"]
    assert (
        "fast on l4, concurrency 2: "
        in workflow_status.named(lab.kube, "from-ui-bench")["metadata"]["annotations"][workflow_status.FIGURES]
    )
    assert "from-ui-bench" in lab("jobs list").stdout
