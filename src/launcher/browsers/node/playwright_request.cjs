// Sends Playwright's own HTTP client, behind `page.request` and `route.fetch`, through the proxy.
// It goes direct by an agent of its own, while Node's global agent uses the proxy.
"use strict";

for (const module of [require("node:http"), require("node:https")]) {
  const { request } = module;
  module.request = function (...call) {
    const [url, options, ...rest] = call;
    // Playwright always passes this option, though it gives it a value only in its own tests.
    const isPlaywrights = Object.hasOwn(options ?? {}, "__testHookLookup");
    return isPlaywrights && !options.agent?.proxy
      ? request.call(this, url, { ...options, agent: module.globalAgent }, ...rest)
      : request.apply(this, call);
  };
}
