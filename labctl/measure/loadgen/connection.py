"""One non-blocking TCP connection, with or without TLS. Each read comes with the kernel's receive timestamp.

A timestamp taken in Python would add the client's own delays to the server's latency. Neither asyncio's transports nor
an `SSLSocket` can return the kernel's timestamp, so this uses a plain socket and does TLS in memory.
"""

import contextlib
import errno
import os
import socket
import ssl
import struct
import sys

from labctl.serving.endpoint import Endpoint

# From Linux's asm-generic/socket.h; Python has no name for it. Other systems have no timestamps for TCP.
_SO_TIMESTAMPNS = 35
unpack_timespec = struct.Struct("ll").unpack
STAMP_BYTES = socket.CMSG_SPACE(struct.calcsize("ll"))
READ_BYTES = 1 << 16


class Connection:
    def __init__(self, endpoint: Endpoint, context: ssl.SSLContext | None) -> None:
        self.socket = socket.socket(socket.AF_INET6 if ":" in endpoint.ip else socket.AF_INET)
        self.socket.setblocking(False)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if sys.platform == "linux":
            self.socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        if (code := self.socket.connect_ex((endpoint.ip, endpoint.port))) not in (0, errno.EINPROGRESS):
            self.socket.close()
            raise OSError(code, os.strerror(code))
        self.fd = self.socket.fileno()
        # Whether the poller is waiting for room in the socket, to send the rest of a request.
        self.is_writing = False
        self._unsent = bytearray()
        self.tls: ssl.SSLObject | None = None
        # The request that TLS has not encrypted yet, because its handshake is in progress.
        self._unencrypted = b""
        if context:
            self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
            self.tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=endpoint.host)

    def write(self, request: bytes) -> None:
        """Queues a request for `flush` to send."""
        if self.tls:
            self._unencrypted = request
            self.decrypt(b"")
        else:
            self._unsent += request

    def flush(self) -> bool:
        """Sends as much as the socket accepts. Returns whether everything was sent."""
        if self.tls:
            self._unsent += self._outgoing.read()
        try:
            while self._unsent:
                del self._unsent[: self.socket.send(self._unsent)]
        except OSError as error:
            # While the socket is still connecting, Linux gives EAGAIN and macOS gives ENOTCONN.
            if error.errno not in (errno.EAGAIN, errno.ENOTCONN):
                raise
        return not self._unsent

    def decrypt(self, data: bytes) -> bytes:
        """Returns the plain text that is now available. Call `flush` afterwards, as TLS may have a reply to send."""
        assert self.tls
        self._incoming.write(data)
        plain = b""
        with contextlib.suppress(ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            if self._unencrypted:
                self.tls.do_handshake()  # This does nothing once the handshake is complete.
                self.tls.write(self._unencrypted)
                self._unencrypted = b""
            while (self._incoming.pending or self.tls.pending()) and (part := self.tls.read(READ_BYTES)):
                plain += part
        return plain
