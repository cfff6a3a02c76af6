"""Runs one labctl command in a process forked from a server that has already imported the heavy libraries.

That saves about a second of CPU time for each command. The process has its own folder, environment, pipes and exit
status, and starts its load processes and engines as usual.
"""

import multiprocessing
import multiprocessing.connection
import os
import resource
import runpy
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "tests.preloaded"])
# Starting a process also collects the exit statuses of the others, and multiprocessing does that without a lock.
_BOOKKEEPING = threading.Lock()


@dataclass
class Command:
    """`tests.command.Labctl` explains the fields."""

    arguments: list[str]
    folder: Path
    environment: dict[str, str]
    limits: dict[int, tuple[int, int]]
    draws_plots: bool
    checks_client_lag: bool


def run(command, on_start):
    """The finished process, as `subprocess.run` would return it. `on_start` is given the running process."""
    readers, writers = zip(*(_CONTEXT.Pipe(duplex=False) for _ in range(2)), strict=True)
    process = _CONTEXT.Process(target=_be_labctl, args=(command, *writers))
    with _BOOKKEEPING:
        process.start()
    try:
        on_start(process)
        for writer in writers:
            writer.close()
        stdout, stderr = _read_to_end(readers)
        multiprocessing.connection.wait([process.sentinel])
    finally:
        with _BOOKKEEPING:
            if process.is_alive():  # The test has timed out.
                process.kill()
            process.join()
    return subprocess.CompletedProcess(command.arguments, process.exitcode, stdout, stderr)


def _read_to_end(readers):
    output = {reader: bytearray() for reader in readers}
    while still_open := [reader for reader in readers if not reader.closed]:
        for reader in multiprocessing.connection.wait(still_open):
            if data := os.read(reader.fileno(), 1 << 16):
                output[reader] += data
            else:
                reader.close()
    return [data.decode() for data in output.values()]


def _be_labctl(command, stdout, stderr):
    with Path(os.devnull).open() as stdin, stdout, stderr:
        for number, stream in enumerate((stdin, stdout, stderr)):
            os.dup2(stream.fileno(), number)
    sys.stdout = os.fdopen(1, "w", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    os.chdir(command.folder)
    os.environ.clear()
    os.environ.update(command.environment)
    for limit, values in command.limits.items():
        resource.setrlimit(limit, values)
    if not command.draws_plots:
        mock.patch("matplotlib.figure.Figure.savefig", _save_empty_plot).start()
    if not command.checks_client_lag:
        mock.patch("labctl.metrics.validity._client_lag", return_value=()).start()
    sys.argv[1:] = command.arguments
    runpy.run_module("labctl", run_name="__main__", alter_sys=True)


def _save_empty_plot(_figure, target, **_options):
    if isinstance(target, str | Path):
        Path(target).touch()
