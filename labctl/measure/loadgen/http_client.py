"""Carries exchanges over as many connections as they need, and notes when each read arrived."""

import errno
import select
import ssl
import sys
import time
from collections.abc import Callable

from labctl.core.records import CLIENT_LIMIT
from labctl.measure.loadgen.connection import READ_BYTES, STAMP_BYTES, TIMESPEC, Connection
from labctl.measure.loadgen.exchange import Exchange
from labctl.serving.endpoint import Endpoint

_READ, _WRITE = select.POLLIN, select.POLLOUT
_OWN_LIMITS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)
# A kept-alive connection that dies this soon after a request was closed before the request came.
# One that dies later had taken it, and that time stays on the clock.
_STALE_WITHIN_S = 0.25
# How long a connection may take, after [DONE], to end its HTTP message and be used again.
_LINGER_S = 1.0


class Client:
    """Times are seconds since `origin_s` on the monotonic clock. `on_done` hears of each exchange once."""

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
        self._writing: set[int] = set()
        self._polled_s = time.monotonic()
        self._wall_offset_s = time.time() - self._polled_s
        # For how long, before the present reads, the sockets went unwatched.
        self._blind_s = 0.0
        self._latest_text_s = 0.0

    def now_s(self) -> float:
        return time.monotonic() - self.origin_s

    def begin(self, origin_s: float, on_done: Callable[[Exchange, float], None]) -> None:
        """Start a point's clock, and let go of the connections that have closed since the last one."""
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
            exchange.answer.fail(*_described(error))
            exchange.answer.release()
            self.on_done(exchange, self.now_s())
            return
        self._busy[connection.fd] = connection, exchange
        try:
            connection.write(exchange.request)
            self._flush(connection)
        except OSError as error:
            self._lost(connection, exchange, error)

    def poll(self, timeout_s: float) -> int:
        """Wait for the sockets and serve those that are ready; returns how many were."""
        entered_s = time.monotonic()
        events = self._poller.poll(timeout_s * self._per_second)
        polled_s = time.monotonic()
        self._blind_s = polled_s - self._polled_s - min(timeout_s, polled_s - entered_s)
        self._polled_s = polled_s
        # The kernel stamps by the wall clock. Just after that clock was set, its stamps mean nothing.
        offset_s = time.time() - polled_s
        stamp_bytes = STAMP_BYTES if abs(offset_s - self._wall_offset_s) < 0.001 else 0
        self._wall_offset_s = offset_s
        offset_s += self.origin_s
        busy, unpack = self._busy, TIMESPEC.unpack
        for fd, event in events:
            if fd not in busy:  # An idle connection has nothing to say but goodbye.
                self._close(self._idle[fd])
                continue
            connection, exchange = busy[fd]
            answer = exchange.answer
            try:
                if event == _WRITE:
                    exchange.read_lag_s += self._blind_s
                    self._flush(connection)
                    continue
                data, stamps, _, _ = connection.recvmsg(READ_BYTES, stamp_bytes)
                if not data:
                    self._lost(connection, exchange, None)
                    continue
                if connection.tls:
                    data = connection.decrypt(data)
                    self._flush(connection)
                    if not data:  # Part of the handshake: the request waits on this side's turn.
                        exchange.read_lag_s += 0 if answer.status else self._blind_s
                        continue
            except BlockingIOError:
                continue
            except OSError as error:
                self._lost(connection, exchange, error)
                continue
            if stamps:
                seconds, nanoseconds = unpack(stamps[0][2])
                at_s = seconds - offset_s + nanoseconds * 1e-9
            else:
                at_s = self.now_s()
            if answer.times_s and not answer.done:
                answer.feed(data, at_s)
                if answer.done:
                    self._finish(connection, exchange, at_s)
            else:
                self._read_outside_text(connection, exchange, data, at_s, bool(stamps))
        return len(events)

    def under_way(self) -> list[Exchange]:
        return [exchange for _, exchange in self._busy.values() if not exchange.answer.done]

    def give_up(self, started_before_s: float, cause: str, message: str) -> None:
        for connection, exchange in list(self._busy.values()):
            if exchange.sent_s < started_before_s and not exchange.answer.done:
                exchange.answer.fail(cause, message)
                self._finish(connection, exchange, self.now_s())

    def give_up_if_silent(self, timeout_s: float) -> None:
        """A request that only waits its turn is not stalled for as long as any other gets text."""
        if (since_s := self.now_s() - timeout_s) > self._latest_text_s:
            latest = (each.answer.times_s[-1] for each in self.under_way() if each.answer.times_s)
            self._latest_text_s = max(self._latest_text_s, max(latest, default=0.0))
        if since_s > self._latest_text_s:
            self.give_up(since_s, "stalled", f"no text came for {timeout_s:g} s (--timeout)")

    def tidy(self) -> None:
        """Close connections whose answer is over but whose server never ended the response."""
        for connection, exchange in list(self._busy.values()):
            if exchange.answer.done and self.now_s() - exchange.answer.times_s[-1] > _LINGER_S:
                self._close(connection)

    def hang_up(self) -> None:
        """Close every connection that is in use, which also makes the server drop its request."""
        for connection, _ in list(self._busy.values()):
            self._close(connection)

    def close(self) -> None:
        self.hang_up()
        for connection in list(self._idle.values()):
            self._close(connection)

    def _read_outside_text(
        self, connection: Connection, exchange: Exchange, data: bytes, at_s: float, stamped: bool
    ) -> None:
        """A read up to the first with text, or one after [DONE]."""
        answer, was_done = exchange.answer, exchange.answer.done
        exchange.may_be_stale = False
        answer.feed(data, at_s)
        if was_done:
            self._settle(connection, exchange)
            return
        # A read has one stamp, its last packet's: text that queued behind a late client looks later.
        if answer.times_s and (len(answer.times_s) > 1 or answer.finish_reason or not stamped):
            exchange.read_lag_s += self._blind_s + time.monotonic() - self._polled_s
        if answer.done:
            self._finish(connection, exchange, at_s)

    def _flush(self, connection: Connection) -> None:
        fd = connection.fd
        if connection.flush() == (fd in self._writing):
            self._writing ^= {fd}
            self._poller.modify(fd, _READ | _WRITE if fd in self._writing else _READ)

    def _lost(self, connection: Connection, exchange: Exchange, error: OSError | None) -> None:
        answer, now_s = exchange.answer, self.now_s()
        if exchange.may_be_stale:
            del self._busy[connection.fd]
            self._close(connection)
            if (lost_s := now_s - exchange.sent_s) < _STALE_WITHIN_S:
                exchange.start_s += lost_s
            exchange.resent = True
            self.send(exchange)
            return
        was_done = answer.done
        if error and answer.status is None:
            answer.fail(*_described(error))
        answer.eof(now_s)
        self._close(connection)
        if not was_done:
            self._report(exchange, now_s)

    def _finish(self, connection: Connection, exchange: Exchange, end_s: float) -> None:
        self._settle(connection, exchange)
        self._report(exchange, end_s)

    def _report(self, exchange: Exchange, end_s: float) -> None:
        if times_s := exchange.answer.times_s:
            self._latest_text_s = max(self._latest_text_s, times_s[-1])
        self.on_done(exchange, end_s)

    def _settle(self, connection: Connection, exchange: Exchange) -> None:
        answer = exchange.answer
        if answer.reusable and connection.fd not in self._writing:
            del self._busy[connection.fd]
            self._idle[connection.fd] = connection
            answer.release()
        elif answer.complete or answer.cause:
            self._close(connection)

    def _close(self, connection: Connection) -> None:
        fd = connection.fd
        if fd in self._busy:
            self._busy.pop(fd)[1].answer.release()
        self._idle.pop(fd, None)
        self._writing.discard(fd)
        self._poller.unregister(fd)
        connection.socket.close()


def _described(error: OSError) -> tuple[str, str]:
    if isinstance(error, ssl.SSLError):
        return "tls", str(error)
    return CLIENT_LIMIT if error.errno in _OWN_LIMITS else "connection", error.strerror or str(error)
