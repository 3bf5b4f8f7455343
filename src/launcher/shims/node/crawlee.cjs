// Raises the default total deadline of Crawlee's HTTP crawlers, which is 30 s.
"use strict";

const { DEADLINE, afterLoading } = require("../courtesy_shims.cjs");

afterLoading("/@crawlee/http/internals/http-crawler.js", ({ exports }) => {
  exports.HttpCrawler = new Proxy(exports.HttpCrawler, {
    construct(HttpCrawler, [options, ...rest], subclass) {
      const navigationTimeoutSecs = options?.navigationTimeoutSecs ?? DEADLINE;
      const raised = { ...options, navigationTimeoutSecs };
      return Reflect.construct(HttpCrawler, [raised, ...rest], subclass);
    },
  });
});
