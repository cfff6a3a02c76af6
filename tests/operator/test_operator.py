"""The operator's own process, on a real API server and with only its own role. No Argo and no node run here."""

import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta

import pytest

from labctl.cluster import releases, workflow, workflow_status, workflow_watch
from labctl.engines.vllm import vllm_stack
from labctl.kube import health
from labctl.kube.client import ApiError, Kube, name_of
from labctl.lab import charts
from labctl.lab.cluster import Cluster, render
from labctl.operator import cleanup, locks
from labctl.provision import stages
from labctl.studies.study_table import resource_schema
from labctl.system import templates
from tests.command import wait_until
from tests.labs import EXISTING, lab_of
from tests.releases import release_of
from tests.specs import parse_spec
from tests.standins.relay import Relay
from tests.testbed.tools import STANDINS, chart_mirror

SPEC = {"model": "org/m", "gpu": "L4", "rate": "1,2", "slo": {"ttft": "500ms"}, "duration": "1m"}
OPERATOR = """
from labctl.kube.client import Kube
from labctl.operator.controller import run
from labctl.lab.cluster import Cluster, installed_lab
kube = Kube("operated", "test")
run(Cluster(installed_lab(kube), kube, print), round_s=0.5)
"""


@pytest.fixture(scope="module")
def cluster(plane):
    cluster = Cluster(lab_of(EXISTING, name="operated"), Kube("operated", "test", plane.kubeconfig), print)
    stages.base(cluster)
    argo = (STANDINS / "charts/argo/templates/crds.yaml").read_text().splitlines()[1:-1]
    ours = render(cluster.lab, "kubernetes/8-operator/crd", fields=resource_schema())
    charts.install_crds(cluster, ours + templates.documents("\n".join(argo)))
    *access, _ = render(cluster.lab, "kubernetes/8-operator/operator")
    cluster.apply(*access)
    return cluster


@pytest.fixture
def relay(plane):
    with Relay(plane.port) as relay:
        yield relay


@pytest.fixture
def start_operator(cluster, plane, relay, labctl, tmp_path):
    """It reaches the API server through the relay. Starting it again kills the one before."""
    config = plane.write_kubeconfig(tmp_path / "config", cluster.kube.token("labctl-operator", 600))
    for path in tmp_path.glob("config*"):
        path.write_text(path.read_text().replace(f":{plane.port}", f":{relay.port}"))
    environment = labctl.environment | {"KUBECONFIG": f"{config}.daemons"}
    processes = []
    with (tmp_path / "log").open("w") as log:
        command = [sys.executable, "-u", "-c", OPERATOR]

        def start():
            while processes:
                (old := processes.pop()).kill()
                old.wait()
            processes.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))

        yield start
    for process in processes:
        assert process.poll() is None
        process.kill()
        process.wait()
    assert not any(word in (tmp_path / "log").read_text() for word in ("forbidden", "Traceback")), (
        tmp_path / "log"
    ).read_text()


def apply(kube, name, spec):
    kube.apply({"apiVersion": "labctl.dev/v1alpha1", "kind": "Benchmark", "metadata": {"name": name}, "spec": spec})


def status(kube, name, phase, generation=1):
    def reached():
        found = kube.get("Benchmark", name).get("status", {})
        return (found.get("phase"), found.get("observedGeneration")) == (phase, generation) and found

    return wait_until(reached)


def test_a_benchmark_gets_the_commands_workflow_and_shows_its_figures(cluster, start_operator):
    kube = cluster.kube
    apply(kube, "a.b", SPEC | {"seed": 1})
    start_operator()
    name = status(kube, "a.b", "Pending")["workflow"]
    expected = workflow.render_workflow(parse_spec(SPEC | {"seed": 1}).for_lab(cluster.lab), cluster.lab, name)
    assert kube.get("Workflow", name)["spec"] == expected["spec"]

    done = {
        "metadata": {"annotations": {workflow_status.FIGURES: "m on l4: 9 tok/s\nmore"}},
        "status": {"phase": "Succeeded"},
    }
    kube.patch("Workflow", name, done)
    assert status(kube, "a.b", "Succeeded")["headline"] == "m on l4: 9 tok/s (+1 more)"

    apply(kube, "a.b", SPEC)
    again = status(kube, "a.b", "Pending", generation=2)["workflow"]
    assert again != name
    kube.delete("Workflow", again)
    assert status(kube, "a.b", "Failed", generation=2)["message"] == "its Workflow was deleted"


def test_a_wrong_benchmark_says_why_and_starts_nothing(cluster, start_operator):
    start_operator()
    for name, change, message in (
        ("gpu", {"gpu": "l44"}, "did you mean l4?"),
        ("rate", {"rate": -1}, "should be greater"),
        ("path", {"prompts": "/work/../etc/passwd"}, "must be a file on the share"),
    ):
        apply(cluster.kube, name, SPEC | change)
        assert message in status(cluster.kube, name, "Invalid")["message"]
    with pytest.raises(ApiError, match="concurency"):
        apply(cluster.kube, "typo", SPEC | {"concurency": 1})


def test_an_operator_that_was_down_removes_every_engine_that_nobody_measures(cluster, start_operator, tmp_path):
    kube, lab = cluster.kube, cluster.lab
    chart = cluster.helm.fetch("vllm", str(chart_mirror(tmp_path / "charts", real=["vllm"])))
    spec = parse_spec(SPEC | {"replicas": 2}).for_lab(lab)
    for name in ("alive", "finished", "deleted", "orphaned", "late"):
        kube.create(workflow.render_workflow(spec, lab, name))
        metadata = {"name": name, "labels": {"labctl.dev/role": "step", "labctl.dev/benchmark": name}}
        pod = kube.create(
            {
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": metadata,
                "spec": {"containers": [{"name": "a", "image": "a"}]},
            }
        )
        deadline = str(int(time.time()) + (-1 if name == "late" else 600))
        labels = {
            "labctl.dev/benchmark": name,
            releases.OWNER_LABEL: pod["metadata"]["uid"],
            releases.DEADLINE_LABEL: deadline,
        }
        values = vllm_stack.values_for_lab(release_of(cluster, spec, chart.parent, name, labels))
        cluster.helm.install(kube, name, chart, values, labels)
    theirs = kube.get("Deployment", "alive-m-deployment-vllm")
    kube.create({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "theirs"}, "spec": theirs["spec"]})
    kube.patch("Workflow", "finished", {"status": {"phase": "Failed"}})
    kube.delete("Workflow", "deleted")
    kube.delete("Pod", "orphaned")

    start_operator()
    wait_until(lambda: list(releases.find(kube)) == ["alive"])
    assert sorted(map(name_of, kube.find("Deployment"))) == [
        "alive-deployment-router",
        "alive-m-deployment-vllm",
        "theirs",
    ]


def test_an_operator_killed_at_any_moment_starts_each_benchmark_once(cluster, start_operator):
    kube, chance, names = cluster.kube, random.Random(3), [f"killed-{number}" for number in range(12)]
    for name in names:
        apply(kube, name, SPEC)
    for _ in range(4):
        start_operator()
        time.sleep(chance.uniform(0.5, 2))
    started = sorted(status(kube, name, "Pending")["workflow"] for name in names)
    assert (
        sorted(name_of(each) for each in workflow_status.find(kube) if name_of(each).startswith("killed-")) == started
    )


def test_the_operator_and_a_command_outlast_an_api_server_that_drops_out(cluster, start_operator, relay, tmp_path):
    kube, shown = cluster.kube, []
    apply(kube, "before", SPEC)
    start_operator()
    name = status(kube, "before", "Pending")["workflow"]
    through_relay = Cluster(cluster.lab, Kube("operated", "test", tmp_path / "config"), print)
    with ThreadPoolExecutor() as pool:
        following = pool.submit(workflow_watch.follow, through_relay, name, shown.append)
        try:
            wait_until(lambda: shown)
            relay.down = True
            wait_until(lambda: "cluster" in shown[-1])
            apply(kube, "meanwhile", SPEC)
        finally:
            kube.patch("Workflow", name, {"status": {"phase": "Succeeded"}})
            relay.down = False
        assert workflow_status.phase(following.result()) == "Succeeded"
    assert status(kube, "before", "Succeeded")
    assert status(kube, "meanwhile", "Pending")


def test_a_step_that_waits_its_turn_behind_one_that_is_starting_is_not_stuck(cluster, monkeypatch):
    kube = cluster.kube
    kube.create(workflow.render_workflow(parse_spec(SPEC).for_lab(cluster.lab), cluster.lab, "queue"))
    labels = {"labctl.dev/role": "step", "labctl.dev/benchmark": "queue", "labctl.dev/step": "measure"}
    for number, place in enumerate(({"nodeName": "a"}, {})):
        metadata = {"name": f"queue-measure-{number}", "labels": labels}
        spec = {"containers": [{"name": "a", "image": "a"}]} | place
        kube.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    wait_until(lambda: health.condition(kube.get("Pod", "queue-measure-1"), "PodScheduled"))
    monkeypatch.setattr(health, "age_s", lambda timestamp: 100)
    cleanup.clean_up(cluster)
    assert "shutdown" not in kube.get("Workflow", "queue")["spec"]
    kube.delete("Pod", "queue-measure-0", grace_s="0")
    cleanup.clean_up(cluster)
    assert "no node can run it" in workflow_status.reasons(kube.get("Workflow", "queue"))[0]


def test_argo_is_restarted_once_when_it_keeps_a_gpu_for_a_workflow_that_has_ended(cluster, start_operator):
    kube, spec = cluster.kube, parse_spec(SPEC).for_lab(cluster.lab)
    labels = {"app.kubernetes.io/instance": "operated-argo", "app.kubernetes.io/component": "workflow-controller"}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "controller", "labels": labels}}
    pod["spec"] = {"containers": [{"name": "a", "image": "a"}]}
    made = datetime.fromisoformat(kube.create(pod)["metadata"]["creationTimestamp"])
    ended = {"phase": "Failed", "finishedAt": f"{made + timedelta(seconds=1):%Y-%m-%dT%H:%M:%SZ}"}
    kube.create(
        workflow.render_workflow(spec, cluster.lab, "ghost")
        | {"status": ended | {"nodes": {"n": {"phase": "Running"}}}}
    )
    waiting = {"nodes": {"m": {"synchronizationStatus": {"waiting": "operated/ConfigMap/labctl-gpus/l4"}}}}
    waiting["synchronization"] = {"semaphore": {"waiting": [{"holders": ["operated/ghost/n"]}]}}
    kube.create(workflow.render_workflow(spec, cluster.lab, "waiter") | {"status": waiting})
    kube.patch("Workflow", "waiter", {"metadata": {"labels": {"workflows.argoproj.io/phase": "Running"}}})
    start_operator()
    wait_until(lambda: not kube.get("Pod", "controller"))
    time.sleep(1)
    kube.create(pod)
    locks.recover(cluster)
    assert kube.get("Pod", "controller")
