"""Fetches each request in a JSON file with requests, and prints what came of each as JSON."""

import json
import sys

import requests


def fetch(method, url, upload, proxy, ca):
    """The status, the body as far as it came, and whether that was whole."""
    try:
        response = requests.request(
            method,
            url,
            data=b"x" * upload or None,
            proxies={"all": proxy},
            verify=ca,
            stream=True,
            timeout=60,
        )
    except (requests.RequestException, UnicodeError):
        return None, "", False
    body = b""
    is_whole = True
    try:
        # A larger read would lose the bytes that come just before a break.
        for piece in response.iter_content(1):
            body += piece
    except requests.RequestException:
        is_whole = False
    return response.status_code, body.decode("latin-1"), is_whole


with open(sys.argv[1], encoding="utf-8") as file:
    print(json.dumps([fetch(**request) for request in json.load(file)]))
