"""Raises Scrapy's default total deadline of 180 s."""

from typing import Any

from courtesy_shims import DEADLINE


def patch(module: Any) -> None:
    module.DOWNLOAD_TIMEOUT = DEADLINE
