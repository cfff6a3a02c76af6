"""Sends the rows of a batch as fast as the server answers them, and retries those where that can help."""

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
from labctl.studies.batch.adaptive_concurrency import AdaptiveConcurrency
from labctl.studies.batch.answer_store import Reply
from labctl.studies.batch.reply_parser import parse_reply
from labctl.studies.batch.request_file import RowRequest
from labctl.workload.conversations import Conversation
from labctl.workload.schedule import Arrival

_MAX_ATTEMPTS = 5
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 3600
# No new row is sent while this many wait for a retry.
_MAX_RETRY_QUEUE = 512
# After this many failures in a row, all sending pauses. If they continue until the timeout, the model is stopped.
_FAILURE_STREAK = 8
_OVERLOAD_STATUSES = (429, 503)


@dataclass(order=True, slots=True)
class _PendingRow:
    due_s: float
    number: int
    request: RowRequest = field(compare=False)
    attempts: int = 0
    # How many requests had succeeded when this one last failed.
    successes_at_failure: int = -1
    # The endpoint as it was when this row was last sent.
    endpoint: Endpoint | None = field(default=None, compare=False)


class RowSender:
    """Call `run` until `done`."""

    def __init__(
        self,
        endpoint: Endpoint,
        rows: Iterator[tuple[int, RowRequest]],
        max_tokens: int,
        concurrency: AdaptiveConcurrency,
        timeout_s: float,
        save: Callable[[Reply], None],
    ) -> None:
        self.answered = self.failed = 0
        self.in_flight: dict[int, _PendingRow] = {}
        self._endpoint, self._rows, self._max_tokens, self._concurrency = endpoint, rows, max_tokens, concurrency
        self._timeout_s, self._save, self._next_row = timeout_s, save, next(rows, None)
        self._retry_queue: list[_PendingRow] = []
        self._paused_until_s = self._failing_since_s = 0.0
        self._successes = self._failures_in_a_row = 0
        self._fatal_error: str | None = None
        self._client = HttpClient(endpoint)
        self._client.begin(time.monotonic(), self._on_done)

    @property
    def done(self) -> bool:
        return not (self._next_row or self._retry_queue or self.in_flight)

    def run(self, for_s: float) -> None:
        """Raises LabError once no further row can succeed."""
        client, until_s = self._client, self._client.now_s() + for_s
        while not (self.done or self._fatal_error) and (now_s := client.now_s()) < until_s:
            while (
                len(self.in_flight) < self._concurrency.limit
                and now_s >= self._paused_until_s
                and (row := self._next_due(now_s))
            ):
                self._send(row)
            client.poll(0.005)
        if self._fatal_error:
            raise LabError(self._fatal_error)
        if len(self.in_flight) >= self._concurrency.limit and all(each.response.times_s for each in client.in_flight()):
            self._concurrency.on_all_streaming()
        client.close_lingering()
        client.fail_if_stalled(self._timeout_s)

    def close(self) -> None:
        self._client.close()

    def _next_due(self, now_s: float) -> _PendingRow | None:
        if self._retry_queue and self._retry_queue[0].due_s <= now_s:
            return heapq.heappop(self._retry_queue)
        if not self._next_row or len(self._retry_queue) >= _MAX_RETRY_QUEUE:
            return None
        row, self._next_row = _PendingRow(0, *self._next_row), next(self._rows, None)
        return row

    def _send(self, row: _PendingRow) -> None:
        messages, max_tokens = row.request.messages, row.request.max_tokens or self._max_tokens
        request, row.endpoint = self._endpoint.request(messages, max_tokens, row.request.fields), self._endpoint
        exchange = Exchange(Arrival(row.number, None, 1), Conversation(messages, (), max_tokens), request)
        exchange.sent_s = self._client.now_s()
        self.in_flight[row.number] = row
        self._client.send(exchange)

    def _on_done(self, exchange: Exchange, end_s: float) -> None:
        row, answer = self.in_flight.pop(exchange.arrival.number), exchange.response
        # An empty answer that ended normally is not a failure.
        if answer.cause and not (answer.cause == "empty" and answer.finish_reason):
            self._on_failure(row, exchange, end_s)
            return
        if answer.times_s:
            self._concurrency.on_success(answer.times_s[0] - exchange.sent_s, end_s - exchange.sent_s)
        self._successes, self._failures_in_a_row, self._paused_until_s = self._successes + 1, 0, 0
        reply = parse_reply(row.number, answer, row.request.max_tokens or self._max_tokens)
        reply.error, reply.warning = (text and self._endpoint.redact(text) for text in (reply.error, reply.warning))
        self.answered, self.failed = self.answered + (not reply.error), self.failed + bool(reply.error)
        self._save(reply)

    def _on_failure(self, row: _PendingRow, exchange: Exchange, now_s: float) -> None:
        answer, status = exchange.response, exchange.response.status or 0
        reason = f"{answer.cause}: {self._endpoint.redact(answer.message or '')[:500]}"
        if 300 <= status < 400 or status in (404, 405):  # The path is the likely cause.
            reason += f" (POST {self._endpoint.address})"
        if 300 <= status < 500 and status not in (408, 409, 429):
            self._on_refusal(row, status, reason)
            return
        if status in _OVERLOAD_STATUSES or answer.cause in ("stalled", "client_limit"):
            self._concurrency.on_overload(exchange.sent_s, now_s, len(self.in_flight))
        # A rate limit uses up no attempt as long as other rows get through.
        if status != 429 or self._successes <= row.successes_at_failure:
            row.attempts += 1
        row.successes_at_failure = self._successes
        backoff_s = _FIRST_PAUSE_S * 2 ** max(0, row.attempts - 1) * random.uniform(1, 1.25)
        retry_after_s = _parse_retry_after(answer.retry_after)
        row.due_s = now_s + (backoff_s if retry_after_s is None else min(max(retry_after_s, 0.05), _LONGEST_PAUSE_S))
        if row.attempts < _MAX_ATTEMPTS:
            heapq.heappush(self._retry_queue, row)
        else:
            self._give_up(row, f"{reason} ({_MAX_ATTEMPTS} attempts)")
        self._failures_in_a_row += 1
        if self._failures_in_a_row == 1:
            self._failing_since_s = now_s
        elif self._failures_in_a_row >= _FAILURE_STREAK:
            self._paused_until_s = row.due_s if retry_after_s else now_s + _FIRST_PAUSE_S
            if not self.in_flight and now_s - self._failing_since_s > max(
                self._timeout_s, _MAX_ATTEMPTS * (retry_after_s or 0)
            ):
                self._fatal_error = (
                    f"every request to {self._endpoint.address} failed for {now_s - self._failing_since_s:.0f} s, "
                    f"the last with {reason}"
                )

    def _on_refusal(self, row: _PendingRow, status: int, reason: str) -> None:
        """If the server refused an optional field, the row is sent again without it. Otherwise the row fails."""
        if row.endpoint is self._endpoint and (adapted := self._endpoint.without_rejected_field(reason)):
            self._endpoint = adapted[0]
        if row.endpoint is not self._endpoint:
            heapq.heappush(self._retry_queue, row)
            return
        self._give_up(row, reason)
        if (status < 400 or status in (401, 403, 404, 405)) and not self._successes and self.failed >= _FAILURE_STREAK:
            self._fatal_error = f"{self._endpoint.address} refuses these requests with {reason}"

    def _give_up(self, row: _PendingRow, reason: str) -> None:
        self.failed += 1
        self._save(Reply(row.number, error=reason))


def _parse_retry_after(retry_after: bytes | None) -> float | None:
    """Returns the seconds to wait. The header holds either seconds or a date."""
    text = (retry_after or b"").decode(errors="replace")
    if date := email.utils.parsedate_tz(text):
        return email.utils.mktime_tz(date) - time.time()
    try:
        return seconds if math.isfinite(seconds := float(text)) else None
    except ValueError:
        return None
