"""Runs helm, kubectl and tofu from several threads, so that one Ctrl-C ends them all in good order.

Each child has a session of its own and gets exactly one SIGINT: a second would make Terraform drop its state.
"""

import contextlib
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from labctl.core.errors import LabError

_interrupted = threading.Event()
_children: set[subprocess.Popen[bytes]] = set()


def interrupt() -> None:
    """Make every thread's command and pause end with KeyboardInterrupt."""
    _interrupted.set()
    for child in list(_children):
        _stop(child)


def pause(seconds: float) -> None:
    if _interrupted.wait(seconds):
        raise KeyboardInterrupt


def _stop(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(KeyError):
        _children.remove(child)
        child.send_signal(signal.SIGINT)


@contextlib.contextmanager
def started(command: Sequence[str | Path], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """On exit the child has ended: by itself, or by being asked to."""
    pause(0)
    options.setdefault("stdin", subprocess.DEVNULL)
    with subprocess.Popen(command, start_new_session=True, **options) as child:
        _children.add(child)
        try:
            yield child
        finally:
            _stop(child)
            for pipe in (child.stdin, child.stdout):
                with contextlib.suppress(OSError):
                    pipe and pipe.close()
            child.wait()
    pause(0)


def run(command: Sequence[str | Path], what: str, stdin: bytes = b"", **options: Any) -> str:
    """The command's output. `what` it does begins the error, if it fails."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with started(command, **pipes | options) as child:
        output, errors = child.communicate(stdin)
    if child.returncode:
        raise LabError(f"cannot {what}: {last_lines(errors.decode(errors='replace'))}")
    return output.decode(errors="replace")


def last_lines(text: str, count: int = 12) -> str:
    return "\n  ".join([line[:400] for line in text.splitlines() if line.strip()][-count:])
