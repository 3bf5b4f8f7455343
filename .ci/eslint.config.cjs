"use strict";

const globals = require("globals");

module.exports = [
  { ignores: ["target/**"] },
  require("@eslint/js").configs.recommended,
  { files: ["**/*.cjs"], languageOptions: { globals: globals.node } },
];
