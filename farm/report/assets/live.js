"use strict";
// Keeps the dashboard current, and says so when it isn't.

const PARTS = {
  live: { everyMs: 2000, patienceMs: 4000 },
  results: { everyMs: 5000, patienceMs: 20000 },
};
// What keeps the page from being current. Only the first of these is told.
const problems = { script: "", live: "", results: document.getElementById("alert")?.dataset.problem };

function tell() {
  const pieces = (problems.script || problems.live || problems.results).split("`");
  const nodes = pieces.map((piece, index) => (index % 2 ? element("code", {}, piece) : new Text(piece)));
  document.getElementById("stamp").textContent = problems.script || problems.live ? "Not live" : "Live";
  for (const part of Object.keys(PARTS)) {
    document.getElementById(part).classList.toggle("stale", Boolean(problems.script || problems.live || problems[part]));
  }
  const alert = document.getElementById("alert");
  if (alert.textContent !== pieces.join("")) alert.replaceChildren(...nodes);
}

function giveUp(error) {
  problems.script ||= `This page has stopped updating, after an error in its script (${error}). Reload it, or try a newer browser.`;
  tell();
}

async function fetchPart(part) {
  const request = new AbortController();
  const timer = setTimeout(() => request.abort(), PARTS[part].patienceMs);
  try {
    const response = await fetch(`parts/${part}`, { signal: request.signal });
    const text = await response.text();
    return response.ok ? { html: text } : { problem: text.trim() };
  } catch {
    return { problem: "The farm doesn't answer. Is `farm up` running? Trying again." };
  } finally {
    clearTimeout(timer);
  }
}

function keepCurrent(part, afterChange) {
  let last;
  let heard = Date.now();
  const refresh = async () => {
    const { html, problem } = await fetchPart(part);
    if (problems.script) return;
    setTimeout(refresh, PARTS[part].everyMs * (document.hidden ? 5 : 1));
    if (!problem) heard = Date.now();
    const seconds = Math.round((Date.now() - heard) / 1000);
    const age = seconds < 120 ? `${seconds} s` : `${Math.round(seconds / 60)} min`;
    const said = part === "live" ? `${problem} What is shown is ${age} old.` : `The results can't be refreshed. ${problem}`;
    problems[part] = problem ? said : "";
    tell();
    if (problem || html === last) return;
    const fresh = document.createElement("template");
    fresh.innerHTML = last = html;
    morphChildren(document.getElementById(part), [...fresh.content.childNodes]);
    afterChange?.();
  };
  setTimeout(refresh, PARTS[part].everyMs);
  tell();
}

if (document.getElementById("live")) {
  // An event with no error is a browser's notice, such as that a resize took two frames.
  addEventListener("error", ({ error }) => error && giveUp(error));
  addEventListener("unhandledrejection", ({ reason }) => giveUp(reason));
}
