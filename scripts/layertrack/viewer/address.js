// The choice as the address holds it: #stack=NAME&direction=backward&gpu=0&pass=1&layer=5

const STACK_KEYS = ["stack", "direction", "gpu"];

const addressFields = () => new URLSearchParams(location.hash.slice(1));

// Names the stack only by what tells it from the others.
function addressOf({ pass, place }) {
  const stack = data.stacks[pass.stack];
  const telling = STACK_KEYS.filter((key) => data.stacks.some((other) => other[key] !== stack[key]));
  const fields = new URLSearchParams([...telling.map((key) => [key, stack[key]]), ["pass", pass.index]]);
  if (place !== null) fields.set("layer", layerAt(pass, place).id);
  return `#${fields}`;
}

// The choice that fits the address as far as the trace allows, and the first field that it does not allow.
function choiceInAddress() {
  const fields = addressFields();
  const wantedLayer = /^L?(\d+)$/i.exec(fields.get("layer"));
  const layerId = wantedLayer ? Number(wantedLayer[1]) : null;
  const valuesOf = {
    ...Object.fromEntries(STACK_KEYS.map((key) => [key, (pass) => [data.stacks[pass.stack][key]]])),
    pass: (pass) => [`${pass.index}`],
    layer: (pass) => pass.layers.map(([id]) => `${id}`),
  };
  const late = Object.keys(valuesOf).some((key) => fields.has(key)) ? undefined : latePass();
  let passes = late ? [late] : data.passes;
  let fault = null;
  for (const [key, text] of fields) {
    if (key === "wait" || Object.hasOwn(valuesOf, key)) continue;
    fault ??= `The address has "${key}=${text}". Its fields are ${Object.keys(valuesOf).join(", ")} and wait.`;
  }
  for (const [key, values] of Object.entries(valuesOf)) {
    if (!fields.has(key)) continue;
    const wanted = key === "layer" ? `${layerId}` : fields.get(key);
    const fitting = passes.filter((pass) => values(pass).includes(wanted));
    if (fitting.length) passes = fitting;
    else fault ??= `The address asks for ${key} ${fields.get(key)}, but ${listed(passes.flatMap(values))}.`;
  }
  if (!passes.length) return { choice: null, fault };
  const alike = passes.filter((one) => one.stack === passes[0].stack && one.group === passes[0].group);
  const pass = layerId === null ? passes[0] : passNearestMedian(alike, layerId);
  return { choice: { pass, place: placeOfLayer(pass, layerId) }, fault };
}

function listed(values) {
  const all = [...new Set(values)];
  if (!all.length) return "without a report of its layers the viewer knows none";
  return `the choices are ${(all.length > 8 ? [...all.slice(0, 3), "…", all.at(-1)] : all).join(", ")}`;
}
