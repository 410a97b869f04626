"use strict";
// Brings the page up to date in place, so that scrolling, selection and focus survive.
// Elements pair up by tag and `data-key`. What is marked `data-drawn` belongs to the scripts.

const READERS_ATTRIBUTES = ["hidden", "open", "aria-current"];

function morph(old, fresh) {
  if (!(old instanceof Element)) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old.hasAttribute("data-drawn")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (READERS_ATTRIBUTES.includes(name) || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  morphChildren(old, [...fresh.childNodes]);
}

function morphChildren(parent, freshNodes) {
  const kind = (node) => [node.nodeName, node.dataset?.key, node.hasAttribute?.("data-drawn")].join();
  const spare = groupBy(parent.childNodes, kind);
  const wanted = freshNodes.map((fresh) => {
    const old = spare.get(kind(fresh))?.shift();
    if (old) morph(old, fresh);
    return old ?? fresh;
  });
  for (const unused of [...spare.values()].flat()) unused.remove();
  // An element that is moved loses its focus, so the text between them is placed afterwards.
  wanted.filter((node) => node instanceof Element).forEach((node, index) => {
    if (parent.children[index] !== node) parent.insertBefore(node, parent.children[index] ?? null);
  });
  wanted.reduceRight((next, node) => {
    const isPlaced = node instanceof Element || (node.parentNode === parent && node.nextSibling === next);
    if (!isPlaced) parent.insertBefore(node, next);
    return node;
  }, null);
}

// Safari has `Map.groupBy` only from 17.4 on.
function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

// Children that are strings stay text.
function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}
