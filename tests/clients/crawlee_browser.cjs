// crawlee_browser.cjs DRIVER BROWSER URL...: loads each URL with Crawlee's PlaywrightCrawler, and
// prints what came. It takes the arguments of browse.cjs, and DRIVER is always "crawlee".
"use strict";

const { PlaywrightCrawler } = require("crawlee");

const [, executablePath, ...urls] = process.argv.slice(2);

const crawler = new PlaywrightCrawler({
  launchContext: {
    launcher: require("playwright-core").chromium,
    launchOptions: { executablePath },
  },
  maxConcurrency: 1,
  // Otherwise a 403 reaches no handler.
  sessionPoolOptions: { blockedStatusCodes: [] },
  async requestHandler({ page, response }) {
    console.log(`${await page.content()}\nstatus ${response.status()}`);
  },
});
crawler.run(urls);
