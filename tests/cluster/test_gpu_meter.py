"""The budget, the watch on the engine and the account of GPU time, whatever happens to the share or to a pod."""

import errno
import json
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from labctl.cluster import cluster_site, engine_pods, releases, shared_state, workflow
from labctl.cluster.current_step import Step
from labctl.cluster.gpu_meter import GpuMeter
from labctl.cluster.workflow import Branch
from labctl.core.errors import CrashError, InputError, LabError, PreemptedError
from labctl.core.results import Run
from labctl.models.lora import ModelFolders
from labctl.store import run_folders
from labctl.studies import workflow_steps
from tests.command import wait_until
from tests.labs import EXISTING, lab_of
from tests.specs import parse_spec


class Workflows:
    """An API server that has one workflow and nothing else."""

    def __init__(self):
        self.workflow = {
            "kind": "Workflow",
            "metadata": {"name": "b", "annotations": {workflow.SPEC: '{"model": "m", "gpu": "l4", "rate": 1}'}},
            "spec": {"activeDeadlineSeconds": 3600},
            "status": {"startedAt": "2027-01-01T00:00:00Z"},
        }

    def get(self, kind, name):
        return self.workflow

    def find(self, kind, labels):
        return []

    def patch(self, kind, name, change):
        self.workflow["metadata"]["annotations"] = (
            self.workflow["metadata"]["annotations"] | change["metadata"]["annotations"]
        )


@pytest.fixture(params=["room on the share", "a full share"])
def kube(request, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shared_state, "folder_of", lambda benchmark: tmp_path / benchmark)
    if request.param == "a full share":
        monkeypatch.setattr(shared_state, "write", full)
    return Workflows()


def hold(since_s, run_key="0.l4"):
    """It costs 1 a second."""
    return shared_state.Reservation("l4", 3600, 2, since_s, since_s, run_key)


def test_the_budget_counts_the_other_branches(kube):
    clock = SimpleNamespace(now_s=0)
    first, second = (GpuMeter(kube, "b", lambda: clock.now_s) for _ in range(2))
    first.begin("e-1", hold(0))
    second.begin("e-2", hold(0, "1.l4"))
    clock.now_s = 60
    first.extend("e-1")
    second.extend("e-2")
    second.check_budget(121, scale_down_s=0)
    with pytest.raises(LabError, match=r"cost 120\.00"):
        second.check_budget(120, scale_down_s=0)


def test_gpu_seconds_include_a_crashed_start_and_an_attempt_whose_pod_was_killed(kube):
    clock = SimpleNamespace(now_s=0)
    killed, retry = (GpuMeter(kube, "b", lambda: clock.now_s) for _ in range(2))
    killed.begin("e-1", hold(0))
    clock.now_s = 50
    killed.extend("e-1", ready_s=30, under_load_s=15)
    clock.now_s = 60
    retry.close("e-1")
    retry.begin("e-2", hold(60))
    retry.begin("e-3", hold(60, "1.l4"))
    clock.now_s = 100
    retry.extend("e-2", released=True)
    retry.extend("e-3", released=True)
    clock.now_s = 200
    retry.extend("e-2")
    assert GpuMeter(kube, "b").gpu_seconds("0.l4") == {"starting": 30 + 40, "under_load": 15, "idle": 5 + 10}


@pytest.fixture
def engine(kube, tmp_path, monkeypatch):
    """A site whose engine is ready at once. The watch raises `error` once that is set."""
    state = SimpleNamespace(error=None)

    def look(_):
        if state.error:
            raise state.error

    monkeypatch.setattr(engine_pods, "_POLL_EVERY_S", 0.01)
    monkeypatch.setattr(cluster_site.ClusterSite, "_install", lambda *_: None)
    monkeypatch.setattr(
        cluster_site.ClusterSite,
        "_server",
        lambda self, release, watch, _: cluster_site.ClusterServer(None, watch=watch),
    )
    monkeypatch.setattr(engine_pods.PodWatch, "why_not_ready", look)
    monkeypatch.setattr(engine_pods.PodWatch, "poll", look)
    monkeypatch.setattr(releases, "free_gpus", lambda *_: setattr(state, "freed", True))
    (tmp_path / "config.json").write_text(json.dumps({"max_position_embeddings": 4096}))
    helm = SimpleNamespace(uninstall=lambda *_: None)
    cluster = SimpleNamespace(kube=kube, lab=lab_of(EXISTING), say=lambda _: None, helm=helm)
    state.step = step = Step(cluster, {"kind": "Pod", "metadata": {"uid": "u"}}, kube.workflow)

    def serving(**fields):
        spec = parse_spec({"model": "m", "gpu": "l4", "rate": 1, "price": {"l4": 3600}} | fields)
        folders = ModelFolders("m", str(tmp_path), None, str(tmp_path), None, "")
        # The logs cannot be saved either.
        return cluster_site.ClusterSite(step, spec, Branch(0, "l4"), folders).serving(
            640, Path(folders.base, "config.json"), {}
        )

    state.serving = serving
    return state


def test_the_budget_stops_a_running_engine(engine):
    with pytest.raises(LabError, match=r"budget of 0\.3 is used up"), engine.serving(budget=0.3) as server:
        wait_until(server.check)
    assert engine.freed


@pytest.mark.parametrize(
    ("error", "message"),
    [(CrashError("it died"), "it died"), (PreemptedError("lost"), "lost"), (KeyError("status"), "cannot watch")],
)
def test_the_watch_ends_the_run_and_its_time_is_counted(engine, error, message):
    with pytest.raises(LabError, match=message), engine.serving(budget=1000) as server:
        server.under_load_s, engine.error = 0.2, error
        time.sleep(0.2)
        wait_until(server.check)
    assert engine.freed
    assert GpuMeter(engine.step.cluster.kube, "b").gpu_seconds("0.l4")["under_load"] == 0.2


def test_settings_that_cannot_start_hold_no_gpu(engine):
    with pytest.raises(CrashError, match="above the model's context"), engine.serving(set={"max_model_len": 5000}):
        pass
    assert engine.step.meter.reservations() == []


@pytest.mark.parametrize("kube", ["room on the share"], indirect=True)
def test_the_fetch_step_refuses_a_context_that_is_too_long_before_it_downloads_weights(engine, kube, tmp_path):
    fields = {"model": str(tmp_path), "gpu": "l4", "rate": 1, "tool": "builtin", "set": {"max_model_len": 5000}}
    kube.workflow["metadata"]["annotations"][workflow.SPEC] = json.dumps(workflow.fields_of_spec(parse_spec(fields)))
    engine.step.pod["metadata"]["name"] = "p"
    with pytest.raises(InputError, match="above the model's context of 4096 tokens"):
        workflow_steps.fetch(engine.step, 0)


@pytest.mark.parametrize("kube", ["room on the share"], indirect=True)
def test_the_report_step_stores_the_gpu_time_of_a_run_whose_pod_was_killed(engine, kube, tmp_path, monkeypatch):
    for module in (workflow_steps, shared_state):
        monkeypatch.setattr(module, "MOUNT", tmp_path)
    run = Run(model="m", gpu="l4", engine="vllm", tool="builtin", seed=1, spec={})
    with run_folders.RunFolder(tmp_path, run) as folder:
        shared_state.write(engine.step.folder / "0.l4.run", str(folder.path.relative_to(tmp_path)))
    killed = GpuMeter(kube, "b", lambda: 50)
    killed.begin("e-1", hold(0))
    killed.extend("e-1", ready_s=30, under_load_s=15)
    workflow_steps.report(engine.step)
    assert run_folders.read_run(folder.path).gpu_seconds == {"starting": 30, "under_load": 15, "idle": 5}
