// Asks the API, and acts on what the operator does. The address's fragment names the open host.

const REFRESH_MS = 1000;
const TIMEOUT_MS = 20000;
const listing = { sort: "paused", reverse: false, q: "", offset: 0, limit: 15 };
let latestRefresh = 0;
let timer;

async function api(path, body) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(`/api/v1/${path}`, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  const answer = await response.json();
  if (!response.ok) {
    throw Object.assign(new Error(answer.detail), { status: response.status });
  }
  return answer;
}

function openHost() {
  try {
    return decodeURIComponent(location.hash.slice(1));
  } catch {
    return "";
  }
}

function showOnly(...ids) {
  for (const id of ["sign-in", "overview", "host", "shared"]) {
    byId(id).hidden = !ids.includes(id);
  }
  byId("sign-out").hidden = !sessionStorage.getItem("token");
}

function warn(text) {
  byId("alert").textContent = text;
  byId("alert").hidden = !text;
}

function showConnection(text, isLost) {
  update(byId("live"), [new Text(text)]);
  byId("live").classList.toggle("lost", isLost);
}

function askForToken() {
  warn(sessionStorage.getItem("token") ? "That is not the admin token." : "");
  sessionStorage.removeItem("token");
  showOnly("sign-in");
  showConnection("", false);
  byId("token").focus();
}

// Fetches the open page's data, and returns the function that shows it.
async function load() {
  const name = openHost();
  const overview = await api("overview");
  if (!name) {
    const page = await api(`hosts?${new URLSearchParams(listing)}`);
    return [overview, () => showHosts(page, listing)];
  }
  const ifKnown = (part) => api(`hosts/${encodeURIComponent(name)}${part}`).catch((error) =>
    [400, 404].includes(error.status) ? null : Promise.reject(error));
  const [host, robots] = await Promise.all([ifKnown(""), ifKnown("/robots")]);
  overview.refusals = overview.refusals.filter((refusal) => refusal.host === name);
  return [overview, () => {
    byId("host-name").textContent = name;
    byId("clients-card").hidden = true;
    showHost(host);
    showRobots(robots?.files ?? []);
  }];
}

async function refresh() {
  clearTimeout(timer);
  const [own, started] = [++latestRefresh, performance.now()];
  try {
    const [overview, showPage] = await load();
    if (own !== latestRefresh) {
      return;
    }
    showOnly(openHost() ? "host" : "overview", "shared");
    showOverview(overview);
    showRefusals(overview.refusals);
    showPage();
    showConnection(overview.store_up ? "Live" : "The store is down", !overview.store_up);
  } catch (error) {
    if (own !== latestRefresh) {
      return;
    }
    if (error.status === 401) {
      return askForToken();
    }
    showConnection(error.status ? error.message : "Courtesy does not answer", true);
  }
  // With very many hosts an answer is slow and dear, so it is asked for less often.
  timer = setTimeout(() => document.hidden || refresh(), Math.max(REFRESH_MS, 10 * (performance.now() - started)));
}

async function overrule(host, action, length) {
  warn("");
  await api(`hosts/${encodeURIComponent(host)}/${action}`, { for: length }).catch((error) => warn(error.message));
  refresh();
}

function relist(change) {
  Object.assign(listing, { offset: 0 }, change);
  refresh();
}

function onSubmit(id, act) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    act();
  });
}

onSubmit("sign-in", () => {
  // A header can't carry every character that may be pasted.
  sessionStorage.setItem("token", byId("token").value.trim().replace(/[^ -~]/g, "?"));
  byId("token").value = "";
  warn("");
  refresh();
});
onSubmit("override", () => overrule(openHost(), "pause", byId("pause-for").value));
onSubmit("check", async () => {
  const typed = byId("url").value.trim();
  const query = new URLSearchParams({ url: typed.includes("://") ? typed : `https://${typed}` });
  byId("verdict").textContent = "Asking…";
  showVerdict(await api(`check?${query}`).catch((error) => ({ allowed: null, detail: error.message })));
});
byId("resume").addEventListener("click", () => overrule(openHost(), "resume"));
byId("search").addEventListener("input", () => relist({ q: byId("search").value }));
byId("previous").addEventListener("click", () => relist({ offset: Math.max(0, listing.offset - listing.limit) }));
byId("next").addEventListener("click", () => relist({ offset: listing.offset + listing.limit }));
byId("hosts").addEventListener("click", ({ target: { dataset } }) => {
  if (dataset.sort) {
    relist({ sort: dataset.sort, reverse: dataset.sort === listing.sort && !listing.reverse });
  } else if (dataset.action) {
    overrule(dataset.host, dataset.action, "1h");
  }
});
byId("sign-out").addEventListener("click", () => {
  sessionStorage.removeItem("token");
  location.reload();
});
byId("theme").addEventListener("click", () => {
  const root = document.documentElement.dataset;
  const isDark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.theme = isDark ? "light" : "dark";
  localStorage.setItem("theme", root.theme);
});
addEventListener("hashchange", () => refresh().then(() => byId(openHost() ? "host-name" : "search").focus()));
addEventListener("visibilitychange", () => document.hidden || refresh());

document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
refresh();
