"""Puts TLS in front of a server on loopback."""

import contextlib
import select
import socket
import socketserver
import ssl
import threading

import trustme


@contextlib.contextmanager
def terminating(port, authority_file, name="127.0.0.1"):
    """Yields the HTTPS address. The certificate is for `name`, from an authority written to `authority_file`."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(authority_file)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(name).configure_cert(context)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with (
                contextlib.suppress(OSError),
                context.wrap_socket(self.request, server_side=True) as front,
                socket.create_connection(("127.0.0.1", port)) as back,
            ):
                while True:
                    source = front if front.pending() else select.select([front, back], [], [])[0][0]
                    if not (data := source.recv(1 << 16)):
                        return
                    (back if source is front else front).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"https://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
