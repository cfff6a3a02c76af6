"""Runs labctl as a user does: as a process, in a folder of its own.

    labctl("runs --json", status=0)     runs a command to its end, and checks the exit status
    labctl.refusal("bench ...")         the message of a command that must fail
    labctl.run(server, "--rate 5")      the run of a benchmark against a stand-in server; `point` gives its only point
    labctl.start("bench ...")           a `Popen`, to signal or to read from; `labctl.finish(process)` waits for it

`start` runs `python -m labctl` exactly as it is. The others fork it from a server that has done the imports, and
leave out two things unless the test asks for them: see `draws_plots` and `checks_client_lag`.

`status` is the one exit status that is right. If a busy machine can rightly change the outcome, which happens with
`start` and on a cluster, pass a function that derives the status from the output, such as `as_reported`.
"""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests import forking

_OWN_VARIABLES = ("LABCTL_API_KEY", "LABCTL_RESULTS", "HF_TOKEN")
# A forked process would not notice a change to variables that begin with these.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "TZ", "MPL", "OPENBLAS")


class Labctl:
    # If false, each figure is built but not rendered, and its file is empty. Rendering is most of a short run's cost.
    draws_plots = False
    # If false, a point stays valid when the client lagged, so that the verdict does not depend on how busy the
    # machine is. Every other check applies.
    checks_client_lag = False

    def __init__(self, folder):
        self.folder = folder
        self.environment = {name: value for name, value in os.environ.items() if name not in _OWN_VARIABLES}
        self.environment["COLUMNS"] = "80"
        self._processes = []
        self._forked = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._forked:  # After a timeout, another thread may still be waiting for one.
            process.kill()
        for process in self._processes:
            with process:
                process.kill()

    def start(self, line, *more, **options):
        """`line` is split as a shell would split it, each of `more` is one argument, and `options` go to `Popen`."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [sys.executable, "-X", "faulthandler", "-m", "labctl", *_arguments(line, more)]
        process = subprocess.Popen(command, cwd=self.folder, env=self.environment, text=True, **pipes | options)
        self._processes.append(process)
        return process

    def finish(self, process, status=0):
        try:
            stdout, stderr = process.communicate()
        except pytest.fail.Exception:  # The test has timed out: show where the command hangs.
            process.send_signal(signal.SIGABRT)
            print(*process.communicate(timeout=10))
            raise
        return _checked(subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr), status)

    def __call__(self, line, *more, status=0, limits=None, **options):
        """`limits` maps `resource.RLIMIT_*` to a soft and a hard limit. With `options`, this uses `start`."""
        changed = {name for name, _ in self.environment.items() ^ os.environ.items()}
        if options or any(name.startswith(_READ_AT_START) for name in changed):
            assert not limits, "limits apply to a forked command only: pass preexec_fn"
            return self.finish(self.start(line, *more, **options), status)
        command = forking.Command(
            _arguments(line, more),
            self.folder,
            self.environment,
            limits or {},
            self.draws_plots,
            self.checks_client_lag,
        )
        return _checked(forking.run(command, on_start=self._forked.append), status)

    def refusal(self, line, *more, status=2):
        """The one message of a command that must fail."""
        stderr = self(line, *more, status=status).stderr
        assert len(re.findall(r"\bError: ", stderr)) == 1, stderr  # The message may quote an engine's ValueError.
        return stderr.partition("Error: ")[2].strip()

    def run(self, server, options, *more, **settings):
        """The one run of a benchmark against a stand-in server."""
        result = self(f"bench --json --model m --url {server.url} {options}", *more, **settings)
        (run,) = json.loads(result.stdout)["runs"]
        return run

    def point(self, server, options, *more, **settings):
        (point,) = self.run(server, options, *more, **settings)["points"]
        return point

    def stored(self):
        return json.loads(self("runs --json").stdout)["runs"]

    def as_stored(self, _result):
        """A `status` like `as_reported`, for a benchmark without --json: it reads the latest run in the store."""
        return _status_of(self.stored()[-1:])


def as_reported(result):
    """A `status` for `bench --json`: every run must be complete, and the status is 0 only if every point is valid."""
    assert result.stdout, result.stderr
    return _status_of(json.loads(result.stdout)["runs"])


def as_recommended(result):
    """A `status` for `size --json`: every run must be complete, and the status is 0 only if it recommends a GPU."""
    assert result.stdout, result.stderr
    found = json.loads(result.stdout)
    assert {run["status"] for run in found["runs"]} == {"complete"}, found["runs"]
    problems = [problem for run in found["runs"] if run["capacity"] for problem in run["capacity"]["problems"]]
    return 0 if found["recommended"] and not problems else 1


def _status_of(runs):
    assert {run["status"] for run in runs} == {"complete"}, runs
    return 0 if all(point["valid"] for run in runs for point in run["points"]) else 1


def _arguments(line, more):
    return [*shlex.split(line), *map(str, more)]


def _checked(result, status):
    assert status is not None, "name the exit status that is right, or pass tests.command.as_reported"
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == (status(result) if callable(status) else status), result.stdout + result.stderr
    return result


def records(run, point=0):
    return pq.read_table(Path(run["path"]) / "records" / f"{point:03}.parquet").to_pylist()


def wait_until(condition, timeout_s=60):
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"{condition} did not come true"
        time.sleep(0.05)
    return value
