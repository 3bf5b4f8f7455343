// Sends superagent through the proxy. Its default of `agent: false` makes a new agent for each
// request, while only Node's global agent uses the proxy.
"use strict";

const { afterLoading } = require("../courtesy_shims.cjs");

afterLoading("/superagent/lib/node/index.js", ({ exports }) => {
  const { prototype } = exports.Request;
  const { request } = prototype;
  prototype.request = function (...call) {
    this._agent ||= undefined;
    return request.apply(this, call);
  };
});
