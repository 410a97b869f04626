"use strict";
// Where a model's time goes: a bar for each layer along the network, and a row for each.

const figure = (value) => (value ? value.toFixed(Math.min(6, Math.max(0, 2 - Math.floor(Math.log10(value))))) : "-");
const LAYER_HEADINGS = ["Calls", "ms", "Share", "Precision", "GFLOPS", "Peak"];

function byTask(layers) {
  return [...groupBy(layers, (layer) => layer.task).values()].map((group) => ({
    ...group[0],
    name: [...new Set(group.map((layer) => layer.name))].join("\n"),
    calls: group.reduce((sum, layer) => sum + layer.calls, 0),
    ms: group.reduce((sum, layer) => sum + layer.ms, 0),
  }));
}

function layerRow({ number, name, task, calls, ms }, total) {
  const figures = [calls, figure(ms), ms ? `${(100 * ms / total).toFixed(1)}%` : "-", task.precision, task.gflops, task.peak];
  return element("tr", { "data-key": number },
    element("td", {}, element("b", {}, name), element("div", {}, task.label),
      element("div", { class: "muted" }, task.config), element("div", { class: "warn" }, task.troubles)),
    ...figures.map((text, index) => element("td", { class: "n", "data-label": LAYER_HEADINGS[index] }, text)));
}

function drawLayers(detail, { tasks, layers: listed, ordered }, names, { find = "", order }) {
  const place = detail.querySelector(".layers");
  if (!place) return;
  const [search, orders] = detail.querySelectorAll(".tools input, .tools select");
  if (order !== "slowest" && order !== "tasks") order = "network";
  if (search.value !== find) search.value = find;
  orders.value = order;
  const layers = listed.map(([task, name, calls], number) => (
    { number, task: tasks[task], name: names[name], calls, ms: tasks[task].ms * calls }
  ));
  const total = layers.reduce((sum, layer) => sum + layer.ms, 0);
  const slowest = layers.reduce((most, layer) => Math.max(most, layer.ms), 0);
  const sought = find.trim().toLowerCase();
  const matches = (layer) => `${layer.name}\n${layer.task.label}`.toLowerCase().includes(sought);
  const found = order === "tasks" ? byTask(layers.filter(matches)) : layers.filter(matches);
  if (order !== "network") found.sort((a, b) => b.ms - a.ms);

  const bars = layers.map((layer) => element("span",
    { class: matches(layer) ? "bar" : "bar passed", "data-layer": layer.number, title: `${layer.name}: ${figure(layer.ms)} ms` },
    element("i", { style: `height: ${100 * layer.ms / slowest || 0}%` })));
  const share = found.reduce((sum, layer) => sum + layer.ms, 0) / total || 0;
  const caption = ordered ? "From the input to the output; choose a bar to see its layer."
    : "These records don't have the layers' order. The next tuning adds it.";
  const headings = LAYER_HEADINGS.map((text) => element("th", { class: "n" }, text));
  morphChildren(place, [
    element("div", { class: "strip" }, ...bars),
    element("p", { class: "muted" }, sought ? `${found.length} found, with ${(100 * share).toFixed(1)}% of the time.` : caption),
    element("div", { class: "rows" }, element("table", { class: "stack" },
      element("thead", {}, element("tr", {}, element("th", {}, "Layer, task and best config"), ...headings)),
      element("tbody", {}, ...found.map((layer) => layerRow(layer, total))))),
  ]);
}

function pointAtLayer(detail, number) {
  const rows = detail.querySelector(".rows");
  const row = rows.querySelector(`[data-key="${number}"]`);
  rows.querySelector(".pointed")?.classList.remove("pointed");
  row.classList.add("pointed");
  rows.scrollTop += row.getBoundingClientRect().top - rows.getBoundingClientRect().top - 40;
}
