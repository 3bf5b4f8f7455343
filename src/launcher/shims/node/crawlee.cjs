// Raises Crawlee's default total deadlines: 30 s for its HTTP crawlers, and 60 s for its browsers.
"use strict";

const { DEADLINE, NAVIGATION_DEADLINE, afterLoading } = require("../courtesy_shims.cjs");

afterLoading("/@crawlee/http/internals/http-crawler.js", ({ exports }) => {
  exports.HttpCrawler = withDefaultDeadline(exports.HttpCrawler, DEADLINE);
});

afterLoading("/@crawlee/browser/internals/browser-crawler.js", ({ exports }) => {
  exports.BrowserCrawler = withDefaultDeadline(exports.BrowserCrawler, NAVIGATION_DEADLINE);
});

function withDefaultDeadline(crawlerClass, seconds) {
  return new Proxy(crawlerClass, {
    construct(Crawler, [options, ...rest], subclass) {
      const navigationTimeoutSecs = options?.navigationTimeoutSecs ?? seconds;
      const raised = { ...options, navigationTimeoutSecs };
      return Reflect.construct(Crawler, [raised, ...rest], subclass);
    },
  });
}
