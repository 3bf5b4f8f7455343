// Crawlee points Playwright's browsers at a local proxy of its own, which goes direct. This gives
// them Courtesy's address in its place.
"use strict";

const { afterLoading } = require("../courtesy_shims.cjs");

const proxy = process.env.COURTESY_CHROMIUM_FLAGS?.match(/--proxy-server=(\S+)/)?.[1];
if (proxy) {
  afterLoading("/@crawlee/browser-pool/proxy-server.js", ({ exports }) => {
    exports.getLocalProxyAddress = async () => proxy;
  });
}
