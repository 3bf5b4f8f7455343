"""Prepares the variables for a local driver, such as chromedriver, as Selenium starts it."""

import os
from typing import Any


def patch(module: Any) -> None:
    start = module.Service.start

    def start_prepared(service: Any) -> Any:
        # Commands to the driver go direct even when `allow_networks` has loopback crawled.
        direct = os.environ.get("no_proxy", "").split(",")
        if "localhost" not in direct:
            direct.append(f"localhost:{service.port}")
            os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, direct))

        # The session's capabilities carry our flags, and this copy would override those.
        ours = os.environ.get("COURTESY_CHROMIUM_FLAGS", "")
        theirs = service.env.get("CHROME_EXTRA_FLAGS", "").replace(ours, "")
        service.env = {**service.env, "CHROME_EXTRA_FLAGS": theirs}
        return start(service)

    module.Service.start = start_prepared
