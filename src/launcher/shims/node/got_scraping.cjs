// Sends got-scraping through the proxy, and raises its default total deadline of 60 s.
"use strict";

const shims = require("../courtesy_shims.cjs");

const { DEADLINE, afterLoading, credentialHeaders, isDirect, readsProxyVariables } = shims;

// It dials a site itself to learn whether that speaks HTTP/2, and if so stays on that connection.
// Told HTTP/1.1, which is what Courtesy speaks, it uses Node's global agent, and so the proxy.
afterLoading("/resolve-alpn/index.js", (module) => {
  const resolve = module.exports;
  module.exports = async (options, connect) =>
    connect || isDirect(options.host, options.port)
      ? resolve(options, connect)
      : { alpnProtocol: "http/1.1" };
});

// It wraps the global agent in one of its own. Node then connects to the proxy for plain HTTP, but
// writes the request as if to the site.
afterLoading("/header-generator/index.js", () => {
  if (!readsProxyVariables) {
    return;
  }
  const agent = require("node:http").globalAgent;
  const { addRequest } = agent;
  const proxy = new URL(process.env.HTTP_PROXY);
  agent.addRequest = (request, options, ...rest) => {
    const isProxied = !options.socketPath && !isDirect(options.host, options.port);
    const isWrapped = request.agent !== agent;
    if (isProxied && isWrapped && request.path.startsWith("/") && !request.headersSent) {
      request.path = `http://${request.getHeader("host")}${request.path}`;
      request.setHeaders(new Headers(credentialHeaders(proxy)));
    }
    return addRequest.call(agent, request, options, ...rest);
  };
});

// An ES module can't be patched from here. But got-scraping imports this CommonJS module after got,
// and before it passes its defaults to got.extend.
afterLoading("/header-generator/index.js", (module) => {
  if (module.parent) {
    return;
  }
  const { got } = module.require("got");
  const { extend } = got;
  got.extend = (defaults, ...rest) => {
    got.extend = extend;
    if (defaults?.context?.headerGenerator && defaults.timeout?.request === 60_000) {
      defaults.timeout.request = DEADLINE * 1000;
    }
    return extend(defaults, ...rest);
  };
});
