"""Starts each request of a schedule on time, and fails the requests that take too long."""

import heapq
import itertools
import math
import time
from dataclasses import dataclass

from labctl.core.records import CLIENT_LIMIT
from labctl.measure.loadgen.document import DocumentResponse
from labctl.measure.loadgen.exchange import Exchange, FinishedRequest
from labctl.measure.loadgen.http_client import HttpClient
from labctl.measure.loadgen.sse import StreamedResponse
from labctl.serving.endpoint import Endpoint
from labctl.workload.conversations import Conversation
from labctl.workload.schedule import Arrival, Schedule

# The longest wait in the poller. A pause of the process that is shorter than this can go unnoticed.
_TICK_S = 0.01
# Waking up for every token costs more CPU than reading it. When reads are this frequent, the loop sleeps briefly and
# then handles them in a batch. The kernel's timestamps keep their times exact.
_BATCH_SLEEP_S = 0.001
_BATCH_FROM_READS_PER_S = 2000
# The sockets are read after this many starts, even if more requests are due.
_STARTS_AT_ONCE = 16
# The pause before a concurrency slot tries again when the server cannot be reached.
_UNREACHABLE_PAUSE_S = 0.1


@dataclass(frozen=True)
class LoadJob:
    endpoint: Endpoint
    schedule: Schedule
    # A request fails after this long with no text from the server, on its stream or any other.
    timeout_s: float
    # Requests that are still running this long after the latest start fail.
    drain_s: float


class Pacer:
    """One worker's share of a job. Call `run` until `done`, collecting `finished` in between."""

    def __init__(self, client: HttpClient, job: LoadJob, worker: int, workers: int, origin_s: float) -> None:
        self.finished: list[FinishedRequest] = []
        self.in_flight = 0
        self.conversations = 0
        self._client, self._job = client, job
        self._arrivals = job.schedule.share(worker, workers)
        self._closed_loop = bool(job.schedule.load.concurrency)
        self._stop_s = job.schedule.duration_s or math.inf
        # With a lead-in the arrivals never end, so each worker counts its own share of the requests.
        requests = job.schedule.requests if job.schedule.lead_in_s else None
        self._requests_left = len(range(worker, requests, workers)) if requests else math.inf
        # A heap of the requests to start, by due time. None is a free concurrency slot, which takes the next arrival.
        self._due: list[tuple[float, int, Exchange | None]] = []
        self._order = itertools.count()
        self._latest_start_s = self._checked_s = -job.schedule.lead_in_s
        self._batches_reads = False
        client.begin(origin_s, self._on_done)
        for _ in range(worker, job.schedule.load.concurrency or 0, workers):
            self._queue(-math.inf, None)
        if not self._closed_loop and self._requests_left:
            self._queue_arrival()

    @property
    def done(self) -> bool:
        return not (self._due or self.in_flight)

    def stop(self) -> None:
        """Starts no more requests."""
        self._stop_s = -math.inf
        self._due.clear()

    def run(self, for_s: float) -> None:
        client, due = self._client, self._due
        began_s, reads = client.now_s(), 0
        while not self.done and (now_s := client.now_s()) < began_s + for_s:
            for _ in range(_STARTS_AT_ONCE):
                if not due or due[0][0] > now_s:
                    break
                self._start(*heapq.heappop(due)[::2])
            wait_s = min(due[0][0] - client.now_s(), _TICK_S) if due else _TICK_S
            if wait_s > 0 and (self._batches_reads or wait_s < 0.002):  # The poller counts in whole milliseconds.
                time.sleep(min(wait_s, _BATCH_SLEEP_S if self._batches_reads else 0.0003))
                wait_s = 0
            reads += client.poll(max(0.0, wait_s - 0.001))
        self._batches_reads = reads > _BATCH_FROM_READS_PER_S * for_s
        if client.now_s() - self._checked_s > min(1.0, self._job.timeout_s / 4, self._job.drain_s / 4):
            self._enforce_deadlines()

    def _queue(self, due_s: float, exchange: Exchange | None) -> None:
        if due_s < self._stop_s:
            heapq.heappush(self._due, (due_s, next(self._order), exchange))

    def _next_conversation(self) -> Exchange | None:
        if (arrival := next(self._arrivals, None)) is None:
            return None
        schedule = self._job.schedule
        self.conversations = arrival.number + 1
        return self._exchange(arrival, schedule.workload.conversation(schedule.first, arrival.number), turn=0)

    def _exchange(self, arrival: Arrival, conversation: Conversation, turn: int) -> Exchange:
        request = self._job.endpoint.request(conversation.messages, conversation.output_tokens, conversation.fields)
        kind = self._job.endpoint.kind
        if kind.streams_text:
            return Exchange(arrival, conversation, request, turn, StreamedResponse())
        response = DocumentResponse(kind=kind, texts=self._job.schedule.workload.batch_size)
        return Exchange(arrival, conversation, request, turn, response)

    def _queue_arrival(self) -> None:
        """Builds the next request before it is due, so that building it causes no delay."""
        if exchange := self._next_conversation():
            self._queue(exchange.arrival.offset_s or 0.0, exchange)

    def _start(self, due_s: float, exchange: Exchange | None) -> None:
        if not (exchange := exchange or self._next_conversation()):
            return
        self._latest_start_s = exchange.sent_s = now_s = self._client.now_s()
        exchange.start_s = now_s if self._closed_loop else due_s
        exchange.send_lag_s = now_s - due_s if due_s > -math.inf else 0.0
        self.in_flight += 1
        if not self._is_lead_in(exchange):
            self._requests_left -= 1
        if not self._requests_left:
            self.stop()
        self._client.send(exchange)
        if not self._closed_loop and not exchange.turn:
            self._queue_arrival()

    def _is_lead_in(self, exchange: Exchange) -> bool:
        return bool(self._job.schedule.lead_in_s) and exchange.sent_s < 0

    def _on_done(self, exchange: Exchange, end_s: float) -> None:
        job, response = self._job, exchange.response
        self.in_flight -= 1
        if response.message:
            response.message = job.endpoint.redact(response.message)
        if not self._is_lead_in(exchange):
            self.finished.append(exchange.finished_at(job.endpoint, end_s))
        if exchange.continue_conversation():
            next_turn = self._exchange(exchange.arrival, exchange.conversation, exchange.turn + 1)
            self._queue(end_s + job.schedule.think_s, next_turn)
        elif self._closed_loop:
            unreachable = response.status is None and response.cause in ("connection", CLIENT_LIMIT)
            self._queue(end_s + (_UNREACHABLE_PAUSE_S if unreachable else 0), None)

    def _enforce_deadlines(self) -> None:
        client, job = self._client, self._job
        self._checked_s = now_s = client.now_s()
        client.close_lingering()
        client.fail_if_stalled(job.timeout_s)
        if now_s - self._latest_start_s > job.drain_s:
            client.fail_requests(now_s, "unfinished", f"not finished {job.drain_s:g} s after the last start (--drain)")
