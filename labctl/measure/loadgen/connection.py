"""One non-blocking TCP connection, with or without TLS, whose reads carry the kernel's time of arrival.

A timestamp taken when Python gets round to a read would add the client's own delays to the server's
latency. asyncio's transports cannot deliver the kernel's, and neither can an `SSLSocket`; hence a
bare socket, with TLS in memory.
"""

import contextlib
import errno
import os
import socket
import ssl
import struct
import sys

from labctl.serving.endpoint import Endpoint

# From Linux's asm-generic/socket.h; Python does not name it. Other systems do not stamp TCP.
_SO_TIMESTAMPNS = 35
TIMESPEC = struct.Struct("ll")
STAMP_BYTES = socket.CMSG_SPACE(TIMESPEC.size)
READ_BYTES = 1 << 16


class Connection:
    __slots__ = ("_handshaking", "_incoming", "_outgoing", "_unsent", "fd", "recvmsg", "socket", "tls")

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
        self.recvmsg = self.socket.recvmsg
        self._unsent = bytearray()
        self.tls: ssl.SSLObject | None = None
        # While the handshake lasts: the request that waits for it.
        self._handshaking: bytes | None = None
        if context:
            self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
            self.tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=endpoint.host)
            self._handshaking = b""

    def write(self, request: bytes) -> None:
        """Queue a request, for `flush` to send."""
        if not self.tls:
            self._unsent += request
        elif self._handshaking is None:
            self.tls.write(request)
        else:
            self._handshaking = request
            self.decrypt(b"")

    def flush(self) -> bool:
        """Send what the socket will take; true if that was everything."""
        if self.tls:
            self._unsent += self._outgoing.read()
        try:
            while self._unsent:
                del self._unsent[: self.socket.send(self._unsent)]
        except OSError as error:
            # Until it is connected, Linux asks to try again and macOS says that it is not.
            if error.errno not in (errno.EAGAIN, errno.ENOTCONN):
                raise
        return not self._unsent

    def decrypt(self, data: bytes) -> bytes:
        """The plain text that `data` completes. Call `flush` after it: TLS may have a reply to send."""
        assert self.tls
        self._incoming.write(data)
        plain = b""
        with contextlib.suppress(ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            if self._handshaking is not None:
                self.tls.do_handshake()
                self.tls.write(self._handshaking)
                self._handshaking = None
            while (self._incoming.pending or self.tls.pending()) and (part := self.tls.read(READ_BYTES)):
                plain += part
        return plain
