// Hands the trace to the Perfetto frame, and keeps the frame's window on the chosen pass or layer.
// Text from a trace is only ever set as text.

const PING_EVERY_MS = 100;
const GIVE_UP_AFTER_MS = 15000;
const REPEAT_ZOOM_EVERY_MS = 1000;
const LAYER_SHARE_OF_VIEW = 0.9; // leaves the neighbours' edges in sight

const data = JSON.parse(document.querySelector('script[type="application/json"]').textContent);
const uiOrigin = new URL(data.uiUrl).origin;
const frame = document.querySelector("iframe");
const byId = (id) => document.getElementById(id);

// `layer` is a place in the pass's layers, which are in time order; null is the whole pass.
const chosen = { pass: null, layer: null };
let traceHandedOver = false;
let zoomIsDue = false;
let repeatingZoom;

function element(name, text, className = "") {
  return Object.assign(document.createElement(name), { textContent: text, className });
}

function duration(us) {
  const [size, unit] = us >= 999500 ? [1e6, "s"] : us >= 999.5 ? [1e3, "ms"] : [1, "µs"];
  const value = us / size;
  return us ? `${value.toFixed(value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2)} ${unit}` : "0";
}

function layerAt(pass, place) {
  const [id, startNs, endNs, kind, wallUs, kernelUs, idleUs, communicationUs, kernels, top] = pass.layers[place];
  return { id, spanNs: [startNs, endNs], kind, wallUs, kernelUs, idleUs, communicationUs, kernels, top };
}

const wallUsOf = ({ spanNs }) => Number(BigInt(spanNs[1]) - BigInt(spanNs[0])) / 1000;
const passesOfStack = (stack) => data.passes.filter((pass) => pass.stack === stack);

function placeOfLayer(pass, id) {
  const place = pass.layers.findIndex((layer) => layer[0] === id);
  return place < 0 ? null : place;
}

// Perfetto

function showProblem(text) {
  byId("problem").textContent = text;
  byId("problem").hidden = !text;
  byId("progress").textContent = "";
  document.body.classList.toggle("without-perfetto", Boolean(text));
}

function perfettoAnswers() {
  let answered = false;
  const complain = () => {
    if (answered) return;
    showProblem(
      `The Perfetto UI at ${data.uiUrl} cannot be reached. The summary works without it. ` +
        "Reload to try again, or start the viewer with --ui-url and a Perfetto UI that this browser can reach.",
    );
  };
  // A frame does not tell when it fails to load, but a request does. Pinging goes on, in case the UI is only slow.
  fetch(data.uiUrl, { method: "HEAD", mode: "no-cors" }).catch(complain);
  setTimeout(complain, GIVE_UP_AFTER_MS);
  frame.src = data.frameUrl;
  const pinging = setInterval(() => frame.contentWindow.postMessage("PING", "*"), PING_EVERY_MS);
  return new Promise((resolve) => {
    addEventListener("message", (event) => {
      if (event.source !== frame.contentWindow || event.origin !== uiOrigin || event.data !== "PONG") return;
      answered = true;
      clearInterval(pinging);
      resolve();
    });
  });
}

async function openTrace() {
  byId("progress").textContent = "Waiting for Perfetto…";
  await perfettoAnswers();
  showProblem("");
  byId("progress").textContent = "Reading the trace…";
  try {
    const response = await fetch("trace");
    if (!response.ok) throw new Error((await response.text()).trim());
    const buffer = await response.arrayBuffer();
    const perfetto = { buffer, title: data.title, keepApiOpen: true, localOnly: true };
    frame.contentWindow.postMessage({ perfetto }, uiOrigin, [buffer]);
  } catch (error) {
    showProblem(
      `The trace could not be loaded: ${error.message} Check that the viewer's command still runs. ` +
        "If the trace is too large for a browser, write a smaller one with --keep-passes or --drop-python.",
    );
    return;
  }
  byId("progress").textContent = "";
  traceHandedOver = true;
  if (zoomIsDue) zoom();
}

function zoom() {
  zoomIsDue = !traceHandedOver;
  if (zoomIsDue) return;
  const whole = chosen.layer === null;
  // Perfetto takes seconds, so this is the one place where nanoseconds become doubles.
  const [timeStart, timeEnd] = (whole ? chosen.pass : layerAt(chosen.pass, chosen.layer)).spanNs.map(
    (ns) => Number(BigInt(ns)) / 1e9,
  );
  const viewPercentage = whole ? 1 : LAYER_SHARE_OF_VIEW;
  const send = () => frame.contentWindow.postMessage({ perfetto: { timeStart, timeEnd, viewPercentage } }, uiOrigin);
  send();
  // Perfetto drops a zoom after four seconds of loading, and never says when it has loaded.
  // So the zoom is repeated until the user turns to Perfetto.
  stopRepeatingZoom();
  if (document.activeElement === frame) return;
  repeatingZoom = setInterval(send, REPEAT_ZOOM_EVERY_MS);
  frame.style.pointerEvents = "none"; // or another site's frame would hide the pointer's arrival from this page
}

function stopRepeatingZoom() {
  clearInterval(repeatingZoom);
  frame.style.pointerEvents = "";
}

// Choosing a pass or layer

function choose(pass, layer) {
  show(pass, layer);
  zoom();
}

function choosePassKeepingLayer(pass) {
  choose(pass, chosen.layer === null ? null : placeOfLayer(pass, layerAt(chosen.pass, chosen.layer).id));
}

function neighbourPass(step) {
  const passes = passesOfStack(chosen.pass.stack);
  return passes[passes.indexOf(chosen.pass) + step];
}

// The [pass, layer] one step on, running into the neighbouring pass at either end.
function neighbourLayer(step) {
  const count = chosen.pass.layers.length;
  const place = chosen.layer === null ? (step > 0 ? 0 : count - 1) : chosen.layer + step;
  if (place >= 0 && place < count) return [chosen.pass, place];
  const pass = neighbourPass(step);
  return pass?.layers.length ? [pass, step > 0 ? 0 : pass.layers.length - 1] : undefined;
}

function stepPass(step) {
  const pass = neighbourPass(step);
  if (pass) choosePassKeepingLayer(pass);
}

function stepLayer(step) {
  const target = neighbourLayer(step);
  if (target) choose(...target);
}

function chooseFromSummary({ target }) {
  const [layerId, position, group] = ["layer", "pass", "group"].map((key) => {
    const holder = target.closest(`[data-${key}]`);
    return holder ? Number(holder.dataset[key]) : null;
  });
  if (layerId === null && !target.closest(".heat [data-pass]")) return;
  // A bar or a table row stands for its layer in every pass of its group.
  const pass = data.passes[position] ?? [chosen.pass, ...data.passes].find((one) => one.group === group);
  if (pass) choose(pass, placeOfLayer(pass, layerId));
}

// Showing the choice

function fill(select, options) {
  const fragment = document.createDocumentFragment();
  for (const [text, value] of options) fragment.append(new Option(text, value));
  select.replaceChildren(fragment);
}

function show(pass, place) {
  if (pass.stack !== chosen.pass?.stack) {
    const name = (one) => [`Pass ${one.index}`, one.phase, duration(wallUsOf(one))].filter(Boolean).join(" · ");
    fill(byId("pass"), passesOfStack(pass.stack).map((one) => [name(one), one.position]));
  }
  if (pass !== chosen.pass) {
    const layers = pass.layers.map((_, at) => layerAt(pass, at));
    fill(byId("layer"), [["All layers", ""], ...layers.map((one, at) => [`L${one.id} · ${duration(one.wallUs)}`, at])]);
  }
  Object.assign(chosen, { pass, layer: place });
  byId("stack").value = pass.stack;
  byId("pass").value = pass.position;
  byId("layer").value = place ?? "";
  for (const [name, step] of [["previous", -1], ["next", 1]]) {
    byId(`${name}-pass`).disabled = !neighbourPass(step);
    byId(`${name}-layer`).disabled = !neighbourLayer(step);
  }
  const layer = place === null ? null : layerAt(pass, place);
  showFigures(pass, layer);
  highlight(pass, layer);
}

function showFigures(pass, layer) {
  if (!layer) {
    const figures = `${duration(wallUsOf(pass))}, ${pass.layers.length} layers`;
    byId("selection-figures").replaceChildren(element("b", `Pass ${pass.index}`), figures);
    const hint = element("li", "Click a bar, a cell or a layer's name to choose that layer.", "hint");
    byId("selection-kernels").replaceChildren(hint);
    return;
  }
  const figures = [
    `kind ${layer.kind}`,
    `${pass.byAnchor ? "anchor interval" : "wall"} ${duration(layer.wallUs)}`,
    `kernels ${duration(layer.kernelUs)} (${layer.kernels})`,
    `idle ${duration(layer.idleUs)}`,
    `communication ${duration(layer.communicationUs)}`,
  ];
  byId("selection-figures").replaceChildren(element("b", `L${layer.id} in pass ${pass.index}`), figures.join(" · "));
  byId("selection-kernels").replaceChildren(
    ...layer.top.map(([name, us, count]) => {
      const item = element("li", "");
      item.title = data.kernelNames[name];
      item.append(element("span", `${duration(us)} (${count})`), element("code", data.kernelNames[name], "kernel"));
      return item;
    }),
  );
}

function highlight(pass, layer) {
  for (const marked of document.querySelectorAll(".current")) marked.classList.remove("current");
  const selectors = [`.heat [data-pass="${pass.position}"]`];
  if (layer) {
    const holders = [`[data-pass="${pass.position}"]`, `[data-group="${pass.group}"] :is(.bars, tbody)`];
    selectors.push(...holders.map((holder) => `${holder} [data-layer="${layer.id}"]`));
  }
  for (const match of document.querySelectorAll(selectors.join())) match.classList.add("current");
}

function startControls() {
  data.passes.forEach((pass, position) => (pass.position = position));
  const stacks = [...new Set(data.passes.map((pass) => pass.stack))];
  fill(byId("stack"), stacks.map((stack) => [data.stacks[stack], stack]));
  byId("stack").hidden = stacks.length < 2;
  byId("controls").hidden = byId("selection").hidden = false;
  // The frame's address opens Perfetto on this pass.
  show(data.passes[0], null);

  byId("stack").onchange = ({ target }) => choose(passesOfStack(Number(target.value))[0], null);
  byId("pass").onchange = ({ target }) => choosePassKeepingLayer(data.passes[target.value]);
  byId("layer").onchange = ({ target }) => choose(chosen.pass, target.value === "" ? null : Number(target.value));
  byId("previous-pass").onclick = () => stepPass(-1);
  byId("next-pass").onclick = () => stepPass(1);
  byId("previous-layer").onclick = () => stepLayer(-1);
  byId("next-layer").onclick = () => stepLayer(1);
  byId("whole-pass").onclick = () => choose(chosen.pass, null);
  byId("summary").onclick = chooseFromSummary;
  addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step || event.altKey || event.ctrlKey || event.metaKey || event.target.matches("select, input")) return;
    event.preventDefault();
    (event.shiftKey ? stepPass : stepLayer)(step);
  });
}

byId("toggle-summary").onclick = ({ target }) => {
  byId("summary").hidden = !byId("summary").hidden;
  target.setAttribute("aria-expanded", !byId("summary").hidden);
};
byId("stage").onpointerover = byId("stage").onwheel = window.onblur = stopRepeatingZoom;
if (data.passes.length) startControls();
openTrace();
