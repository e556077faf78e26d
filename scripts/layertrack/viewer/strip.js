// The strip under Perfetto: the figures of the chosen pass or layer.

function showStrip(pass, layer) {
  const title = element("b", layer ? `L${layer.id} in pass ${pass.index}` : `Pass ${pass.index}`);
  const stack = element("span", data.stacks.length > 1 ? data.stacks[pass.stack].title : "", "stack");
  const figures = layer ? layerFigures(pass, layer) : `${duration(wallUsOf(pass))}, ${pass.layers.length} layers`;
  byId("selection-figures").replaceChildren(title, stack, figures);
  const hint = element("li", "Click a bar, a cell or a layer's name to choose that layer.", "hint");
  byId("selection-kernels").replaceChildren(...(layer ? layer.top.map(topKernel) : [hint]));
}

function layerFigures(pass, layer) {
  const [medianUs, passes] = [medianUsOf(pass, layer.id), data.groups[pass.group]?.passes];
  const median = medianUs !== undefined && passes > 1 ? ` (median of ${passes} passes: ${duration(medianUs)})` : "";
  return [
    `${pass.byAnchor ? "anchor interval" : "wall"} ${duration(layer.wallUs)}${median}`,
    `kind ${layer.kind}`,
    `kernels ${duration(layer.kernelUs)} (${layer.kernels})`,
    `idle ${duration(layer.idleUs)}`,
    `communication ${duration(layer.communicationUs)}`,
  ].join(" · ");
}

function topKernel([name, us, count]) {
  const item = element("li", "");
  item.title = data.kernelNames[name];
  item.append(element("span", `${duration(us)} (${count})`), element("code", data.kernelNames[name], "kernel"));
  return item;
}
