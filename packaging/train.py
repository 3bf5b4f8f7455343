"""Gives an instrumented Courtesy a typical crawl on loopback, for profile-guided optimisation.

usage: train.py PROGRAM
"""

from __future__ import annotations

import asyncio
import gzip
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import trustme

SITES = 16
RULES = "".join(f"Disallow: /area{number}/*.pdf\nDisallow: /old{number}/\n" for number in range(50))
PAGE = b"<!doctype html><title>A page</title>" + b"<p>Some words.</p>" * 100
BODIES = {
    "/robots.txt": (b"Content-Type: text/plain", f"User-agent: *\n{RULES}".encode()),
    "/data": (b"Content-Type: application/json", b"[" + b"1," * 500 + b"1]"),
    "/gzip": (b"Content-Type: text/html\r\nContent-Encoding: gzip", gzip.compress(PAGE)),
    "/large": (b"Content-Type: application/octet-stream", bytes(1 << 20)),
}
PATHS = ["/shop/shoes/item-1.html?colour=red", "/data", "/gzip"] * 33 + ["/large", "/old1/page"]


async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(asyncio.IncompleteReadError, asyncio.CancelledError, OSError):
        while head := await reader.readuntil(b"\r\n\r\n"):
            headers, body = BODIES.get(head.split()[1].decode(), (b"Content-Type: text/html", PAGE))
            start = b"HTTP/1.1 200 OK\r\n%s\r\nContent-Length: %d\r\n\r\n"
            writer.write(start % (headers, len(body)) + body)


async def crawl(proxy: int, site: str, tls: ssl.SSLContext | None) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", proxy)
    if tls:
        writer.write(f"CONNECT {site} HTTP/1.1\r\nHost: {site}\r\n\r\n".encode())
        await reader.readuntil(b"\r\n\r\n")
        await writer.start_tls(tls, server_hostname=site.split(":")[0])
    for path in PATHS * 4:
        writer.write(
            f"GET {'' if tls else f'http://{site}'}{path} HTTP/1.1\r\nHost: {site}\r\n"
            "User-Agent: python-requests/2\r\nAccept-Encoding: gzip\r\nAccept: */*\r\n"
            "Connection: keep-alive\r\n\r\n".encode()
        )
        head = await reader.readuntil(b"\r\n\r\n")
        if head.split()[1] != (b"403" if path.startswith("/old") else b"200"):
            raise RuntimeError(head)
        await reader.readexactly(int(head.split(b"Content-Length: ")[1].split()[0]))
    writer.close()


async def train(program: str, folder: Path) -> None:
    names = [f"site{number}.test" for number in range(SITES)]
    authority, serving = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(*names).configure_cert(serving)
    authority.cert_pem.write_to_path(str(folder / "sites.pem"))
    servers = [await asyncio.start_server(answer, "127.0.0.1", ssl=it) for it in (serving, None)]
    secure, plain = (server.sockets[0].getsockname()[1] for server in servers)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    # One site has fewer turns than clients, so that requests are held too.
    (folder / "settings.toml").write_text(
        f'identity.contact = "train@site.test"\nserver.listen = "127.0.0.1:{port}"\n'
        'server.admin_listen = "127.0.0.1:0"\nserver.state_dir = "state"\npace.delay = 0\n'
        'pace.concurrency = 8\nupstream.allow_networks = ["127.0.0.1"]\n'
        'upstream.extra_roots = ["sites.pem"]\n'
        + "".join(f'upstream.resolve."{name}" = "127.0.0.1"\n' for name in names)
        + f'[[site]]\nhosts = ["{names[0]}"]\npace.concurrency = 1\n'
    )
    proxy = await asyncio.create_subprocess_exec(
        program, "serve", "--config=settings.toml", cwd=folder, stderr=subprocess.PIPE
    )
    try:
        assert proxy.stderr is not None
        await proxy.stderr.readuntil(b"courtesy env")
        trusting = ssl.create_default_context(cafile=folder / "state/certs/ca.pem")
        crawls = [(f"{name}:{secure}", trusting) for name in names * 4]
        await asyncio.gather(
            *(crawl(port, site, tls) for site, tls in crawls),
            *(crawl(port, f"{name}:{plain}", None) for name in names),
        )
    finally:
        # The profile is written as the program exits.
        proxy.send_signal(signal.SIGTERM)
        await proxy.communicate()


with tempfile.TemporaryDirectory() as work:
    asyncio.run(asyncio.wait_for(train(sys.argv[1], Path(work)), 600))
