"""Starts the worker processes that send a run's load, and collects their reports."""

import contextlib
import math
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
from labctl.measure.loadgen.pacer import LoadJob
from labctl.measure.loadgen.worker import WorkerReport

# The open files that a worker needs besides its connections.
_SPARE_FILES = 32
# Time for the start message to reach every worker before the first request is due.
_START_DELAY_S = 0.005


def workers_for(streams: int) -> int:
    """The number of workers needed to keep this many connections open, given the limit on open files."""
    return math.ceil(streams / max(1, worker.open_file_limit() - _SPARE_FILES))


class _WorkerProcess:
    def __init__(self, inbox: queue.SimpleQueue[bytes | None]) -> None:
        self.pipe, worker_end = Pipe()
        # A new session makes Ctrl-C reach only the parent, which then saves the results.
        self.popen = subprocess.Popen(
            [sys.executable, "-P", "-m", worker.__name__, str(worker_end.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[worker_end.fileno()],
            start_new_session=True,
        )
        worker_end.close()
        # A thread empties the pipe, so that a busy parent never blocks the worker.
        self.reader = threading.Thread(target=self._read, args=(inbox,), daemon=True)
        self.reader.start()

    def _read(self, inbox: queue.SimpleQueue[bytes | None]) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                inbox.put(self.pipe.recv_bytes())
        inbox.put(None)


class WorkerPool:
    """Runs one job at a time, all against one server. Connections are reused between jobs."""

    def __init__(self) -> None:
        # Time 0 of the current job, on the monotonic clock.
        self.origin_s = 0.0
        self._inbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._processes = [_WorkerProcess(self._inbox)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.popen.kill()
            process.popen.wait()
            process.reader.join()
            process.pipe.close()

    def run(self, job: LoadJob, workers: int = 1) -> Iterator[WorkerReport]:
        """Starts the job and returns the workers' reports. Each worker sends about ten a second."""
        while len(self._processes) < workers:
            self._processes.append(_WorkerProcess(self._inbox))
        for number, process in enumerate(self._processes[:workers]):
            self._send_to([process], (job, number, workers))
        for _ in range(workers):
            self._receive()
        self.origin_s = time.monotonic() + _START_DELAY_S + job.schedule.lead_in_s
        self._send_to(self._processes[:workers], self.origin_s)
        return self._reports(workers)

    def stop(self) -> None:
        """Starts no more requests. Reports continue until the requests in flight have ended."""
        self._send_to(self._processes, worker.STOP)

    def abort(self) -> None:
        """Cancels the requests in flight. They get no record."""
        self._send_to(self._processes, worker.ABORT)

    def _reports(self, running: int) -> Iterator[WorkerReport]:
        decode = msgspec.msgpack.Decoder(WorkerReport).decode
        while running:
            report = decode(self._receive())
            if report.done:
                running -= 1
            yield report

    def _send_to(self, processes: list[_WorkerProcess], message: object) -> None:
        for process in processes:
            with contextlib.suppress(ConnectionError):  # `_receive` reports that the worker died.
                process.pipe.send(message)

    def _receive(self) -> bytes:
        if (message := self._inbox.get()) is None:
            raise LabError("a load generator process died; check whether this machine is out of memory")
        return message
