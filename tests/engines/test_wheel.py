"""An engine from PATH or from its wheel, and what is refused before either is started."""

import os
import sys

import pytest

from labctl.core.errors import InputError
from labctl.engines.vllm.vllm_server import WHEEL
from labctl.system import nvml, programs


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Linux with an L4, an empty cache and no engine on PATH."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("LABCTL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(nvml, "nvidia_gpus", lambda: ["handle"])
    monkeypatch.setattr(nvml, "driver_version", lambda: "580.65.06")
    monkeypatch.setattr(nvml, "compute_capability", lambda _: (8, 9))
    monkeypatch.setattr(nvml, "name_and_memory_mib", lambda _: ("Tesla V100", 16384))
    return monkeypatch


def put_on_path(prefix, version):
    (prefix / "bin").mkdir()
    (prefix / "bin" / "vllm").touch(0o755)
    (prefix / "lib" / "python3.12" / "site-packages" / f"vllm-{version}.dist-info").mkdir(parents=True)


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (sys, "platform", "darwin", "only on Linux"),
        (nvml, "nvidia_gpus", list, "needs an NVIDIA GPU"),
        (nvml, "driver_version", lambda: "570.172.08", "driver 580 or newer, and this machine has 570.172.08"),
        (nvml, "compute_capability", lambda _: (7, 0), "has a Tesla V100"),
    ],
)
def test_a_machine_on_which_the_wheel_cannot_run_needs_the_engine_on_path(
    machine, tmp_path, owner, name, value, reason
):
    WHEEL.check_machine()
    put_on_path(tmp_path, "0.33.0")
    machine.setattr(owner, name, value)
    WHEEL.check_machine()
    (tmp_path / "bin" / "vllm").unlink()
    with pytest.raises(InputError, match=reason):
        WHEEL.check_machine()


def test_the_wheel_is_installed_once_and_runs_without_secrets_or_other_packages(machine):
    installs, said = [], []
    machine.setattr(programs, "install_from_conda", lambda _, prefix: prefix.mkdir())
    machine.setattr(programs, "pip", lambda _, *arguments, environment: installs.append(arguments[-1]))
    for name in ("HF_TOKEN", "VLLM_API_KEY", "PYTHONPATH", "VLLM_HOST_IP", "VLLM_BATCH_INVARIANT"):
        machine.setenv(name, "1")
    WHEEL.find(said.append)
    program, environment = WHEEL.find(said.append)
    assert installs == ["vllm==0.33.0"]
    assert len(said) == 1
    assert str(program.parents[1]) in said[0]
    assert {"HF_TOKEN", "VLLM_API_KEY", "PYTHONPATH"}.isdisjoint(environment)
    assert (environment["VLLM_HOST_IP"], environment["VLLM_NO_USAGE_STATS"]) == ("127.0.0.1", "1")
    assert environment["VLLM_BATCH_INVARIANT"] == "1"
    assert WHEEL.users_variables() == ["VLLM_BATCH_INVARIANT"]


@pytest.mark.parametrize(
    ("version", "settings", "refusal"),
    [
        ("0.33.0+cpu", "swap_space=4", "vLLM 0.33.0 has no setting swap_space"),
        ("0.10.0", "swap_space=4", None),
        ("0.10.0", "max_num_seqs=64 --set max_num_batched_tokens=32", "must be at least max_num_seqs"),
        ("0.33.0", "data_parallel_size=2", "cannot be used with --gpu local"),
        ("0.33.0", "distributed_executor_backend=ray", "cannot be used with --gpu local"),
    ],
)
def test_settings_are_checked_against_the_release_on_path(labctl, tmp_path, version, settings, refusal):
    put_on_path(tmp_path, version)
    (tmp_path / "config.json").write_text("{}")
    labctl.environment["PATH"] = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
    line = f"bench --model {tmp_path} --gpu local --engine vllm --concurrency 1 --set {settings}"
    if refusal:
        assert refusal in labctl.refusal(line)
    else:
        assert "vLLM on this machine" in labctl(f"{line} --dry-run").stdout


def test_nothing_is_downloaded_on_a_machine_without_a_gpu(labctl, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    labctl.environment |= {"PATH": "", "CUDA_VISIBLE_DEVICES": "", "LABCTL_CACHE": str(tmp_path / "cache")}
    message = labctl.refusal(f"bench --model {tmp_path} --gpu local --engine vllm --concurrency 1")
    assert "put a vllm that runs on this machine on PATH" in message
    assert not (tmp_path / "cache").exists()
