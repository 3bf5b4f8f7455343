"""Lets Selenium Manager download drivers and browsers directly. That is no part of a crawl."""

from __future__ import annotations

from typing import Any


def patch(module: Any) -> None:
    run = module.SeleniumManager._run

    def run_directly(args: list[str]) -> Any:
        return run(["env", "NO_PROXY=*", "no_proxy=*", *args])

    module.SeleniumManager._run = staticmethod(run_directly)
