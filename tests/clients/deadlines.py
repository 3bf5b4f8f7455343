"""Prints each library's total deadline in seconds: its default, then a script's own 30."""

import asyncio
from datetime import timedelta

import aiohttp
import curl_cffi
from crawlee.crawlers import HttpCrawler, PlaywrightCrawler
from scrapy.settings import Settings


async def main():
    own = aiohttp.ClientTimeout(total=30)
    async with aiohttp.ClientSession() as default, aiohttp.ClientSession(timeout=own) as given:
        print("aiohttp", default.timeout.total, given.timeout.total)
    for kind in HttpCrawler, PlaywrightCrawler:
        crawlers = kind(), kind(navigation_timeout=timedelta(seconds=30))
        print(kind.__name__, *(crawler._navigation_timeout.seconds for crawler in crawlers))
    print("curl_cffi", curl_cffi.Session().timeout, curl_cffi.Session(timeout=30).timeout)
    settings = Settings(), Settings({"DOWNLOAD_TIMEOUT": 30})
    print("scrapy", *(each["DOWNLOAD_TIMEOUT"] for each in settings))


asyncio.run(main())
