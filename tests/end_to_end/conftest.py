import contextlib

import pytest
import safetensors.numpy
import yaml

from labctl.cluster import releases
from labctl.kube.client import Kube
from tests.command import Labctl, wait_until
from tests.small_models import MODEL
from tests.standins.hub import Hub
from tests.testbed import tools, vllm
from tests.testbed.node import ADDRESS, Node, has_real_argo

TOKEN = "hf_a_secret_token"


def pytest_report_header():
    argo = "real" if has_real_argo() else "a stand-in, for LABCTL_TEST_UPSTREAM lacks the real one"
    stack = "real" if tools.upstream("charts/vllm-stack-0.1.12.tgz") else "a stand-in"
    return f"Argo is {argo}; the vLLM stack's chart is {stack}"


@pytest.fixture(scope="session")
def node(tmp_path_factory):
    with Node(tmp_path_factory.mktemp("node")) as node:
        yield node.boot()


@pytest.fixture(scope="session")
def model_hub(node):
    with Hub(ADDRESS) as hub:
        hub.add_folder(MODEL, vllm.small_model())
        # vLLM reads the file's header, but the simulated GPU needs no weights.
        hub.repositories[MODEL]["model.safetensors"] = safetensors.numpy.save({})
        # Models of known timings, whose names tell the stand-in for vLLM how to behave.
        for name in ("fast", "other", "oom", "flaky", "gated", "slots"):
            hub.repositories[f"org/{name}"] = {
                "config.json": b'{"max_position_embeddings": 4096}',
                "model.safetensors": b"0",
            }
        hub.gated.add("org/gated")
        yield hub


class Lab(Labctl):
    """labctl in a folder whose lab.yaml `init` has written for the node."""

    def __init__(self, folder, node, hub, name):
        super().__init__(folder)
        self.node, self.hub, self.kube = node, hub, Kube(name, "test", node.kubeconfig)
        self.share = node.add_share(name) / name
        self.environment |= {"KUBECONFIG": str(node.kubeconfig), "HF_TOKEN": TOKEN}
        self("init --context test")
        self.written = yaml.safe_load((folder / "lab.yaml").read_text())
        charts = tools.chart_mirror(folder / "charts", real=["vllm", *["argo"] * has_real_argo()])
        fields = self.written | {"name": name, "mirrors": {"charts": str(charts), "hub": hub.url}}
        fields["load"] = {"cpu": "100m", "memory": "256Mi"}
        # The one node may have only two cores for two engines and their router.
        fields["values"] = {"vllm": {"routerSpec": {"resources": {"requests": {"cpu": "100m"}}}}}
        fields["gpus"] = {"l4": fields["gpus"]["l4"] | {"price": 0.5}}
        (folder / "lab.yaml").write_text(yaml.safe_dump(fields))

    @contextlib.contextmanager
    def opened(self, ui, lines=2):
        process = self.start(f"open {ui}")
        yield dict(process.stdout.readline().strip().split(maxsplit=1) for _ in range(lines))
        process.terminate()
        self.finish(process)


@pytest.fixture(scope="session")
def installed(node, model_hub, tmp_path_factory):
    """The lab of all the workflows' tests. It stays up, so their files sort after those that run `down`."""
    with Lab(tmp_path_factory.mktemp("user"), node, model_hub, "bench") as lab:
        fields = yaml.safe_load((lab.folder / "lab.yaml").read_text())
        fields["gpus"]["h100-sxm"] = {"node_selector": {"there": "is-none"}, "max_count": 2}
        (lab.folder / "lab.yaml").write_text(yaml.safe_dump(fields))
        lab("up --yes")
        yield lab


@pytest.fixture
def lab(installed):
    """Whatever the test did, no engine may be left."""
    yield installed
    wait_until(lambda: not engines(installed) and not releases.find(installed.kube), timeout_s=45)


def engines(lab):
    return lab.kube.find("Pod", "labctl.dev/role=engine")
