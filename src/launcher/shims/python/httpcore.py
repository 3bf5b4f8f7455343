"""Names httpx's library to Courtesy over plain HTTP. Its CONNECT has a shape of its own."""

from typing import Any

from courtesy_shims import LIBRARY_HEADER, is_courtesy


def patch(module: Any) -> None:
    _announce(module._sync.http_proxy.ForwardHTTPConnection)
    _announce(module._async.http_proxy.AsyncForwardHTTPConnection)


def _announce(connection_class: Any) -> None:
    create = connection_class.__init__

    def create_and_announce(connection: Any, *args: Any, **kwargs: Any) -> None:
        create(connection, *args, **kwargs)
        proxy = getattr(connection, "_proxy_origin", None)
        if proxy and is_courtesy(proxy.host.decode(), proxy.port):
            header = tuple(part.encode() for part in LIBRARY_HEADER)
            connection._proxy_headers = [*getattr(connection, "_proxy_headers", ()), header]

    connection_class.__init__ = create_and_announce
