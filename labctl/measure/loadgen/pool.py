"""The load processes of one run, seen from the process that steers them."""

import contextlib
import math
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from multiprocessing import Pipe
from typing import Self

import msgspec

from labctl.core.errors import LabError
from labctl.measure.loadgen import worker
from labctl.measure.loadgen.pacer import Job
from labctl.measure.loadgen.worker import Report

# The files that a process needs besides its streams.
_SPARE_FILES = 32
# Time for the word to reach every process before the first request is due.
_LEAD_S = 0.005


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def workers_for(streams: int) -> int:
    """The fewest processes that may hold this many connections open."""
    return math.ceil(streams / max(1, worker.open_file_limit() - _SPARE_FILES))


class _Process:
    def __init__(self, inbox: queue.SimpleQueue[bytes | None]) -> None:
        self.pipe, theirs = Pipe()
        # In a session of its own, so that Ctrl-C reaches only the parent, which has results to save.
        self.popen = subprocess.Popen(
            [sys.executable, "-P", "-m", worker.__name__, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
        theirs.close()
        # A thread empties the pipe, so that a busy parent never holds up the load.
        self.reader = threading.Thread(target=self._read, args=(inbox,), daemon=True)
        self.reader.start()

    def _read(self, inbox: queue.SimpleQueue[bytes | None]) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                inbox.put(self.pipe.recv_bytes())
        inbox.put(None)


class Pool:
    """Runs one job at a time, all against one server. Connections are kept from job to job."""

    def __init__(self) -> None:
        # When the present job's clock reads 0, on the monotonic clock.
        self.origin_s = 0.0
        self._inbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._processes = [_Process(self._inbox)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.popen.kill()
        for process in self._processes:
            process.popen.wait()
            process.reader.join()
            process.pipe.close()

    def run(self, job: Job, workers: int = 1) -> Iterator[Report]:
        """Start the job, and return the workers' reports: about ten a second from each."""
        while len(self._processes) < workers:
            self._processes.append(_Process(self._inbox))
        for number, process in enumerate(self._processes[:workers]):
            self._tell([process], (job, number, workers))
        for _ in range(workers):
            self._receive()
        self.origin_s = time.monotonic() + _LEAD_S + job.schedule.lead_in_s
        self._tell(self._processes[:workers], self.origin_s)
        return self._reports(workers)

    def stop(self) -> None:
        """Start no more requests; the reports go on until those under way are over."""
        self._tell(self._processes, worker.STOP)

    def abort(self) -> None:
        """Hang up on the requests under way; they get no record."""
        self._tell(self._processes, worker.ABORT)

    def _reports(self, running: int) -> Iterator[Report]:
        decode = msgspec.msgpack.Decoder(Report).decode
        while running:
            report = decode(self._receive())
            running -= report.done
            yield report

    def _tell(self, processes: list[_Process], order: object) -> None:
        for process in processes:
            with contextlib.suppress(ConnectionError):  # Its reader reports the death.
                process.pipe.send(order)

    def _receive(self) -> bytes:
        if (message := self._inbox.get()) is None:
            raise LabError("a load process died; the machine may be out of memory")
        return message
