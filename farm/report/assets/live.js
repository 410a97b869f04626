"use strict";
// Keeps the dashboard current, and says so when it isn't.

const PARTS = {
  live: { everyMs: 2000, patienceMs: 4000 },
  results: { everyMs: 5000, patienceMs: 20000 },
};

function alertOf(part, text) {
  const pieces = text.split("`").map((piece, index) => (index % 2 ? element("code", {}, piece) : new Text(piece)));
  morphChildren(document.getElementById(`${part}-alert`), text ? pieces : []);
  document.getElementById(part).classList.toggle("stale", Boolean(text));
}

async function fetchPart(part) {
  try {
    const response = await fetch(`parts/${part}`, { signal: AbortSignal.timeout(PARTS[part].patienceMs) });
    const text = await response.text();
    return response.ok ? { html: text } : { problem: text.trim() };
  } catch {
    return { problem: "The farm doesn't answer. Is `farm up` running? Trying again." };
  }
}

function keepCurrent(part, afterChange) {
  const stamp = document.getElementById("stamp");
  let last;
  let heard = Date.now();
  const refresh = async () => {
    const { html, problem } = await fetchPart(part);
    setTimeout(refresh, PARTS[part].everyMs * (document.hidden ? 5 : 1));
    if (!problem) heard = Date.now();
    const seconds = Math.round((Date.now() - heard) / 1000);
    const age = seconds < 120 ? `${seconds} s` : `${Math.round(seconds / 60)} min`;
    if (part === "live") {
      stamp.textContent = problem ? "Not live" : "Live";
      alertOf(part, problem ? `${problem} What is shown is ${age} old.` : "");
    } else {
      alertOf(part, problem ? `The results can't be refreshed. ${problem}` : "");
    }
    if (problem || html === last) return;
    const fresh = document.createElement("template");
    fresh.innerHTML = last = html;
    morphChildren(document.getElementById(part), [...fresh.content.childNodes]);
    afterChange?.();
  };
  setTimeout(refresh, PARTS[part].everyMs);
}
