"""Runs child processes from any thread, so that one Ctrl-C stops them all in good order.

A KeyboardInterrupt can arrive between acquiring a lock and the `try` that releases it. The lock then stays held, and
the cleanup that needs it hangs. So nothing here waits on a lock that the main thread could have left held.
"""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from labctl.core.errors import LabError

Command = Sequence[str | Path]

# Before it executes the command, the shell starts a watcher that reads a pipe from labctl. However labctl ends, even
# by SIGKILL, the pipe closes and the watcher kills the process group.
_WITH_WATCHER = 'exec 3<&0 </dev/null; (trap "" TERM; read _ <&3; kill -s KILL 0) & exec "$@" 3<&-'
_LOG_TAIL_BYTES = 4 << 20

_interrupted = False
# The processes that have not been asked to stop yet.
_running: set["Process"] = set()


def interrupt() -> None:
    """Makes the commands and pauses of every thread end with KeyboardInterrupt."""
    global _interrupted
    _interrupted = True
    for process in list(_running):
        process.ask_to_stop()


def pause(seconds: float) -> None:
    """Like `time.sleep`, but `interrupt` ends it."""
    until_s = time.monotonic() + seconds
    while not _interrupted:
        if (left_s := until_s - time.monotonic()) <= 0:
            return
        time.sleep(min(left_s, 0.2))
    raise KeyboardInterrupt


class Process(subprocess.Popen[bytes]):
    """A child in its own session. At the end of the `with` block it is asked to stop, and waited for.

    It gets exactly one signal and is never killed, not even if labctl is: Terraform would lose its state.
    """

    stop_signal = signal.SIGINT

    def __init__(self, command: Command, **options: Any) -> None:
        pause(0)
        options.setdefault("stdin", subprocess.DEVNULL)
        super().__init__(command, start_new_session=True, **options)
        # A Ctrl-C inside `poll` can leave Popen's own lock held, and `wait` would then block forever.
        self._waitpid_lock = threading.RLock()
        _running.add(self)
        if _interrupted:
            self.ask_to_stop()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.ask_to_stop()
        self._finish()
        if not error_type:
            pause(0)

    def ask_to_stop(self) -> None:
        with contextlib.suppress(KeyError, ProcessLookupError):
            _running.remove(self)
            if self.returncode is None:  # `send_signal` would take the lock of another thread's process.
                os.kill(self.pid, self.stop_signal)

    def _finish(self) -> None:
        for pipe in filter(None, (self.stdin, self.stdout, self.stderr)):  # It may be blocked on any of them.
            with contextlib.suppress(OSError):
                pipe.close()
        self.wait()


class BackgroundProcess(Process):
    """A server or a load tool that writes to a log. Neither it nor its children can outlive labctl."""

    stop_signal = signal.SIGTERM
    # How long it has to stop before it is killed.
    grace_s = 5.0

    def __init__(self, command: Command, environment: Mapping[str, str], log: Path) -> None:
        self._log = log
        watched = ["/bin/sh", "-c", _WITH_WATCHER, "labctl-engine", *command]
        with log.open("ab") as output:
            self._log_start = output.tell()  # An earlier process may have written to the same log.
            super().__init__(watched, env=environment, stdin=subprocess.PIPE, stdout=output, stderr=output)

    def kill(self) -> None:
        """Kills it and its children at once, and waits for it."""
        _running.discard(self)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        super()._finish()

    def _finish(self) -> None:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.wait(self.grace_s)
        finally:
            self.kill()

    def output(self) -> str:
        """The end of what it has logged."""
        with self._log.open("rb") as log:
            log.seek(max(self._log_start, self._log.stat().st_size - _LOG_TAIL_BYTES))
            return log.read().decode(errors="replace")

    def exit_report(self, explain: Callable[[str, str], str] | None = None) -> str | None:
        """How it ended, or None while it runs. `explain` is given that and the log, and adds the cause."""
        if (status := self.poll()) is None:
            return None
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        report = explain(how, self.output()) if explain else f"{how}:\n  {last_lines(self.output())}"
        return f"{report}\n  The full log is {self._log}"


def run(command: Command, action: str, stdin: bytes = b"", **options: Any) -> str:
    """Returns the command's output. If it fails, the error reads "cannot <action>: ..."."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with Process(command, **pipes | options) as process:
        output, errors = process.communicate(stdin)
    if process.returncode:
        raise LabError(f"cannot {action}: {last_lines(errors.decode(errors='replace'))}")
    return output.decode(errors="replace")


def last_lines(text: str, count: int = 12) -> str:
    return "\n  ".join([line[:400] for line in text.splitlines() if line.strip()][-count:])
