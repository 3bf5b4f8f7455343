"""A TLS 1.2 site that renegotiates before it answers, as IIS does to ask for a client certificate.

It prints its port. The files `first.pem` and `second.pem` each hold a certificate and its key.
"""

import contextlib
import select
import socket
import threading

from OpenSSL import SSL


def context(name):
    made = SSL.Context(SSL.TLS_SERVER_METHOD)
    made.set_max_proto_version(SSL.TLS1_2_VERSION)
    made.set_options(SSL.OP_NO_TICKET)
    made.set_session_cache_mode(SSL.SESS_CACHE_OFF)
    made.use_certificate_file(name)
    made.use_privatekey_file(name)
    return made


def renegotiate(tls):
    tls.renegotiate()
    tls.do_handshake()
    tls.setblocking(False)
    while tls.renegotiate_pending():
        select.select([tls], [], [], 60)
        with contextlib.suppress(SSL.WantReadError):
            tls.recv(1)
    tls.setblocking(True)


def serve(tcp):
    tls = SSL.Connection(context("first.pem"), tcp)
    tls.set_accept_state()
    with tcp, contextlib.suppress(SSL.Error):
        while True:
            path = tls.recv(65536).split()[1]
            if path == b"/swap":
                tls.set_context(context("second.pem"))
            if path in (b"/renegotiate", b"/swap"):
                renegotiate(tls)
            if path in (b"/closed", b"/cut"):
                tls.sendall(b"HTTP/1.1 200 OK\r\nCache-Control: max-age=3600\r\n\r\npage")
                return path == b"/closed" and tls.shutdown()
            tls.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\npage")


listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
while True:
    threading.Thread(target=serve, args=[listener.accept()[0]]).start()
