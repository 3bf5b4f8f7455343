"""Scrapy settings for a crawl of many sites through Courtesy. Add them to your settings.py."""

# Requests that wait for a paused site count toward the total. With Scrapy's 16, one such site
# takes every slot and the others stall. So make the total ample, and limit each site instead.
CONCURRENT_REQUESTS: int = 10_000
CONCURRENT_REQUESTS_PER_DOMAIN: int = 2

# This deadline is total, so no heartbeat extends it, and `courtesy run` raises it only to 2 h.
# Courtesy has timeouts of its own.
DOWNLOAD_TIMEOUT: int = 24 * 3600

# Courtesy does all of these. Done twice, they only slow the crawl.
ROBOTSTXT_OBEY: bool = False
DOWNLOAD_DELAY: float = 0
AUTOTHROTTLE_ENABLED: bool = False
RETRY_ENABLED: bool = False
