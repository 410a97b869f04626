"use strict";
// What the reader has chosen lives in the address: #ID?model=net&key=rpi5&digest=…&find=conv&order=slowest

function parseLink(hash) {
  const [id, query] = hash.slice(1).split(/\?(.*)/s);
  return { ...Object.fromEntries(new URLSearchParams(query)), id };
}

function linkTo({ id, ...fields }) {
  return `#${id}?${new URLSearchParams(Object.entries(fields).filter(([, value]) => value))}`;
}

const details = () => [...document.querySelectorAll(".detail")];
const placeOf = (detail) => parseLink(detail.dataset.link);
const detailOf = (id) => details().find((detail) => detail.dataset.key === id);

// The detail that a link leads to, if any, and what its reader should be told.
function follow({ id, model, key, digest }) {
  const detail = detailOf(id);
  if (detail) {
    const isRetrained = digest && digest !== placeOf(detail).digest;
    return { detail, notice: isRetrained ? `${model} has been retrained or changed since this link was made. These are the figures of the version that this report has.` : "" };
  }
  if (!id || document.getElementById(id)) return {};
  const hasNamesake = details().map(placeOf).some((other) => other.model === model && other.digest !== digest);
  const subject = model ? `${model} on ${key}` : "a result";
  const hint = hasNamesake ? " It has another version of that model, which may have been retrained." : "";
  return { isAbsent: true, notice: `This link is to ${subject}, which this report doesn't have.${hint} Choose a model above.` };
}
