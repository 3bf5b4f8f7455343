"""Names the library to Courtesy for urllib, urllib3, requests and all else on http.client."""

from typing import Any

from courtesy_shims import LIBRARY_HEADER, is_courtesy


def patch(module: Any) -> None:
    set_tunnel = module.HTTPConnection.set_tunnel
    putrequest = module.HTTPConnection.putrequest

    def announce_in_connect(self: Any, host: str, port: Any = None, headers: Any = None) -> None:
        if is_courtesy(self.host, self.port):
            headers = dict([*(headers or {}).items(), LIBRARY_HEADER])
        set_tunnel(self, host, port, headers)

    def announce_in_request(self: Any, method: str, url: str, *args: Any, **kwargs: Any) -> None:
        putrequest(self, method, url, *args, **kwargs)
        # What goes through a tunnel may reach a passthrough host as it is.
        if is_courtesy(self.host, self.port) and not getattr(self, "_tunnel_host", True):
            self.putheader(*LIBRARY_HEADER)

    module.HTTPConnection.set_tunnel = announce_in_connect
    module.HTTPConnection.putrequest = announce_in_request
