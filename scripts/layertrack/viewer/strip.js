// The strip under Perfetto: the chosen layer's figures, and its kernels beside those of the typical layer.

// A difference is marked when it is this share both of the kernel and of the layer, so that jitter is not.
const NOTABLE_OF_KERNEL = 0.15;
const NOTABLE_OF_LAYER = 0.01;

function showStrip(pass, layer) {
  const title = element("b", layer ? `L${layer.id} in pass ${pass.index}` : `Pass ${pass.index}`);
  const stack = element("span", data.stacks.length > 1 ? data.stacks[pass.stack].title : "", "stack");
  const figures = layer ? layerFigures(pass, layer) : `${duration(wallUsOf(pass))}, ${pass.layers.length} layers`;
  byId("selection-figures").replaceChildren(title, stack, figures);
  byId("selection-kernels").replaceChildren(...kernelsOf(pass, layer));
  fitStrip(byId("selection").offsetHeight);
}

// It grows to hold its rows and does not shrink, so that Perfetto stays still from layer to layer.
// Where the window has no room for them all, a button takes it from Perfetto.
function fitStrip(leastPx) {
  const [strip, button] = [byId("selection"), byId("all-kernels")];
  strip.style.setProperty("--least", `${leastPx}px`);
  button.hidden = !strip.classList.contains("whole") && strip.scrollHeight <= strip.clientHeight;
}

function toggleWholeStrip() {
  byId("all-kernels").setAttribute("aria-expanded", byId("selection").classList.toggle("whole"));
  fitStrip(0);
}

function layerFigures(pass, layer) {
  const [medianUs, passes] = [medianUsOf(pass, layer.id), data.groups[pass.group]?.passes];
  const median = medianUs !== undefined && passes > 1 ? ` (median of ${passes} passes: ${duration(medianUs)})` : "";
  return [
    `${pass.byAnchor ? "anchor interval" : "wall"} ${duration(layer.wallUs)}${median}`,
    typicalOf(pass, layer) && `kind ${layer.kind}`,
    `${layer.kernels} ${layer.kernels === 1 ? "kernel" : "kernels"}, ${duration(layer.kernelUs)} in all`,
    layer.communicationUs && `communication ${duration(layer.communicationUs)}`,
    layer.own ? otherWork(layer) : `idle ${duration(layer.idleUs)}`,
  ]
    .filter(Boolean)
    .join(" · ");
}

// What the wall time holds beyond the layer's own time, or the bars would not add up to it.
function otherWork({ wallUs, own: [ownUs, otherUs, idleUs] }) {
  const restUs = ownUs.reduce((rest, us) => rest - us, wallUs - otherUs - idleUs);
  return restUs > NOTABLE_OF_LAYER * wallUs && `other work meanwhile ${duration(restUs)}`;
}

const typicalOf = (pass, layer) => data.groups[pass.group]?.typical[layer.kind];

function holding(name, className, ...children) {
  const holder = element(name, "", className);
  holder.append(...children);
  return holder;
}

function kernelsOf(pass, layer) {
  if (!layer) return [element("p", "Choose a layer above, or click one in the summary, to see its kernels.", "hint")];
  const typical = typicalOf(pass, layer);
  if (typical && layer.own) return besideTypical(layer, typical);
  const lead = layer.doubt
    ? element("p", `In doubt: ${layer.doubt}. It is not compared with the typical layer.`, "doubted")
    : element("p", "The report holds only this layer's longest kernels.", "hint");
  const rows = layer.top.map(([name, us, count]) =>
    holding("li", "", element("span", `${duration(us)} (${count})`), kernelName(name)),
  );
  return [lead, holding("ul", "legend", ...rows)];
}

function kernelName(name, label = data.kernelNames[name][0]) {
  const summary = holding("summary", "", element("code", label, "kernel"));
  summary.title = label;
  return holding("details", "name", summary, element("code", data.kernelNames[name][1]));
}

function besideTypical(layer, typical) {
  const [ownUs, otherUs, idleUs] = layer.own;
  const rows = typical.kernels.map((kernel, at) => ({ ...kernel, number: at + 1, us: ownUs[at] }));
  if (otherUs) rows.push({ label: "other kernels", colour: "", us: otherUs, typicalUs: null });
  rows.push({ label: "idle", colour: "role-idle", us: idleUs, typicalUs: typical.idleUs });
  const totalUs = (key) => rows.reduce((sum, row) => sum + row[key], 0);
  const scaleUs = Math.max(totalUs("us"), totalUs("typicalUs"));
  for (const row of rows) {
    const notableUs = Math.max(NOTABLE_OF_KERNEL * row.typicalUs, NOTABLE_OF_LAYER * scaleUs);
    const gainUs = row.us - row.typicalUs;
    row.change = gainUs > notableUs ? "slower" : gainUs < -notableUs ? "faster" : "";
  }
  const bar = (title, key) => {
    const boxes = holding("div", "lane", ...rows.map((row) => box(row, row[key] / scaleUs)));
    return holding("div", "pair", element("span", `${title} ${duration(totalUs(key))}`), boxes);
  };
  const list = holding("ol", rows.some(operatorOf) ? "beside named" : "beside", ...rows.map(comparedRow));
  return [bar("This layer", "us"), bar("Typical", "typicalUs"), list];
}

const operatorOf = (row) => (row.operator === "other" ? "" : (row.operator ?? ""));

function box(row, share) {
  const one = holding("div", `${row.colour} ${row.change}`, element("span", row.number ?? ""));
  if (operatorOf(row)) one.firstChild.append(element("span", ` ${operatorOf(row)}`));
  Object.assign(one.style, { width: `${100 * share}%`, display: share ? "" : "none" });
  return Object.assign(one, { title: row.label });
}

function comparedRow(row) {
  const shown = (us) => (us === null ? "none" : duration(us));
  return holding(
    "li",
    row.change,
    element("span", row.number ?? "", "hint"),
    element("span", operatorOf(row), "operator"),
    row.number ? kernelName(row.name, row.label) : element("span", row.label),
    element("span", shown(row.us), "this"),
    element("span", `typical ${shown(row.typicalUs)}`, "hint"),
  );
}
