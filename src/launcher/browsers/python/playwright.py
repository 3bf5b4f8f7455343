"""Raises Playwright's default navigation deadline of 30 s. node/browsers.cjs does the rest."""

from importlib import import_module
from typing import Any

from courtesy_shims import NAVIGATION_DEADLINE


def patch(_module: Any) -> None:
    # Both APIs wrap this class, whose own module has had several names.
    context_class = import_module("playwright.async_api._generated").BrowserContextImpl
    construct = context_class.__init__

    def construct_with_deadline(context: Any, *args: Any, **kwargs: Any) -> None:
        construct(context, *args, **kwargs)
        # A context asks the parent of its timeout settings only for what the script has not set.
        settings = getattr(context, "_timeout_settings", None)
        if settings is not None:
            settings._parent = type(settings)(None)
            settings._parent._default_navigation_timeout = NAVIGATION_DEADLINE * 1000

    context_class.__init__ = construct_with_deadline
