"""`--engine vllm --gpu local`, with the real vLLM on PATH."""

import json
from pathlib import Path

import psutil
import pytest

from tests.command import as_reported, wait_until
from tests.small_models import MODEL
from tests.testbed import vllm

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

BENCH = f"bench --json --model {MODEL} --gpu local --engine vllm --input-tokens 32 --output-tokens 8"


def test_a_benchmark_starts_vllm_with_the_settings(labctl, tmp_path):
    labctl.environment |= vllm.on_path(tmp_path / "bin") | {"VLLM_API_KEY": "secret"}
    result = labctl(f"{BENCH} --concurrency 4 --requests 12 --set max_num_seqs=2", status=as_reported)
    (run,) = json.loads(result.stdout)["runs"]
    assert (run["engine"], run["versions"]["vllm"], run["points"][0]["ok"]) == ("vllm", vllm.VERSION, 12)
    assert "'max_num_seqs': 2" in next(Path(run["path"]).rglob("engine.log")).read_text()
    assert run["points"][0]["telemetry"]["prefix_cache_queries"] > 0


def test_vllm_listens_only_on_loopback_and_does_not_outlive_a_killed_labctl(labctl, tmp_path):
    steps = tmp_path / "steps.jsonl"
    labctl.environment |= vllm.on_path(tmp_path / "bin", log=steps)
    process = labctl.start(f"{BENCH} --concurrency 1 --duration 10m")
    wait_until(lambda: process.poll() is not None or (steps.exists() and vllm.read_steps(steps)), timeout_s=300)
    children = psutil.Process(process.pid).children(recursive=True)
    assert any("EngineCore" in " ".join(child.cmdline()) for child in children)
    listening = {each.laddr.ip for child in children for each in child.net_connections() if each.status == "LISTEN"}
    assert listening == {"127.0.0.1"}
    process.kill()
    wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children), timeout_s=10)
