"""spider.py SETTINGS URL...: follows every link, and prints each page that it gets.

SETTINGS is a Scrapy settings file, or - for Scrapy's defaults.
"""

import runpy
import sys

import scrapy
from scrapy.crawler import CrawlerProcess


class Spider(scrapy.Spider):
    name = "links"
    start_urls = sys.argv[2:]

    def parse(self, response):
        print("got", response.url, flush=True)
        yield from response.follow_all(css="a")


found = {} if sys.argv[1] == "-" else runpy.run_path(sys.argv[1])
settings = {name: value for name, value in found.items() if name.isupper()}
process = CrawlerProcess({**settings, "LOG_LEVEL": "WARNING", "TELNETCONSOLE_ENABLED": False})
process.crawl(Spider)
process.start()
