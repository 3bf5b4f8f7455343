"""Makes aiohttp use the proxy variables, name itself to Courtesy, and wait out a long pause."""

from typing import Any

from courtesy_shims import DEADLINE, LIBRARY_HEADER, is_courtesy, set_default


def patch(module: Any) -> None:
    set_default(module.ClientSession.__init__, "trust_env", True)

    create_request = module.ClientRequest.__init__

    # Its CONNECT names it already, so this is for plain HTTP alone.
    def create_and_announce(request: Any, *args: Any, **kwargs: Any) -> None:
        create_request(request, *args, **kwargs)
        proxy = getattr(request, "proxy", None)
        if proxy and is_courtesy(proxy.host, proxy.port) and request.url.scheme == "http":
            request.headers.add(*LIBRARY_HEADER)

    module.ClientRequest.__init__ = create_and_announce

    sock_connect = module.DEFAULT_TIMEOUT.sock_connect
    module.DEFAULT_TIMEOUT = module.ClientTimeout(total=DEADLINE, sock_connect=sock_connect)
