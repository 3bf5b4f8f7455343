"""preconnect.py URL: like a browser, opens a TLS connection that it never uses, and fetches URL."""

import http.client
import os
import sys
import urllib.request

proxy = http.client.HTTPSConnection(os.environ["HTTPS_PROXY"].removeprefix("http://"))
proxy.set_tunnel("cdn.test", 443)
proxy.connect()
proxy.close()
print(urllib.request.urlopen(sys.argv[1]).read().decode())
