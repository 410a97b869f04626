"use strict";
// Shows the result that the address names, and passes on what the reader does.

let data;
// Without one in the address: the first finding, or the first result, when the page was opened.
let firstChoice;

const detailOf = (id) => [...document.querySelectorAll(".detail")].find((detail) => detail.dataset.key === id);

function chosenDetail() {
  if (!detailOf(firstChoice)) firstChoice = document.querySelector("#results a[href]")?.hash.slice(1);
  return detailOf(location.hash.slice(1)) ?? detailOf(firstChoice);
}

function show() {
  const chosen = chosenDetail();
  for (const detail of document.querySelectorAll(".detail")) detail.hidden = detail !== chosen;
  if (chosen) {
    const id = chosen.dataset.key;
    for (const cell of document.querySelectorAll(".cell")) cell.ariaCurrent = cell.hash === `#${id}` ? "true" : null;
    draw(chosen.querySelector("[data-chart=tuning]"), tuningChart(data.results[id].tuning));
    draw(chosen.querySelector("[data-chart=history]"), historyChart(data.results[id].history));
    drawLayers(chosen, data.results[id], data.names);
  }
  if (data.temperatures.length) {
    draw(document.querySelector("[data-chart=temperatures]"), temperatureChart(data.temperatures));
  }
}

function load() {
  data = JSON.parse(document.getElementById("data")?.textContent ?? '{"temperatures": []}');
  show();
}

function bringIntoView() {
  const detail = detailOf(location.hash.slice(1));
  const top = detail?.getBoundingClientRect().top;
  if (top < 0 || top > innerHeight / 2) detail.scrollIntoView();
}

function on(type, selector, action) {
  document.addEventListener(type, (event) => {
    const target = event.target.closest?.(selector);
    if (target) action(target, event);
  }, { capture: true });
}

load();
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", show);
addEventListener("hashchange", show);
on("click", "a[href^='#']", (link, event) => {
  if (event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  location.hash = link.hash;
  show();
  bringIntoView();
});
on("input", ".tools", show);
on("click", ".zoom button", zoom);
on("pointermove", ".chart", readOut);
on("pointerdown", ".chart", readOut);
on("click", "[data-layer]", (bar) => {
  const detail = bar.closest(".detail");
  if (bar.matches(".passed")) detail.querySelector("input").value = "";
  if (detail.querySelector("select").value === "tasks") detail.querySelector("select").value = "network";
  show();
  pointAtLayer(detail, bar.dataset.layer);
});
if (document.getElementById("live")) {
  keepCurrent("live");
  keepCurrent("results", load);
}
