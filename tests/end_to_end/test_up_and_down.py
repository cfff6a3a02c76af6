"""One lab's whole life on a real node. The tests run in order."""

import base64
import json
import signal
import urllib.error
import urllib.request

import pytest

from labctl.kube.client import name_of, owned_by
from tests.command import wait_until
from tests.end_to_end.conftest import TOKEN, Lab

pytestmark = pytest.mark.slow

KINDS = ("Namespace", "CustomResourceDefinition", "ClusterRole", "ClusterRoleBinding", "StorageClass", "RuntimeClass")


def inventory(kube):
    return {(kind, name_of(each)) for kind in KINDS for each in kube.find(kind)}


def pods(lab):
    return {pod["metadata"]["uid"] for pod in lab.kube.within("").find("Pod") if pod["metadata"].get("ownerReferences")}


def as_its_components_say(result):
    return 0 if all(each["state"] == "ready" for each in json.loads(result.stdout)["components"]) else 1


def status_code(url, token=None):
    try:
        return urllib.request.urlopen(urllib.request.Request(url, headers={"Authorization": token or ""})).status
    except urllib.error.HTTPError as error:
        return error.code


@pytest.fixture(scope="module")
def lab(node, model_hub, tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("user"), node, model_hub, "life") as lab:
        theirs = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}}
        node.kube.create(theirs | {"handler": "theirs"})
        lab.before, lab.kubeconfig = inventory(node.kube), node.kubeconfig.read_bytes()
        yield lab


def test_init_finds_the_gpus_and_the_storage(lab):
    assert lab.written["storage"] == {"storage_class": "shared"}
    assert lab.written["gpus"]["l4"] == {
        "node_selector": {"nvidia.com/gpu.product": "NVIDIA-L4"},
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "PreferNoSchedule"}],
        "per_node": 2,
        "max_count": 2,
        "price": None,
    }


def test_nothing_is_made_unasked(lab):
    assert "Pass --yes" in lab.refusal("up")
    assert inventory(lab.kube) == lab.before


def test_an_image_that_cannot_be_pulled_is_named(lab):
    message = lab.refusal("up --yes --stage base,storage --image localhost:1/missing:1", status=1)
    assert "ImagePullBackOff (localhost:1/missing:1)" in message


def test_up_goes_on_after_ctrl_c(lab):
    process = lab.start("up --yes")
    wait_until(lambda: lab.kube.find("Secret", "owner=helm"))
    process.send_signal(signal.SIGINT)
    lab.finish(process, status=1)
    result = lab("up --yes")
    assert "check is ready" in result.stderr
    assert lab.share.stat().st_uid == 1000
    assert lab.kube.get("Secret", "labctl-hf-token")
    assert TOKEN not in result.stdout + result.stderr


def test_a_second_up_restarts_nothing(lab):
    (lab.share / "notebooks" / "2-one-run.ipynb").write_text("{}")
    before, login = pods(lab), lab.kube.get("Secret", "labctl-jupyter")["data"]
    lab("up --yes")
    assert (pods(lab), lab.kube.get("Secret", "labctl-jupyter")["data"]) == (before, login)


def test_status(lab):
    wait_until(lambda: lab("status --json", status=as_its_components_say).returncode == 0)
    status = json.loads(lab("status --json").stdout)
    assert {each["state"] for each in status["components"]} == {"ready"}
    assert (status["cost_per_hour"], status["gpu_nodes"][0]["count"], status["engines"]) == (1, 2, [])


def test_jupyter_needs_its_token_and_shows_the_share(lab):
    with lab.opened("jupyter") as login:
        (lab.share / "mine.txt").write_text("from the lab")
        url = login["Address"].removesuffix("lab/tree/notebooks") + "api/contents/mine.txt"
        assert (status_code(url), status_code(url, f"token {login['Token']}")) == (403, 200)
        assert status_code(login["Address"], f"token {login['Token']}") == 200
    (pod,) = lab.kube.find("Pod", "labctl.dev/role=jupyter")
    assert login["Token"] not in lab.kube.log(name_of(pod), "main")


def test_argo_needs_its_token(lab):
    if not lab.kube.get("Service", "labctl-argo-server"):
        pytest.skip("the real Argo is absent")
    with lab.opened("argo") as login:
        url = login["Address"].replace("/workflows/", "/api/v1/workflows/")
        assert (status_code(url), status_code(url, login["Token"])) == (401, 200)


def test_grafana_opens_to_the_login_that_is_printed(lab):
    with lab.opened("grafana", lines=3) as login:
        basic = base64.b64encode(f"{login['User']}:{login['Password']}".encode()).decode()
        assert (status_code(login["Address"]), status_code(login["Address"], f"Basic {basic}")) == (401, 200)


def test_status_gives_the_cause_and_up_mends_it(lab):
    spec = lab.kube.get("Deployment", "labctl-jupyter")["spec"]
    spec["template"]["spec"]["containers"][0]["command"] = ["sh", "-c", "echo no room; exit 3"]
    lab.kube.patch("Deployment", "labctl-jupyter", {"spec": spec})
    wait_until(lambda: "exited with status 3:\n  no room" in lab("status", status=1).stdout)
    lab("up --yes --stage jupyter")
    assert (lab.share / "notebooks" / "2-one-run.ipynb").read_text() == "{}", "an edited notebook is kept"
    lab("status")


def test_down_stops_when_the_results_cannot_be_copied(lab):
    (lab.share / "group" / "run").mkdir(parents=True)
    (lab.share / "group" / "run" / "manifest.json").write_text("{}")
    (lab.share / "odd 'name'\n$(x).bin").write_bytes(bytes(range(256)) * 40_000)
    (lab.folder / "results").write_text("a file in the way")
    assert "nothing was destroyed" in lab.refusal("down --yes", status=1)
    assert lab.kube.get("PersistentVolumeClaim", "labctl-work")


def test_down_brings_the_results_home_and_removes_only_what_up_made(lab):
    (home := lab.folder / "home").mkdir()
    (home / "mine.txt").write_text("edited at home")
    (operator,) = lab.kube.find("ClusterPolicy")  # The real one makes itself the owner of that class.
    lab.kube.patch("RuntimeClass", "nvidia", {"metadata": {"ownerReferences": owned_by(operator)}})
    theirs = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "theirs"}}
    lab.kube.within("life-gpu").apply(theirs)
    assert "Kept the namespace life-gpu" in lab("down --yes --results home").stderr

    assert (home / "group" / "run" / "manifest.json").read_text() == "{}"
    assert (home / "odd 'name'\n$(x).bin").read_bytes() == bytes(range(256)) * 40_000
    assert sorted(file.read_text() for file in home.glob("mine*")) == ["edited at home", "from the lab"]
    assert not (home / ".labctl").exists()
    assert inventory(lab.kube) == lab.before | {("Namespace", "life-gpu")}

    lab.kube.within("life-gpu").delete("ConfigMap", "theirs")
    lab("down --yes")
    assert inventory(lab.kube) == lab.before
    assert lab.node.kubeconfig.read_bytes() == lab.kubeconfig
    assert lab.kube.get("RuntimeClass", "nvidia")["handler"] == "theirs"
    lab.kube.delete("RuntimeClass", "nvidia")
