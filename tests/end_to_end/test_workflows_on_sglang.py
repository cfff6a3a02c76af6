"""SGLang in pods. Models named org/... get a quick stand-in, and the router is always a stand-in."""

import json
import shutil
from pathlib import Path

import pytest

from labctl.models import hub
from labctl.system import templates
from tests.end_to_end.test_workflows import QUICK, SMALL, bench
from tests.small_models import MODEL
from tests.testbed import sglang


def test_two_replicas_are_measured_through_the_router(lab):
    (run,), _ = bench(lab, f"--model org/fast --gpu l4 --engine sglang --replicas 2 {QUICK} --set max_num_seqs=7")
    (point,) = run["points"]
    assert (run["engine"], run["hardware"]["device"], point["ok"]) == ("sglang", "2 × NVIDIA-L4", 8)
    assert "requests_running_max" in point["telemetry"]
    logs = [log.read_text() for log in Path(run["path"]).glob("logs/*-sglang-*")]
    assert ["--max-running-requests=7" in log for log in logs] == [True, True]


@pytest.mark.slow
def test_tune_writes_manifests_that_the_cluster_accepts(lab):
    line = f"tune --json --model org/fast --gpu l4 --engine sglang --slo ttft=300ms --trial-time 3s {SMALL} --space"
    (run,) = json.loads(lab(line, '{"schedule_policy": ["lpm"]}').stdout)["runs"]
    deployment, service = templates.documents(Path(run["path"], "deployment.yaml").read_text())
    assert "--model-path=org/fast" in deployment["spec"]["template"]["spec"]["containers"][0]["command"]
    deployment["spec"]["replicas"] = 0
    for each in (deployment, service):
        lab.kube.apply(each)
        lab.kube.delete(each["kind"], each["metadata"]["name"])


@pytest.mark.slow
@sglang.needed
def test_the_real_sglang_answers_in_a_pod(lab):
    shutil.copytree(hub.find(MODEL).fetch(["*.json", "*.safetensors"]), folder := lab.folder / "model")
    (run,), _ = bench(lab, f"--model {folder} --gpu l4 --engine sglang {QUICK} {sglang.ON_CPU}")
    (point,) = run["points"]
    assert (run["versions"]["sglang"], point["ok"], point["output_tokens"]["mean"]) == ("1.0.1", 8, 8)
