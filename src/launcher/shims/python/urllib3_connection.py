"""Sends urllib3 through Courtesy. By itself it reads no proxy variable."""

from typing import Any

from courtesy_shims import tunnel_direct_connections


def patch(module: Any) -> None:
    tunnel_direct_connections(module.HTTPConnection)
