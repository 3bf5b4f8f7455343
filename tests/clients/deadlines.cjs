// Prints each library's total deadline in seconds: its default, then one that a script set to 60.
"use strict";

async function main() {
  const { gotScraping } = await import(`${process.env.NODE_PATH}/got-scraping/dist/index.js`);
  const clients = [gotScraping, gotScraping.extend({ timeout: { request: 60_000 } })];
  const seconds = clients.map((client) => client.defaults.options.timeout.request / 1000);
  console.log("got-scraping", ...seconds);

  const { CheerioCrawler, PuppeteerCrawler } = require("crawlee");
  for (const [Crawler, options] of [
    [CheerioCrawler, {}],
    [PuppeteerCrawler, { launchContext: { launcher: require("puppeteer-core") } }],
  ]) {
    const crawlers = [new Crawler(options), new Crawler({ ...options, navigationTimeoutSecs: 60 })];
    console.log(Crawler.name, ...crawlers.map((crawler) => crawler.navigationTimeoutMillis / 1000));
  }
}

main();
