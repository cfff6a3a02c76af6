"""Gets an answer to each of many prompts, as fast as the server gives them, trying again where that can help."""

import email.utils
import heapq
import math
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from labctl.core.errors import LabError
from labctl.measure.loadgen.exchange import Exchange
from labctl.measure.loadgen.http_client import HttpClient
from labctl.serving.endpoint import Endpoint
from labctl.studies.batch.adaptive_concurrency import Window
from labctl.studies.batch.replies import Reply, Request
from labctl.studies.batch.reply_parser import reply_of
from labctl.workload.conversations import Conversation
from labctl.workload.schedule import Arrival

_ATTEMPTS = 5
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 3600
# No new row is begun while this many wait for another try.
_MOST_WAITING = 512
# After this many failures with no success between them, all sending pauses; and at last the server counts as dead.
_SUSPECT = 8
_BUSY = (429, 503)


@dataclass(order=True, slots=True)
class _Row:
    due_s: float
    number: int
    request: Request = field(compare=False)
    attempts: int = 0
    # How many requests had succeeded when this one last failed.
    seen: int = -1
    endpoint: Endpoint | None = field(default=None, compare=False)


class Sender:
    """Call `run` until `done`."""

    def __init__(
        self,
        endpoint: Endpoint,
        rows: Iterator[tuple[int, Request]],
        max_tokens: int,
        window: Window,
        timeout_s: float,
        keep: Callable[[Reply], None],
    ) -> None:
        self.answered = self.failed = 0
        self.in_flight: dict[int, _Row] = {}
        self._endpoint, self._rows, self._max_tokens, self._window = endpoint, rows, max_tokens, window
        self._timeout_s, self._keep, self._next = timeout_s, keep, next(rows, None)
        self._waiting: list[_Row] = []
        self._paused_s = self._failing_since_s = 0.0
        self._successes = self._failures = 0
        self._fatal: str | None = None
        self._client = HttpClient(endpoint)
        self._client.begin(time.monotonic(), self._on_done)

    @property
    def done(self) -> bool:
        return not (self._next or self._waiting or self.in_flight)

    def run(self, for_s: float) -> None:
        """Raises LabError once no further row can succeed."""
        client, until_s = self._client, self._client.now_s() + for_s
        while not (self.done or self._fatal) and (now_s := client.now_s()) < until_s:
            while len(self.in_flight) < self._window.limit and now_s >= self._paused_s and (row := self._due(now_s)):
                self._send(row)
            client.poll(0.005)
        if self._fatal:
            raise LabError(self._fatal)
        if len(self.in_flight) >= self._window.limit and all(each.response.times_s for each in client.in_flight()):
            self._window.all_are_served()
        client.close_lingering()
        client.fail_if_stalled(self._timeout_s)

    def close(self) -> None:
        self._client.close()

    def _due(self, now_s: float) -> _Row | None:
        if self._waiting and self._waiting[0].due_s <= now_s:
            return heapq.heappop(self._waiting)
        if not self._next or len(self._waiting) >= _MOST_WAITING:
            return None
        row, self._next = _Row(0, *self._next), next(self._rows, None)
        return row

    def _send(self, row: _Row) -> None:
        messages, max_tokens = row.request.messages, row.request.max_tokens or self._max_tokens
        request, row.endpoint = self._endpoint.request(messages, max_tokens, row.request.fields), self._endpoint
        exchange = Exchange(Arrival(row.number, None, 1), Conversation(messages, (), max_tokens), request)
        exchange.sent_s = self._client.now_s()
        self.in_flight[row.number] = row
        self._client.send(exchange)

    def _on_done(self, exchange: Exchange, end_s: float) -> None:
        row, answer = self.in_flight.pop(exchange.arrival.number), exchange.response
        # A model may rightly end its answer before any text.
        if answer.cause and not (answer.cause == "empty" and answer.finish_reason):
            self._on_failure(row, exchange, end_s)
            return
        if answer.times_s:
            self._window.succeeded(answer.times_s[0] - exchange.sent_s, end_s - exchange.sent_s)
        self._successes, self._failures, self._paused_s = self._successes + 1, 0, 0
        reply = reply_of(row.number, answer, row.request.max_tokens or self._max_tokens)
        reply.error, reply.warning = (text and self._endpoint.redact(text) for text in (reply.error, reply.warning))
        self.answered, self.failed = self.answered + (not reply.error), self.failed + bool(reply.error)
        self._keep(reply)

    def _on_failure(self, row: _Row, exchange: Exchange, now_s: float) -> None:
        answer, status = exchange.response, exchange.response.status or 0
        reason = f"{answer.cause}: {self._endpoint.redact(answer.message or '')[:500]}"
        if 300 <= status < 400 or status in (404, 405):  # The path is the likely cause.
            reason += f" (POST {self._endpoint.address})"
        if 300 <= status < 500 and status not in (408, 409, 429):
            self._on_refusal(row, status, reason)
            return
        if status in _BUSY or answer.cause in ("stalled", "client_limit"):
            self._window.refused(exchange.sent_s, now_s, len(self.in_flight))
        row.attempts += not (status == 429 and self._successes > row.seen)
        row.seen = self._successes
        backoff_s = _FIRST_PAUSE_S * 2 ** max(0, row.attempts - 1) * random.uniform(1, 1.25)
        asked_s = _seconds(answer.retry_after)
        row.due_s = now_s + (backoff_s if asked_s is None else min(max(asked_s, 0.05), _LONGEST_PAUSE_S))
        if row.attempts < _ATTEMPTS:
            heapq.heappush(self._waiting, row)
        else:
            self._give_up(row, f"{reason} ({_ATTEMPTS} attempts)")
        self._failures += 1
        if self._failures == 1:
            self._failing_since_s = now_s
        elif self._failures >= _SUSPECT:
            self._paused_s = row.due_s if asked_s else now_s + _FIRST_PAUSE_S
            if not self.in_flight and now_s - self._failing_since_s > max(self._timeout_s, _ATTEMPTS * (asked_s or 0)):
                self._fatal = (
                    f"every request to {self._endpoint.address} failed for {now_s - self._failing_since_s:.0f} s, "
                    f"the last with {reason}"
                )

    def _on_refusal(self, row: _Row, status: int, reason: str) -> None:
        if row.endpoint is self._endpoint and (adapted := self._endpoint.without_rejected_field(reason)):
            self._endpoint = adapted[0]
        if row.endpoint is not self._endpoint:
            heapq.heappush(self._waiting, row)
            return
        self._give_up(row, reason)
        if (status < 400 or status in (401, 403, 404, 405)) and not self._successes and self.failed >= _SUSPECT:
            self._fatal = f"{self._endpoint.address} refuses these requests with {reason}"

    def _give_up(self, row: _Row, reason: str) -> None:
        self.failed += 1
        self._keep(Reply(row.number, error=reason))


def _seconds(retry_after: bytes | None) -> float | None:
    """The header holds seconds or a date."""
    text = (retry_after or b"").decode(errors="replace")
    if date := email.utils.parsedate_tz(text):
        return email.utils.mktime_tz(date) - time.time()
    try:
        return seconds if math.isfinite(seconds := float(text)) else None
    except ValueError:
        return None
