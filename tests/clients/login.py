"""login.py SITE [--die] PATH...: logs in with a requests session, then reads ordinary pages.

It fetches each PATH, and posts the token from the last one. With --die it is killed before that.
"""

import os
import signal
import sys

import requests

site, *paths = [argument for argument in sys.argv[1:] if argument != "--die"]
session = requests.Session()
for path in paths:
    token = session.get(site + path).text
if "--die" in sys.argv:
    os.kill(os.getpid(), signal.SIGKILL)
print(session.post(f"{site}/submit", data={"token": token}).text)
print(session.get(f"{site}/item/member").text)
print(session.get(f"{site}/account").text)
for number in range(3):
    print(requests.get(f"{site}/item/{number}").text)
