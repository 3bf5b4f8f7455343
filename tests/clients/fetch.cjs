// fetch.cjs LIBRARY URL...: gets each URL with that library's defaults, and prints what came.
"use strict";

const libraries = {
  async fetch(url) {
    const response = await fetch(url);
    return [response.status, await response.text()];
  },
  async https(url) {
    const response = await new Promise((resolve) => require("node:https").get(url, resolve));
    return [response.statusCode, await require("node:stream/consumers").text(response)];
  },
  async axios(url) {
    const response = await require("axios").get(url, { validateStatus: null, responseType: "text" });
    return [response.status, response.data];
  },
};

async function main(library, ...urls) {
  for (const url of urls) {
    const [status, text] = await libraries[library](url);
    console.log(`${text}\nstatus ${status}`);
  }
}

main(...process.argv.slice(2));
