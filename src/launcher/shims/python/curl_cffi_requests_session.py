"""Raises curl_cffi's default total deadline of 30 s."""

from typing import Any

from courtesy_shims import DEADLINE, set_default


def patch(module: Any) -> None:
    set_default(module.BaseSession.__init__, "timeout", DEADLINE)
