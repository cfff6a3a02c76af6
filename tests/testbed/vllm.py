"""The real vLLM, unpatched, on a simulated GPU that computes nothing and takes a known time for each step.

Its argument parser, API server, scheduler, prefix cache and metrics all run. A start takes about 10 seconds.
"""

import contextlib
import dataclasses
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from labctl.engines.server_process import free_port, started_server
from labctl.engines.vllm.vllm_engine import Vllm
from labctl.files.atomic import digest
from labctl.models import hub
from labctl.models.hub import TOKENIZER_FILES
from labctl.system import programs
from tests.small_models import MODEL

VERSION = "0.33.0"
PLUGIN = Path(__file__).parents[1] / "standins" / "gpu"
# Without these, vLLM opens a socket toward a public address to learn its own, and reports usage statistics.
OFFLINE = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}
# By default the engine core is spawned, and imports everything again. Only CUDA needs that.
_QUICK_START = {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "OMP_NUM_THREADS": "1", "PYTHONNOUSERSITE": "1"}
_REQUIREMENTS = Path(__file__).with_name("vllm-requirements.txt")
# PyPI's torch is built for CUDA, and is many times the size.
_FROM_CONDA = ("python 3.13.*", "pytorch ==2.14.1 cpu*", "numpy 2.5.*", "pip")


def python() -> Path:
    """The Python that has vLLM, installed on first use. Run it with `environment()`."""

    def install(prefix: Path) -> None:
        programs.install_from_conda(_FROM_CONDA, prefix)
        programs.pip(prefix / "bin" / "python", "--no-deps", "--no-compile", f"--requirement={_REQUIREMENTS}")

    name = f"vllm-{VERSION}-{digest(*_FROM_CONDA, _REQUIREMENTS.read_text())}"
    return programs.once(name, install, "vLLM", "from conda-forge and its makers' wheel", print) / "bin" / "python"


def environment(**simgpu_settings: object) -> dict[str, str]:
    """The settings are those of tests/standins/gpu, in lower case: `step_ms=20`, `eos_after=16`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "VLLM_"))}
    settings = {f"SIMGPU_{name.upper()}": str(value) for name, value in simgpu_settings.items()}
    return inherited | variables() | settings


def on_path(folder: Path, **simgpu_settings: object) -> dict[str, str]:
    """An environment in which `--engine vllm --gpu local` finds this vLLM. labctl itself must keep it offline."""
    folder.mkdir(exist_ok=True)
    (folder / "vllm").symlink_to(python().with_name("vllm"))
    own = {name: value for name, value in environment(**simgpu_settings).items() if name not in OFFLINE}
    return own | {"PATH": f"{folder}:{os.environ['PATH']}"}


def variables() -> dict[str, str]:
    """What every vLLM of the tests runs with, in a pod too."""
    return OFFLINE | _QUICK_START | {"PYTHONPATH": str(PLUGIN), "VLLM_CACHE_ROOT": str(python().parents[1] / "cache")}


def warm_up() -> None:
    """Starts it once, which leaves bytecode and the model's description in the cache. Pods cannot write those."""
    if not (marker := python().parents[1] / ".warmed-up").exists():
        with serving(small_model()):
            marker.touch()


def small_model() -> Path:
    """A folder with the config and the tokenizer of the tests' model. The simulated GPU needs no weights."""
    return hub.find(MODEL).fetch(["config.json", "generation_config.json", *TOKENIZER_FILES])


def read_steps(step_log: Path) -> list[dict]:
    """What the simulated GPU did in each step. tests/standins/gpu/simgpu/worker.py lists the fields."""
    return [json.loads(line) for line in step_log.read_text().splitlines(keepends=True) if line.endswith("\n")]


@dataclasses.dataclass(frozen=True)
class Server:
    url: str
    step_log: Path
    log: Path

    def steps(self) -> list[dict]:
        return read_steps(self.step_log)


@contextlib.contextmanager
def serving(model_folder: Path, *arguments: object, **simgpu_settings: object) -> Iterator[Server]:
    """`vllm serve` on loopback, once it is ready. The model is named "m", unless the arguments name it."""
    port = free_port()
    command = [python().with_name("vllm"), "serve", model_folder, "--host=127.0.0.1", f"--port={port}"]
    named = any(str(argument).startswith("--served-model-name") for argument in arguments)
    command += arguments if named else ("--served-model-name=m", *arguments)
    with tempfile.TemporaryDirectory(prefix="vllm-") as folder:
        step_log, log = Path(folder, "steps.jsonl"), Path(folder, "vllm.log")
        own = environment(log=step_log, **simgpu_settings)
        with started_server("vLLM", list(map(str, command)), own, log, port, Vllm.ready_path, Vllm.crash_patterns) as (
            url,
            _,
        ):
            yield Server(url, step_log, log)
