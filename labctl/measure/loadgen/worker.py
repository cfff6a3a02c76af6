"""A worker process. It only sends requests and records them, and exits when the pipe to its parent closes.

The parent sends `(job, worker, workers)`, waits for an empty reply, and then sends the point's time 0 on the monotonic
clock. The worker sends reports until one is `done`. Meanwhile the parent may send STOP or ABORT.
"""

import contextlib
import gc
import resource
import sys
import time
from multiprocessing.connection import Connection

import msgspec

from labctl.measure.loadgen.exchange import FinishedRequest
from labctl.measure.loadgen.http_client import HttpClient
from labctl.measure.loadgen.pacer import LoadJob, Pacer

STOP = "stop"
ABORT = "abort"
_REPORT_EVERY_S = 0.1


class WorkerReport(msgspec.Struct, array_like=True):
    worker: int
    finished: list[FinishedRequest]
    in_flight: int
    # One more than the highest conversation number used.
    conversations: int
    # The share of a core that the process used since its last report.
    cpu_share: float
    done: bool


def open_file_limit() -> int:
    """The hard limit on open files. macOS reports none, but enforces 10,240."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    return 10_240 if hard == resource.RLIM_INFINITY else hard


def raise_open_file_limit() -> int:
    limit, hard = open_file_limit(), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit


def _run(parent: Connection, client: HttpClient, job: LoadJob, worker: int, workers: int) -> None:
    gc.collect()
    parent.send_bytes(b"")
    pacer = Pacer(client, job, worker, workers, origin_s=parent.recv())
    done = False
    while not done:
        wall_s, cpu_s = time.monotonic(), time.process_time()
        pacer.run(_REPORT_EVERY_S)
        message = parent.recv() if parent.poll() else None
        if message == STOP:
            pacer.stop()
        done = pacer.done or message == ABORT
        cpu_share = (time.process_time() - cpu_s) / max(time.monotonic() - wall_s, _REPORT_EVERY_S)
        report = WorkerReport(worker, pacer.finished, pacer.in_flight, pacer.conversations, cpu_share, done)
        parent.send_bytes(msgspec.msgpack.encode(report))
        pacer.finished.clear()
    client.close_busy()


def main(fd: int) -> None:
    raise_open_file_limit()
    gc.disable()  # Garbage collection would delay requests, so it runs between jobs instead.
    parent = Connection(fd)
    client = None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            message = parent.recv()
            if message in (STOP, ABORT):  # It was sent before the parent had read the last report.
                continue
            job, worker, workers = message
            client = client or HttpClient(job.endpoint)
            _run(parent, client, job, worker, workers)


if __name__ == "__main__":
    main(int(sys.argv[1]))
