"""fetch.py LIBRARY URL...: gets each URL with that library's defaults, and prints what came."""

import asyncio
import sys


def show(status, text):
    print(f"{text}\nstatus {status}", flush=True)


def with_urllib(urls):
    from urllib.error import HTTPError
    from urllib.request import urlopen

    for url in urls:
        try:
            response = urlopen(url, timeout=5)
        except HTTPError as error:
            response = error
        show(response.status, response.read().decode())


def with_requests(urls):
    import requests

    for url in urls:
        response = requests.get(url, timeout=5)
        show(response.status_code, response.text)


def with_httpx(urls):
    import httpx

    for url in urls:
        response = httpx.get(url)
        show(response.status_code, response.text)


def with_aiohttp(urls):
    import aiohttp

    async def fetch():
        timeout = aiohttp.ClientTimeout(sock_read=5)
        async with aiohttp.ClientSession(timeout=timeout) as session:
            for url in urls:
                async with session.get(url) as response:
                    show(response.status, await response.text())

    asyncio.run(fetch())


def with_scrapy(urls):
    import scrapy
    from scrapy.crawler import CrawlerProcess

    class Spider(scrapy.Spider):
        name = "list"
        start_urls = urls[:1]

        def parse(self, response):
            show(response.status, response.text)
            urls.pop(0)
            yield from response.follow_all(urls[:1])

    process = CrawlerProcess({"HTTPERROR_ALLOW_ALL": True, "TELNETCONSOLE_ENABLED": False})
    process.crawl(Spider)
    process.start()


globals()[f"with_{sys.argv[1]}"](sys.argv[2:])
