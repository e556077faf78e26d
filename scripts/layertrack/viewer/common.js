// The page's data, and what every other file needs. Text from a trace is only ever set as text.

const data = JSON.parse(document.querySelector('script[type="application/json"]').textContent);
data.passes.forEach((pass, position) => (pass.position = position));

const byId = (id) => document.getElementById(id);

function element(name, text, className = "") {
  return Object.assign(document.createElement(name), { textContent: text, className });
}

// As `lasting` in report/words.py, so that the strip's figures are the summary's.
function duration(us) {
  const [size, digits, unit] = us >= 999950 ? [1e6, 2, "s"] : us >= 999.95 ? [1e3, 2, "ms"] : [1, 1, "µs"];
  return `${(us / size).toFixed(digits)}\u00a0${unit}`;
}

// A place counts a pass's layers in time order, so in a backward pass place 0 is the last layer.
function layerAt(pass, place) {
  const [id, startNs, endNs, kind, wallUs, kernelUs, idleUs, communicationUs, kernels, ...rest] = pass.layers[place];
  const [top, own, doubt] = rest;
  return { id, spanNs: [startNs, endNs], kind, wallUs, kernelUs, idleUs, communicationUs, kernels, top, own, doubt };
}

function placeOfLayer(pass, id) {
  const place = pass.layers.findIndex((layer) => layer[0] === id);
  return place < 0 ? null : place;
}

const wallUsOf = ({ spanNs }) => Number(BigInt(spanNs[1]) - BigInt(spanNs[0])) / 1000;
const passesOfStack = (stack) => data.passes.filter((pass) => pass.stack === stack);
const passesOfGroup = (group) => data.passes.filter((pass) => pass.group === group);
const medianUsOf = (pass, layerId) => data.groups[pass.group]?.mediansUs[layerId];

// Of items that are equally near, the first.
function nearest(items, distanceOf) {
  return items.reduce((best, item) => (distanceOf(item) < distanceOf(best) ? item : best), items[0]);
}

function passNearestMedian(passes, layerId) {
  return nearest(passes, (pass) => {
    const [place, medianUs] = [placeOfLayer(pass, layerId), medianUsOf(pass, layerId)];
    return place === null || medianUs === undefined ? Infinity : Math.abs(layerAt(pass, place).wallUs - medianUs);
  });
}
