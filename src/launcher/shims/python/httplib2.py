"""Sends httplib2 through Courtesy. Without PySocks, it goes direct for HTTPS and fails for HTTP."""

from typing import Any

from courtesy_shims import is_courtesy, open_tunnel


def patch(module: Any) -> None:
    _tunnel_through_courtesy(module.HTTPConnectionWithTimeout, is_tls=False)
    _tunnel_through_courtesy(module.HTTPSConnectionWithTimeout, is_tls=True)


def _tunnel_through_courtesy(connection_class: Any, is_tls: bool) -> None:
    connect_as_usual = connection_class.connect

    def connect(connection: Any) -> None:
        proxy = getattr(connection, "proxy_info", None)
        if not (proxy and is_courtesy(proxy.proxy_host, proxy.proxy_port)):
            connect_as_usual(connection)
        elif not proxy.applies_to(connection.host):
            # NO_PROXY lists the host, but httplib2 would still demand PySocks.
            connection.proxy_info = None
            connect_as_usual(connection)
        elif is_tls:
            tunnel = open_tunnel(connection)
            connection.sock = connection._context.wrap_socket(
                tunnel, server_hostname=connection.host
            )
        else:
            connection.sock = open_tunnel(connection)

    connection_class.connect = connect
