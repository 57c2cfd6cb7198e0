// Keeps the page current by fetching it again, and says so when it can't.
// Everything else works without a script.
"use strict";

const INTERVAL_MS = 2000;
const PATIENCE_MS = 2600; // just over the time that the server takes to give up on the database
const GIVE_UP_MS = 15000;
const ROWS = 50;

const pulse = document.getElementById("pulse");
const outage = document.getElementById("outage");
const live = document.getElementById("live");
let pointerMovedAt = -Infinity;
let submitted = false;

class Trouble extends Error {
  constructor(heading, cause, needsLogin = false) {
    super(cause);
    Object.assign(this, { heading, needsLogin });
  }
}

function show(state, words) {
  pulse.className = state;
  pulse.textContent = words;
  outage.hidden = state !== "lost" || !live;
  live?.classList.toggle("stale", state === "lost");
}

function showTrouble({ heading, message, needsLogin }) {
  outage.querySelector("b").textContent = `${heading}.`;
  outage.querySelector("span").textContent = message;
  outage.querySelector("a").hidden = !needsLogin;
  show("lost", "not updating");
  // The page of an outage has no figures to warn about, only a cause to keep current.
  const problem = document.getElementById("problem");
  if (problem) {
    problem.querySelector("h1").textContent = heading;
    problem.querySelector("p").textContent = message;
    outage.hidden = !needsLogin;
  }
}

// One of our pages, parsed. Anything else is thrown as a Trouble.
async function load(address, headers) {
  const silence = new Trouble("No answer yet", "The server or its database is slow, or hangs.");
  const timer = setTimeout(showTrouble, outage.hidden ? PATIENCE_MS : GIVE_UP_MS, silence);
  let response, text;
  try {
    response = await fetch(address, { headers, redirect: "manual", signal: AbortSignal.timeout(GIVE_UP_MS) });
    text = await response.text();
  } catch (error) {
    throw error.name === "TimeoutError" ? silence
      : new Trouble("The dashboard’s server can’t be reached", "It is down, or the network is.");
  } finally {
    clearTimeout(timer);
  }
  const page = new DOMParser().parseFromString(text, "text/html");
  const problem = page.getElementById("problem");
  if (problem) throw new Trouble(problem.querySelector("h1").textContent, problem.querySelector("p").textContent);
  const mistake = page.querySelector(".mistake");
  if (mistake) throw new Trouble("That can’t be shown", mistake.textContent);
  if (response.ok && page.getElementById("pulse")) return page;
  // A host refuses a visitor with a redirect, a 401 or a 403, or just shows its login page.
  if (response.type === "opaqueredirect" || response.ok || [401, 403].includes(response.status)) {
    throw new Trouble("Your session has ended", "This page has stopped updating.", true);
  }
  throw new Trouble(`The server answered with error ${response.status}`, "This page keeps trying.");
}

// Changes only what differs, which keeps the reader's selection, scrolling, focus and typing.
function patch(shown, next) {
  if (shown.nodeName !== next.nodeName || shown.id !== next.id) return shown.replaceWith(next);
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.nodeValue !== next.nodeValue) shown.nodeValue = next.nodeValue;
    return;
  }
  for (const name of new Set([...shown.getAttributeNames(), ...next.getAttributeNames()])) {
    const value = next.getAttribute(name);
    if (name === "open" || value === shown.getAttribute(name)) continue;
    if (value === null) shown.removeAttribute(name);
    else shown.setAttribute(name, value);
  }
  const wanted = [...next.childNodes];
  wanted.forEach((child, n) => {
    const same = child.id && [...shown.children].find(({ id }) => id === child.id);
    const there = shown.childNodes[n] ?? null;
    if (same && same !== there) shown.insertBefore(same, there);
    if (same || (there && !there.id && !child.id)) patch(same || there, child);
    else shown.insertBefore(child, there);
  });
  while (shown.childNodes.length > wanted.length) shown.lastChild.remove();
}

// A button must not come to mean something else while it is about to be pressed.
function inUse() {
  const aiming = performance.now() - pointerMovedAt < INTERVAL_MS;
  return submitted || !getSelection().isCollapsed
    || live.querySelector(`button:focus-visible${aiming ? ", :is(a, button):hover" : ""}`) !== null;
}

async function refresh() {
  const next = (await load(location.href, { "III-Refresh": "1" })).getElementById("live");
  if (!live) return location.reload();
  if (inUse()) return show("", "held");
  const now = next.dataset.now;
  // A shared reading may be older than the page, and must not seem to undo an action.
  if (next.dataset.asOf >= live.dataset.asOf - 0.002) patch(live, next);
  const age = Math.round(now - live.dataset.asOf);
  show(age > 5 ? "" : "live", age > 5 ? `${age} s old` : "live");
}

async function poll() {
  if (!document.hidden) await refresh().catch(showTrouble);
  setTimeout(poll, INTERVAL_MS);
}

// One request searches for a moment. This goes on through older jobs until it has a pageful.
async function searchOn() {
  const found = document.getElementById("found");
  let stopped = false;
  const stop = Object.assign(document.createElement("button"), { textContent: "Stop searching" });
  stop.addEventListener("click", () => { stopped = stop.disabled = true; });
  let pager = document.getElementById("pager");
  while (!stopped && pager.hasAttribute("data-unfinished") && found.tBodies[0].rows.length < ROWS) {
    const older = pager.querySelector("[rel=next]");
    show("live", "searching");
    older.hidden = true;
    pager.append(stop);
    const page = await load(older.href).finally(() => { older.hidden = false; stop.remove(); });
    found.tBodies[0].append(...page.querySelectorAll("#found tbody tr"));
    found.hidden = found.tBodies[0].rows.length === 0;
    document.getElementById("nothing")?.replaceWith(found.hidden ? page.getElementById("nothing") : "");
    const next = page.getElementById("pager");
    if (!pager.querySelector("[rel=first]")) next.querySelector("[rel=first]").remove();
    pager.replaceWith(next);
    pager = next;
  }
  show("", "");
}

document.addEventListener("pointermove", () => { pointerMovedAt = performance.now(); });

// A second submission would hide the answer to the first, and report that nothing was done.
document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  if (submitted || (form.dataset.ask && !confirm(form.dataset.ask))) return event.preventDefault();
  submitted = true;
  form.classList.add("sent");
});

// Caught here, a slip does not cost what was typed.
document.addEventListener("input", ({ target }) => {
  if (!target.hasAttribute("data-json")) return;
  try {
    JSON.parse(target.value.trim() || "null");
    target.setCustomValidity("");
  } catch {
    target.setCustomValidity('This must be JSON, such as {"ok": true} or "yes".');
  }
});

// Coming back to the page, or stopping its request, makes its buttons work again.
function rearm() {
  submitted = false;
  document.querySelector("form.sent")?.classList.remove("sent");
}
addEventListener("pageshow", rearm);
addEventListener("keydown", ({ key }) => key === "Escape" && rearm());

// The notice of an action is for once, not for each reload.
const address = new URL(location.href);
if (address.searchParams.has("done")) {
  for (const name of ["done", "jobs", "made"]) address.searchParams.delete(name);
  history.replaceState(null, "", address);
}

if (live?.hasAttribute("data-still")) {
  searchOn().catch(showTrouble);
} else if (live || document.querySelector("[data-retry]")) {
  show(live ? "live" : "lost", live ? "live" : "retrying");
  setTimeout(poll, INTERVAL_MS);
}
