"""Child processes stop in good order, however labctl is stopped."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from labctl.system import processes
from tests.command import wait_until


def python(script, *arguments):
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=60)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_ctrl_c_at_any_point_of_poll_does_not_hang_the_cleanup(tmp_path):
    """Python checks for signals when a built-in function returns. One such function acquires Popen's lock."""
    script = """
import itertools, os, pathlib, sys
from labctl.system.processes import BackgroundProcess

for point in itertools.count():
    returns = itertools.count()
    def press(frame, event, function):
        if event == "c_return" and frame.f_code.co_filename.endswith("subprocess.py") and next(returns) == point:
            raise KeyboardInterrupt
    try:
        with BackgroundProcess(["sleep", "600"], os.environ, pathlib.Path(sys.argv[1])) as process:
            sys.setprofile(press)
            process.poll()
            sys.setprofile(None)
        break
    except KeyboardInterrupt:
        print(process.returncode)
"""
    assert set(python(script, tmp_path / "log").stdout.split()) == {str(-signal.SIGTERM)}


def test_a_ctrl_c_inside_a_destructor_is_not_lost():
    script = """
import signal, time
from labctl.system.signals import handle_stop_signals

class Garbage:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)
        time.sleep(1)

handle_stop_signals()
try:
    Garbage()
    time.sleep(600)
except KeyboardInterrupt:
    print("stopped")
"""
    result = python(script)
    assert (result.stdout, result.stderr) == ("stopped\n", "")


def test_only_background_processes_end_when_labctl_is_killed(tmp_path):
    script = """
import os, pathlib, subprocess, sys, time
from labctl.system.processes import BackgroundProcess, Process

server = BackgroundProcess(["sh", "-c", "sleep 600 & echo $!; wait"], os.environ, pathlib.Path(sys.argv[1]))
terraform = Process(["sleep", "600"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
while not server.output():
    time.sleep(0.01)
print(server.pid, server.output(), terraform.pid, flush=True)
os.kill(os.getpid(), 9)
"""
    server, its_child, terraform = map(int, python(script, tmp_path / "log").stdout.split())
    try:
        wait_until(lambda: is_gone(server) and is_gone(its_child))
        assert not is_gone(terraform)
    finally:
        os.kill(terraform, signal.SIGKILL)


def test_a_server_that_ignores_sigterm_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(processes.BackgroundProcess, "grace_s", 0.05)
    (log := tmp_path / "log").write_text("an earlier server\n")
    with processes.BackgroundProcess(["sh", "-c", "trap '' TERM; echo up; sleep 600"], os.environ, log) as server:
        wait_until(server.output)
        assert server.exit_report() is None
    assert server.exit_report() == f"was killed by signal 9:\n  up\n  The full log is {log}"


def test_one_interrupt_sends_each_command_one_sigint_and_ends_each_pause(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "_interrupted", False)
    log = tmp_path / "log"
    script = 'trap "echo INT >>$0; n=5" INT; : >>$0; n=-1; while [ $n != 0 ]; do sleep 0.02; n=$((n - 1)); done'
    with ThreadPoolExecutor() as pool:
        tasks = [pool.submit(processes.run, ["sh", "-c", script, log], "wait"), pool.submit(processes.pause, 600)]
        wait_until(log.exists)
        processes.interrupt()
        processes.interrupt()
    assert [type(task.exception()) for task in tasks] == [KeyboardInterrupt] * 2
    assert log.read_text() == "INT\n"
    with pytest.raises(KeyboardInterrupt):
        processes.run(["true"], "start after the interrupt")
