// Runs each of the shims in node/. Courtesy loads this through NODE_OPTIONS.
"use strict";

for (const name of require("node:fs").readdirSync(`${__dirname}/node`).sort()) {
  require(`./node/${name}`);
}
