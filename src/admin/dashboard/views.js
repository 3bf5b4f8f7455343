// The API's answers as elements.

const GAP_SOURCES = {
  delay: "your delay", crawl_delay: "Crawl-delay", request_rate: "Request-rate",
  learnt: "learnt from 429s", rate_limit: "site's quota", latency: "slow answers",
};
const PAUSE_REASONS = {
  429: "site sent 429", 503: "site sent 503", rate_limit: "quota spent", breaker: "breaker open", operator: "by an operator",
};
// A file may have 100,000 lines. Past these, only the ones that have refused something are shown.
const MAX_LINES = 2000;

const badge = (tone, text) => h("span", { class: `badge ${tone}` }, text);
const quiet = (text) => h("span", { class: "quiet" }, text);
const number = (value) => h("td", { class: value ? "number" : "number quiet" }, count(value));
const hostLink = (host, text, key) => h("a", { href: `#${encodeURIComponent(host)}`, "data-key": key }, text);
const gapSource = (host) => GAP_SOURCES[host.gap_source] ?? host.gap_source;
const pauseReason = (host) => PAUSE_REASONS[host.pause_reason] ?? host.pause_reason;
const pauseTone = (host) => (host.pause_reason === "breaker" ? "bad" : "warn");

function tile(label, figure, note, tone = "") {
  return h("div", {}, h("dt", {}, label), h("dd", { class: `figure ${tone}` }, figure), h("dd", { class: "note" }, note));
}

function showRows(id, rows, whenEmpty) {
  const empty = h("tr", {}, h("td", { colspan: 9, class: "quiet" }, whenEmpty));
  update(byId(id).tBodies[0], rows.length ? rows : [empty]);
}

function showOverview(overview) {
  const clients = Object.entries(overview.clients);
  const total = (outcome) => sum(clients.map(([, outcomes]) => outcomes[outcome] ?? 0));
  const requests = sum(OUTCOMES.map(total));
  const isNew = requests + overview.waiting + overview.known_hosts === 0;
  byId("welcome").hidden = !isNew;
  for (const id of ["crawl", "clients-card", "refusals-card"]) {
    byId(id).hidden = isNew;
  }
  const proxy = `http://${overview.needs_credentials ? "NAME:TOKEN@" : ""}${location.hostname}:${overview.proxy_port}`;
  update(byId("how-to"), [new Text(`courtesy run --proxy ${proxy} --ca ca.pem -- python scraper.py`)]);
  byId("identity").textContent = `crawling as ${overview.identity}`;

  const points = steps(overview.timeline);
  update(byId("totals"), [
    tile("Requests", count(requests), "since the start"),
    tile("Held", count(overview.waiting), "waiting for a turn"),
    tile("Paused hosts", count(overview.paused_hosts), `of ${count(overview.known_hosts)}`, overview.paused_hosts ? "warn" : ""),
    tile("Refused", count(total("refused")), `${Math.round((100 * total("refused")) / (requests || 1))}% of requests`),
    ...(overview.spared ? [tile("Spared by the cache", count(overview.spared.requests), size(overview.spared.bytes))] : []),
  ]);
  drawChart(byId("requests-chart"), points, OUTCOMES, (rate) => count(+rate.toFixed(1)));
  drawChart(byId("wait-chart"), points, ["wait"], duration);
  const clientRow = ([name, outcomes]) => h("tr", {}, h("td", {}, name), OUTCOMES.map((outcome) => number(outcomes[outcome] ?? 0)));
  showRows("clients", clients.map(clientRow), "None yet.");
}

function showRefusals(refusals) {
  const row = ({ time, client, host, url, reason, rule, detail }) => h("tr", {},
    h("td", { class: "quiet" }, timeOfDay(time)),
    h("td", {}, client),
    h("td", { class: "wrap" }, host && hostLink(host, url, time)),
    h("td", {}, badge("bad", reason)),
    h("td", { class: "wrap" }, rule ? h("code", {}, rule) : quiet(detail)));
  showRows("refusals", refusals.toReversed().map(row), "Nothing has been refused lately.");
}

function hostRow(host) {
  const action = host.paused_until ? "Resume" : "Pause 1h";
  const state = host.paused_until
    ? [badge(pauseTone(host), `${duration(Math.ceil(host.paused_for))} left`), " ", quiet(pauseReason(host))]
    : badge("good", "open");
  const button = { "data-host": host.host, "data-key": `act ${host.host}`, "data-action": host.paused_until ? "resume" : "pause" };
  return h("tr", {},
    h("td", {}, hostLink(host.host, host.host, `open ${host.host}`)),
    h("td", {}, state),
    h("td", {}, duration(host.gap), " ", quiet(gapSource(host))),
    [host.waiting, host.in_flight, host.requests, host.refused, host.throttled].map(number),
    h("td", { class: "number" }, h("button", { ...button, "aria-label": `${action} ${host.host}` }, action)));
}

function showHosts({ hosts, total, next }, listing) {
  showRows("hosts", hosts.map(hostRow), "No host matches.");
  byId("host-range").textContent = hosts.length ? `${count(listing.offset + 1)}–${count(listing.offset + hosts.length)} of ${count(total)}` : "";
  byId("previous").disabled = listing.offset === 0;
  byId("next").disabled = next === null;
  for (const button of document.querySelectorAll("[data-sort]")) {
    const direction = (listing.sort === "host") === listing.reverse ? "descending" : "ascending";
    button.parentNode.ariaSort = button.dataset.sort === listing.sort ? direction : null;
  }
}

function showHost(host) {
  byId("resume").disabled = !host?.paused_until;
  update(byId("host-totals"), !host ? [tile("State", "Unknown", "nothing has been asked of it lately")] : [
    host.paused_until
      ? tile("Paused for", duration(Math.ceil(host.paused_for)), pauseReason(host), pauseTone(host))
      : tile("State", "Open", host.group ? `in the group ${host.group}` : "", "good"),
    tile("Gap", duration(host.gap), gapSource(host)),
    tile("Held", count(host.waiting), `${count(host.in_flight)} in flight`),
    tile("Requests", count(host.requests), `${count(host.refused)} refused`),
    tile("Sent", count(host.sent), `${count(host.throttled)} drew 429 or 503`),
  ]);
}

function robotsCard({ url, status, lines }) {
  const line = ({ text, binds, refused }, index) => index >= MAX_LINES && !refused ? null : h("li",
    { value: index + 1, class: refused ? "refusing" : binds ? "binds" : "" },
    text, refused ? badge("bad", `refused ${count(refused)}`) : null);
  const cut = lines.length > MAX_LINES ? ` The first ${count(MAX_LINES)} of ${count(lines.length)} lines are shown.` : "";
  const hasFile = status >= 200 && status < 300;
  return h("section", { class: "card" },
    h("h2", {}, url),
    quiet(hasFile ? `The marked lines bind your crawler.${cut}` : `The site answered ${status}, so there are no rules.`),
    hasFile ? h("div", { class: "scroll tall", tabindex: 0 }, h("ol", { class: "lines" }, lines.map(line))) : null);
}

function showRobots(files) {
  const none = h("section", { class: "card quiet" }, "Courtesy has no copy of this host's robots.txt.");
  update(byId("robots"), files.length ? files.map(robotsCard) : [none]);
}

function showVerdict({ allowed, rule, line, detail, crawl_delay: delay }) {
  const [tone, word] = allowed === null ? ["warn", "Unknown"] : allowed ? ["good", "Allowed"] : ["bad", "Forbidden"];
  const why = rule ? ["Line ", String(line), " says ", h("code", {}, rule)] : [detail ?? "No rule matches."];
  byId("verdict").replaceChildren(badge(tone, word), " ", ...why, delay ? ` (Crawl-delay ${duration(delay)})` : "");
}
