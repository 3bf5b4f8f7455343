"""Raises the default navigation deadline of Crawlee's PlaywrightCrawler, which is 60 s."""

from datetime import timedelta
from typing import Any

from courtesy_shims import NAVIGATION_DEADLINE, set_default


def patch(module: Any) -> None:
    deadline = timedelta(seconds=NAVIGATION_DEADLINE)
    set_default(module.PlaywrightCrawler.__init__, "navigation_timeout", deadline)
