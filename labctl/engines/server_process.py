"""Starts an engine's server on this machine, and waits until it is ready."""

import contextlib
import functools
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from labctl.core.errors import CrashError, explaining_os_errors
from labctl.serving.endpoint import Endpoint
from labctl.system import crash_logs
from labctl.system.crash_patterns import CrashPatterns
from labctl.system.processes import BackgroundProcess

_START_TIMEOUT_S = 1800


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def started_server(
    name: str,
    command: Sequence[str],
    environment: Mapping[str, str],
    log: Path,
    port: int,
    ready_path: str,
    crash_patterns: CrashPatterns = crash_logs.ANY_PROGRAM,
) -> Iterator[tuple[str, Callable[[], None]]]:
    """Yields its URL on loopback, and a function that raises CrashError if the server has exited."""
    # Otherwise another server on that port would be mistaken for this one.
    with explaining_os_errors(f"cannot listen on port {port}", "choose another --port"):
        socket.create_server(("127.0.0.1", port)).close()
    endpoint, deadline_s = Endpoint(f"http://127.0.0.1:{port}", ""), time.monotonic() + _START_TIMEOUT_S
    log.parent.mkdir(parents=True, exist_ok=True)
    with BackgroundProcess(command, environment, log) as process:

        def check() -> None:
            if report := process.exit_report(functools.partial(crash_logs.explained, patterns=crash_patterns)):
                raise CrashError(f"{name} {report}")

        while not endpoint.responds_at(ready_path):
            check()
            if time.monotonic() > deadline_s:
                raise CrashError(f"{name} was not ready after {_START_TIMEOUT_S} s; see {log}")
            time.sleep(0.02)
        yield endpoint.url, check
