// Keeps the page current by fetching it again. Everything else works without a script.
"use strict";

const INTERVAL_MS = 2000;
const pulse = document.getElementById("pulse");
const toggled = new Map();
let pointerMovedAt = -Infinity;

// Nothing may move under a pointer that is about to click, or take away the reader's place.
function inUse(region) {
  const aiming = performance.now() - pointerMovedAt < INTERVAL_MS;
  return !getSelection().isCollapsed
    || [...region.querySelectorAll("pre")].some((pre) => pre.scrollLeft > 0)
    || region.querySelector(aiming ? ":focus-visible, :is(a, button):hover" : ":focus-visible") !== null;
}

function show(state, words) {
  pulse.className = state;
  pulse.textContent = words;
}

async function refresh() {
  const response = await fetch(location.href, { headers: { "III-Refresh": "1" }, redirect: "error" });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const next = page.getElementById("live");
  const shown = document.getElementById("live");
  if (!response.ok || !next) return show("lost", "not updating");
  if (inUse(shown)) return show("", "held");
  // A shared reading may be older than the page, and must not seem to undo an action.
  if (Number(next.dataset.asOf) > Number(shown.dataset.asOf)) {
    for (const details of next.querySelectorAll("details")) {
      details.open = toggled.get(details.id) ?? details.open;
    }
    shown.replaceWith(next);
  }
  const asOf = Math.max(next.dataset.asOf, shown.dataset.asOf);
  const age = Math.round(Date.parse(response.headers.get("Date")) / 1000 - asOf);
  show("live", age > 5 ? `${age} s old` : "live");
}

async function poll() {
  if (!document.hidden) await refresh().catch(() => show("lost", "not updating"));
  setTimeout(poll, INTERVAL_MS);
}

document.addEventListener("pointermove", () => { pointerMovedAt = performance.now(); });

document.addEventListener("click", ({ target }) => {
  const details = target.closest("summary")?.parentElement;
  if (details) toggled.set(details.id, !details.open);
});

document.addEventListener("submit", (event) => {
  const question = event.target.dataset.ask;
  if (question && !confirm(question)) event.preventDefault();
});

// The notice of an action is for once, not for each reload.
const address = new URL(location.href);
if (address.searchParams.has("done")) {
  address.searchParams.delete("done");
  address.searchParams.delete("count");
  history.replaceState(null, "", address);
}

if (document.getElementById("live")) {
  show("live", "live");
  setTimeout(poll, INTERVAL_MS);
}
