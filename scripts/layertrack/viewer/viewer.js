// Keeps the lists, the summary, the strip, the address and Perfetto on one choice of pass and layer.

const LAYER_SHARE_OF_VIEW = 0.9; // leaves the neighbours' edges in sight

// `place` is null for the whole pass.
const chosen = { pass: null, place: null };

const chosenLayer = () => (chosen.place === null ? null : layerAt(chosen.pass, chosen.place));

function chosenView() {
  if (!chosen.pass) return data.busySpanNs && { spanNs: data.busySpanNs, share: 1 };
  const layer = chosenLayer();
  return layer ? { spanNs: layer.spanNs, share: LAYER_SHARE_OF_VIEW } : { spanNs: chosen.pass.spanNs, share: 1 };
}

// Choosing

// A step replaces the address, so that Back need not walk through every layer.
function choose(pass, place, { isStep = false } = {}) {
  show(pass, place);
  zoom(chosenView());
  showAddressFault(null);
  writeAddress(addressOf(chosen), isStep);
}

function followAddress() {
  const { choice, fault } = choiceInAddress();
  if (choice) show(choice.pass, choice.place);
  showAddressFault(fault);
}

function choosePassKeepingLayer(pass, options) {
  choose(pass, placeOfLayer(pass, chosenLayer()?.id), options);
}

function chooseAmongKeepingPlace(passes) {
  if (passes.length) choosePassKeepingLayer(nearest(passes, (pass) => Math.abs(pass.index - chosen.pass.index)));
}

function neighbourPass(step) {
  const passes = passesOfStack(chosen.pass.stack);
  return passes[passes.indexOf(chosen.pass) + step];
}

// The [pass, place] one step on, running into the neighbouring pass at either end.
function neighbourLayer(step) {
  const count = chosen.pass.layers.length;
  const place = chosen.place === null ? (step > 0 ? 0 : count - 1) : chosen.place + step;
  if (place >= 0 && place < count) return [chosen.pass, place];
  const pass = neighbourPass(step);
  return pass?.layers.length ? [pass, step > 0 ? 0 : pass.layers.length - 1] : undefined;
}

function stepPass(step) {
  const pass = neighbourPass(step);
  if (pass) choosePassKeepingLayer(pass, { isStep: true });
}

function stepLayer(step) {
  const target = neighbourLayer(step);
  if (target) choose(...target, { isStep: true });
}

function chooseFromSummary(event) {
  if (event.target.closest(".name") || event.ctrlKey || event.metaKey) return;
  const [layerId, position, group] = ["layer", "pass", "group"].map((key) => {
    const holder = event.target.closest(`[data-${key}]`);
    return holder ? Number(holder.dataset[key]) : null;
  });
  if (event.target.closest("details[data-group]:not([open]) > summary")) {
    event.preventDefault();
    chooseAmongKeepingPlace(passesOfGroup(group));
  } else if (layerId !== null || event.target.closest(".heat [data-pass]")) {
    event.preventDefault();
    // A bar or a table row shows a median, so it leads to the pass that is most like it.
    const pass = data.passes[position] ?? passNearestMedian(passesOfGroup(group), layerId);
    if (pass) choose(pass, placeOfLayer(pass, layerId));
  }
}

function chooseByKey(event) {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!step || event.altKey || event.ctrlKey || event.metaKey || event.target.matches("input")) return;
  event.preventDefault(); // or a list that has the focus would step as well
  (event.shiftKey ? stepPass : stepLayer)(step);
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
  if (pass.group !== chosen.pass?.group) bringGroupForward(pass.group);
  Object.assign(chosen, { pass, place });
  byId("stack").value = pass.stack;
  byId("pass").value = pass.position;
  byId("layer").value = place ?? "";
  for (const [name, step] of [["previous", -1], ["next", 1]]) {
    byId(`${name}-pass`).disabled = !neighbourPass(step);
    byId(`${name}-layer`).disabled = !neighbourLayer(step);
  }
  showStrip(pass, chosenLayer());
  highlight(pass, chosenLayer());
}

// The chosen pass's group stands first and open, and the others closed below it.
function bringGroupForward(group) {
  for (const section of document.querySelectorAll("details[data-group]")) {
    section.open = section.classList.toggle("chosen", Number(section.dataset.group) === group);
  }
  byId("summary").scrollTop = 0;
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

function showAddressFault(fault) {
  byId("wrong-address").textContent = fault;
  byId("wrong-address").hidden = !fault;
  showState();
}

// Starting

function startControls() {
  const stacks = [...new Set(data.passes.map((pass) => pass.stack))].sort((one, other) => one - other);
  fill(byId("stack"), stacks.map((stack) => [data.stacks[stack].title, stack]));
  byId("stack").hidden = stacks.length < 2;
  byId("controls").hidden = byId("selection").hidden = false;

  byId("stack").onchange = ({ target }) => chooseAmongKeepingPlace(passesOfStack(Number(target.value)));
  byId("pass").onchange = ({ target }) => choosePassKeepingLayer(data.passes[target.value]);
  byId("layer").onchange = ({ target }) => choose(chosen.pass, target.value === "" ? null : Number(target.value));
  byId("previous-pass").onclick = () => stepPass(-1);
  byId("next-pass").onclick = () => stepPass(1);
  byId("previous-layer").onclick = () => stepLayer(-1);
  byId("next-layer").onclick = () => stepLayer(1);
  byId("whole-pass").onclick = () => choose(chosen.pass, null);
  byId("all-kernels").onclick = toggleWholeStrip;
  byId("summary").onclick = chooseFromSummary;
  linkLayers();
  addEventListener("resize", () => fitStrip(0));
  addEventListener("keydown", chooseByKey);
  addEventListener("hashchange", () => {
    followAddress();
    zoom(chosenView());
  });
}

byId("toggle-summary").onclick = ({ target }) => {
  byId("summary").hidden = !byId("summary").hidden;
  target.setAttribute("aria-expanded", !byId("summary").hidden);
};
byId("stage").onpointerover = byId("stage").onwheel = window.onblur = stopRepeatingZoom;
if (addressFields().has("wait")) holdLoadEvent(Number(addressFields().get("wait")));
if (data.passes.length) startControls();
startRanks();
followAddress();
openTrace(chosenView());
