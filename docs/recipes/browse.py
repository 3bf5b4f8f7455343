"""Prints a page as Chromium renders it: courtesy run -- python browse.py URL

CHROMIUM names a browser to use in place of Playwright's own.
"""

import os
import sys

from playwright.sync_api import Route, sync_playwright

# Each asset takes a turn on its host, so load only those that the page needs to work.
SKIPPED = {"image", "media", "font"}


def skip_decoration(route: Route) -> None:
    if route.request.resource_type in SKIPPED:
        route.abort()
    else:
        route.continue_()


with sync_playwright() as playwright:
    browser = playwright.chromium.launch(
        executable_path=os.environ.get("CHROMIUM"),
        proxy={"server": os.environ["HTTPS_PROXY"]},
    )
    # Chromium reads no trust variable. It only ever talks to Courtesy, which verifies the site.
    context = browser.new_context(ignore_https_errors=True)
    context.route("**/*", skip_decoration)
    page = context.new_page()
    # The default of 30 s is only 30 assets at one a second.
    page.goto(sys.argv[1], timeout=10 * 60 * 1000)
    print(page.content())
    browser.close()
