"""Raises the default total deadline of Crawlee's HTTP crawlers, which is 60 s."""

from datetime import timedelta
from typing import Any

from courtesy_shims import DEADLINE, set_default


def patch(module: Any) -> None:
    deadline = timedelta(seconds=DEADLINE)
    set_default(module.AbstractHttpCrawler.__init__, "navigation_timeout", deadline)
