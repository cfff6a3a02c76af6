"""An HTTP client that opens as many connections as its requests need, and records when each read arrived."""

import errno
import select
import ssl
import sys
import time
from collections.abc import Callable

from labctl.core.records import CLIENT_LIMIT
from labctl.measure.loadgen.connection import READ_BYTES, STAMP_BYTES, Connection, unpack_timespec
from labctl.measure.loadgen.exchange import Exchange
from labctl.serving.endpoint import Endpoint

_READ, _WRITE = select.POLLIN, select.POLLOUT
_CLIENT_LIMIT_ERRORS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)
# If a reused connection fails this soon after a request, the server had closed it before the request arrived.
# If it fails later, the server had accepted the request, and the lost time counts as latency.
_STALE_WITHIN_S = 0.25
# How long to wait after [DONE] for the end of the HTTP response, so that the connection can be reused.
_LINGER_S = 1.0


class HttpClient:
    """Times are seconds since `origin_s` on the monotonic clock. `on_done` is called once for each exchange."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.origin_s = 0.0
        self.on_done: Callable[[Exchange, float], None] = lambda exchange, end_s: None
        self._context = endpoint.tls()
        if sys.platform == "linux":
            self._poller, self._per_second = select.epoll(), 1
        else:
            self._poller, self._per_second = select.poll(), 1000
        self._busy: dict[int, tuple[Connection, Exchange]] = {}
        self._idle: dict[int, Connection] = {}
        self._polled_s = time.monotonic()
        self._wall_offset_s = time.time() - self._polled_s
        # When the latest text of any finished request arrived.
        self._latest_text_s = 0.0

    def now_s(self) -> float:
        return time.monotonic() - self.origin_s

    def begin(self, origin_s: float, on_done: Callable[[Exchange, float], None]) -> None:
        """Starts the clock of a point, and drops the connections that have closed since the previous point."""
        self.origin_s, self.on_done, self._latest_text_s = origin_s, on_done, 0.0
        self.poll(0)

    def send(self, exchange: Exchange) -> None:
        exchange.may_be_stale = bool(self._idle) and not exchange.resent
        try:
            if exchange.may_be_stale:
                connection = self._idle.popitem()[1]
            else:
                connection = Connection(self.endpoint, self._context)
                self._poller.register(connection.fd, _READ)
        except OSError as error:
            exchange.response.fail(*_cause_and_message(error))
            exchange.response.release()
            self.on_done(exchange, self.now_s())
            return
        self._busy[connection.fd] = connection, exchange
        try:
            connection.write(exchange.request)
            self._flush(connection)
        except OSError as error:
            self._on_connection_lost(connection, exchange, error)

    def poll(self, timeout_s: float) -> int:
        """Waits for the sockets and handles those that are ready. Returns their number."""
        entered_s = time.monotonic()
        events = self._poller.poll(timeout_s * self._per_second)
        polled_s = time.monotonic()
        # How long the sockets were not polled before these reads.
        unpolled_s = polled_s - self._polled_s - min(timeout_s, polled_s - entered_s)
        self._polled_s = polled_s
        # The kernel's timestamps use the wall clock, so they are ignored just after that clock has been changed.
        offset_s = time.time() - polled_s
        stamp_bytes = STAMP_BYTES if abs(offset_s - self._wall_offset_s) < 0.001 else 0
        self._wall_offset_s = offset_s
        offset_s += self.origin_s
        for fd, event in events:
            if fd not in self._busy:  # An event on an idle connection means that the server has closed it.
                self._close(self._idle[fd])
                continue
            connection, exchange = self._busy[fd]
            response = exchange.response
            try:
                if event == _WRITE:
                    exchange.read_lag_s += unpolled_s
                    self._flush(connection)
                    continue
                data, stamps, _, _ = connection.socket.recvmsg(READ_BYTES, stamp_bytes)
                if not data:
                    self._on_connection_lost(connection, exchange, None)
                    continue
                if connection.tls:
                    data = connection.decrypt(data)
                    self._flush(connection)
                    if not data:  # Part of the handshake. Any delay in the client delays the request.
                        exchange.read_lag_s += 0 if response.status else unpolled_s
                        continue
            except BlockingIOError:
                continue
            except OSError as error:
                self._on_connection_lost(connection, exchange, error)
                continue
            if stamps:
                seconds, nanoseconds = unpack_timespec(stamps[0][2])
                at_s = seconds - offset_s + nanoseconds * 1e-9
            else:
                at_s = self.now_s()
            chunks_before = len(response.times_s)
            response.feed(data, at_s)
            if not chunks_before:
                exchange.may_be_stale = False
                # A read has only the timestamp of its last packet. If the client was late, the first text looks late.
                if response.last_output_s and (len(response.times_s) > 1 or response.finish_reason or not stamps):
                    exchange.read_lag_s += unpolled_s + time.monotonic() - polled_s
            if response.done:
                self._finish(connection, exchange, at_s)
        return len(events)

    def in_flight(self) -> list[Exchange]:
        return [exchange for _, exchange in self._busy.values() if not exchange.response.done]

    def fail_requests(self, started_before_s: float, cause: str, message: str) -> None:
        for connection, exchange in list(self._busy.values()):
            if exchange.sent_s < started_before_s and not exchange.response.done:
                exchange.response.fail(cause, message)
                self._finish(connection, exchange, self.now_s())

    def fail_if_stalled(self, timeout_s: float) -> None:
        """Fails requests only if no stream has received text. Until then they may just be in the server's queue."""
        since_s = self.now_s() - timeout_s
        latest_s = (exchange.response.last_output_s or 0 for _, exchange in self._busy.values())
        if self._latest_text_s < since_s and all(at_s < since_s for at_s in latest_s):
            self.fail_requests(since_s, "stalled", f"no text arrived for {timeout_s:g} s (--timeout)")

    def close_lingering(self) -> None:
        """Closes the connections whose answer is complete but whose HTTP response never ended."""
        for connection, exchange in list(self._busy.values()):
            if exchange.response.done and self.now_s() - exchange.response.times_s[-1] > _LINGER_S:
                self._close(connection)

    def close_busy(self) -> None:
        """Closes every connection that is in use, which makes the server cancel those requests."""
        for connection, _ in list(self._busy.values()):
            self._close(connection)

    def close(self) -> None:
        self.close_busy()
        for connection in list(self._idle.values()):
            self._close(connection)

    def _flush(self, connection: Connection) -> None:
        if (is_writing := not connection.flush()) != connection.is_writing:
            connection.is_writing = is_writing
            self._poller.modify(connection.fd, _READ | _WRITE if is_writing else _READ)

    def _on_connection_lost(self, connection: Connection, exchange: Exchange, error: OSError | None) -> None:
        response, now_s = exchange.response, self.now_s()
        if exchange.may_be_stale:
            del self._busy[connection.fd]
            self._close(connection)
            if (lost_s := now_s - exchange.sent_s) < _STALE_WITHIN_S:
                exchange.start_s += lost_s
            exchange.resent = True
            self.send(exchange)
            return
        if error and response.status is None:
            response.fail(*_cause_and_message(error))
        response.eof(now_s)
        self._finish(connection, exchange, now_s)

    def _finish(self, connection: Connection, exchange: Exchange, end_s: float) -> None:
        """The answer has ended. The connection stays busy until the HTTP message has ended too."""
        response = exchange.response
        if response.complete and response.keep_alive and not connection.is_writing:
            del self._busy[connection.fd]
            self._idle[connection.fd] = connection
            response.release()
        elif response.complete or response.cause:
            self._close(connection)
        if not exchange.reported:
            exchange.reported = True
            self._latest_text_s = max(self._latest_text_s, response.last_output_s or 0)
            self.on_done(exchange, end_s)

    def _close(self, connection: Connection) -> None:
        fd = connection.fd
        if fd in self._busy:
            self._busy.pop(fd)[1].response.release()
        self._idle.pop(fd, None)
        self._poller.unregister(fd)
        connection.socket.close()


def _cause_and_message(error: OSError) -> tuple[str, str]:
    if isinstance(error, ssl.SSLError):
        return "tls", str(error)
    return CLIENT_LIMIT if error.errno in _CLIENT_LIMIT_ERRORS else "connection", error.strerror or str(error)
