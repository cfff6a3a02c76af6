"""A server process that cannot outlive labctl."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

from labctl.core.errors import CrashError, InputError
from labctl.serving.endpoint import Endpoint
from labctl.system import crash_logs

# Before it becomes the server, the shell leaves behind a watcher on a pipe from labctl. However labctl
# ends, SIGKILL included, the pipe closes and the watcher kills the whole process group.
_WATCHED = 'exec 3<&0 </dev/null; (trap "" TERM; read _ <&3; kill -s KILL 0) & exec "$@" 3<&-'
_GRACE_S = 5.0
_TAIL_BYTES = 4 << 20
_START_TIMEOUT_S = 1800


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class Process:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self._log = log
        with log.open("ab") as output:
            self._log_start = output.tell()  # What is before it is an earlier server's.
            self._popen = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHED, "labctl-engine", *command],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._popen.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._popen.wait(_GRACE_S)
        finally:
            self.kill()

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._popen.pid, signal.SIGKILL)
        self._popen.communicate()

    @property
    def status(self) -> int | None:
        return self._popen.poll()

    def death(self) -> str | None:
        """How the server ended, with the cause and its last lines; None while it runs."""
        if (status := self.status) is None:
            return None
        with self._log.open("rb") as log:
            log.seek(max(self._log_start, self._log.stat().st_size - _TAIL_BYTES))
            text = log.read().decode(errors="replace")
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return f"{crash_logs.explained(how, text)}\n  The whole log is {self._log}"


@contextlib.contextmanager
def started_server(
    name: str, command: Sequence[str], environment: Mapping[str, str], log: Path, port: int, ready_path: str
) -> Iterator[tuple[str, Callable[[], None]]]:
    """Once it is ready on loopback: its URL, and what raises CrashError when it has died."""
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:  # Another server there would be taken for this one.
        raise InputError(f"cannot listen on port {port}: {error.strerror}") from error
    endpoint, deadline_s = Endpoint(f"http://127.0.0.1:{port}", ""), time.monotonic() + _START_TIMEOUT_S
    log.parent.mkdir(parents=True, exist_ok=True)
    with Process(command, environment, log) as process:

        def check() -> None:
            if death := process.death():
                raise CrashError(f"{name} {death}")

        while not endpoint.answers(ready_path):
            check()
            if time.monotonic() > deadline_s:
                raise CrashError(f"{name} was not ready after {_START_TIMEOUT_S} s; see {log}")
            time.sleep(0.02)
        yield endpoint.url, check
