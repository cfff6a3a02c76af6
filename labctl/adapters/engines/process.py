"""A server process that cannot outlive labctl."""

import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

# Before it becomes the server, the shell leaves behind a watcher on a pipe from labctl. However labctl
# ends, SIGKILL included, the pipe closes and the watcher kills the whole process group.
_WATCHED = 'exec 3<&0 </dev/null; (trap "" TERM; read _ <&3; kill -s KILL 0) & exec "$@" 3<&-'
_GRACE_S = 5.0
_TAIL_BYTES = 4096


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class Process:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self._log = log
        with log.open("ab") as output:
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
        """How the server ended, with its last lines; None while it runs."""
        if (status := self.status) is None:
            return None
        with self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - _TAIL_BYTES))
            lines = log.read().decode(errors="replace").splitlines()[-8:]
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return "\n  ".join([f"{how}. The end of {self._log}:", *lines])
