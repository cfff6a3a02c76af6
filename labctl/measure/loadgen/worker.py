"""A load process. It does nothing but send and record, and ends when its parent's pipe closes.

The parent sends `(job, worker, workers)`, gets an empty reply, and sends the point's origin on the
monotonic clock. Reports follow, up to one that is `done`. Meanwhile it may send STOP or ABORT.
"""

import contextlib
import gc
import resource
import sys
import time
from multiprocessing.connection import Connection

import msgspec

from labctl.measure.loadgen.exchange import Finished
from labctl.measure.loadgen.http_client import Client
from labctl.measure.loadgen.pacer import Job, Pacer

STOP = "stop"
ABORT = "abort"
_REPORT_EVERY_S = 0.1


class Report(msgspec.Struct, array_like=True):
    worker: int
    finished: list[Finished]
    in_flight: int
    # One more than the highest conversation number used.
    conversations: int
    # The share of a core that the process took since its last report.
    cpu_share: float
    done: bool


def open_file_limit() -> int:
    """The most that a process may raise its limit to. macOS reports no limit, yet has this one."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    return 10_240 if hard == resource.RLIM_INFINITY else hard


def raise_open_file_limit() -> int:
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (limit := open_file_limit(), resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    return limit


def _run(parent: Connection, client: Client, job: Job, worker: int, workers: int) -> None:
    gc.collect()
    parent.send_bytes(b"")
    pacer = Pacer(client, job, worker, workers, origin_s=parent.recv())
    done = False
    while not done:
        wall_s, cpu_s = time.monotonic(), time.process_time()
        pacer.run(_REPORT_EVERY_S)
        order = parent.recv() if parent.poll() else None
        if order == STOP:
            pacer.stop()
        done = pacer.done or order == ABORT
        cpu_share = (time.process_time() - cpu_s) / max(time.monotonic() - wall_s, _REPORT_EVERY_S)
        report = Report(worker, pacer.finished, pacer.in_flight, pacer.conversations, cpu_share, done)
        parent.send_bytes(msgspec.msgpack.encode(report))
        pacer.finished.clear()
    client.hang_up()


def main(fd: int) -> None:
    raise_open_file_limit()
    gc.disable()  # A collection would pause the schedule; one runs between jobs instead.
    parent = Connection(fd)
    client = None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            order = parent.recv()
            if order in (STOP, ABORT):  # It crossed the last report on the way.
                continue
            job, worker, workers = order
            client = client or Client(job.endpoint)
            _run(parent, client, job, worker, workers)


if __name__ == "__main__":
    main(int(sys.argv[1]))
