import compileall
import contextlib
import os
import shutil
import signal

import pytest
from hypothesis import settings

from tests.command import Labctl
from tests.small_models import MODEL
from tests.standins import llama_server
from tests.standins.echo import Echo
from tests.standins.hub import Hub
from tests.standins.server import Running

pytest_plugins = ["tests.labs"]

# A shell starts a background job with Ctrl-C ignored, and labctl would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# A command under a limit on file size would write truncated bytecode, so only `pytest_sessionstart` writes any.
os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
# OpenBLAS would start a spinning thread, and reserve memory, for each core in each process.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
_TIMEOUT_SETTINGS = pytest.StashKey()
# How long the cleanup inside a test may take once the test has timed out.
_CLEANUP_S = 15


def pytest_sessionstart(session):
    """Otherwise each process that a test starts would compile labctl again."""
    if not hasattr(session.config, "workerinput"):
        compileall.compile_dir(session.config.rootpath / "labctl", quiet=2)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # One worker runs all the tests that need the Kubernetes control plane, so that it starts only once.
        if "plane" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("plane"))
        # A busy machine can spoil a wall-clock figure, so a test of one is retried. No other test is.
        if item.get_closest_marker("wall_clock"):
            item.add_marker(pytest.mark.flaky(reruns=2))


@pytest.hookimpl(wrapper=True)
def pytest_timeout_set_timer(item, settings):
    """Makes the alarm repeat. Otherwise cleanup inside the test, such as a thread pool's, could wait for ever."""
    item.stash[_TIMEOUT_SETTINGS] = settings
    result = yield
    if remaining_s := signal.getitimer(signal.ITIMER_REAL)[0]:
        signal.setitimer(signal.ITIMER_REAL, remaining_s, min(settings.timeout, _CLEANUP_S))
    return result


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """pytest-timeout cancels its timer when a test fails, so each retry needs a new one."""
    if getattr(item, "execution_count", 1) > 1 and _TIMEOUT_SETTINGS in item.stash:
        item.ihook.pytest_timeout_set_timer(item=item, settings=item.stash[_TIMEOUT_SETTINGS])


@pytest.fixture(scope="session", autouse=True)
def _own_state_folder(tmp_path_factory):
    """labctl records its outputs there, and the tests' must not reach the developer's home folder."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def labctl(tmp_path):
    with Labctl(tmp_path) as command:
        yield command


@pytest.fixture
def serve():
    """Starts servers of known timings, which end with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda **config: stack.enter_context(Running(**config))


@pytest.fixture(params=["stand-in", pytest.param("llama.cpp", marks=pytest.mark.slow)])
def local_model(request, labctl):
    """A GGUF file to run with `--gpu local`: once on a stand-in for llama-server, and once on the real one."""
    if request.param == "llama.cpp":
        from labctl.engines.llamacpp import gguf_weights

        return gguf_weights.find(MODEL).gguf("q8_0", print)
    labctl.environment["PATH"] = f"{llama_server.install(labctl.folder / 'bin')}:{labctl.environment['PATH']}"
    (model := labctl.folder / "m.gguf").touch()
    return model


@pytest.fixture
def hub(labctl, tmp_path):
    """A model hub on loopback, which `labctl` is pointed at."""
    with Hub() as hub:
        labctl.environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hub"), "HF_HUB_DISABLE_XET": "1"}
        yield hub


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium).new_page()


@pytest.fixture
def echo():
    with Echo() as server:
        yield server
