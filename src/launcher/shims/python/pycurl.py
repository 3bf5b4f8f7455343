"""Makes pycurl trust Courtesy's bundle. libcurl reads no trust variable."""

import os
from typing import Any


def patch(module: Any) -> None:
    bundle = os.environ["SSL_CERT_FILE"]

    # A class that is written in C can't be changed, so a subclass takes its place.
    class Curl(module.Curl):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__()
            self.setopt(module.CAINFO, bundle)

        def reset(self) -> None:
            super().reset()
            self.setopt(module.CAINFO, bundle)

    module.Curl = Curl
