// Makes each layer that a sentence of the summary names lead to that layer.

// "L5" and "L5 of pass 2", but not the ends of "L0-L63", which stands for all of them.
const LAYER_IN_TEXT = /(?<![\w–-])L(\d+)(?![\w–-]| cache)(?: (?:of|in) pass (\d+))?/g;
const NOT_A_SENTENCE = "tr[data-layer], a, code, summary, h1, h2, .axis, .timeline, .picture";

function linkLayers() {
  const walker = document.createTreeWalker(byId("summary"), NodeFilter.SHOW_TEXT);
  const texts = [];
  while (walker.nextNode()) texts.push(walker.currentNode);
  for (const text of texts) {
    // From the last, so that cutting one out leaves the others' places as they are.
    const matches = [...text.data.matchAll(LAYER_IN_TEXT)].reverse();
    if (!matches.length || text.parentElement.closest(NOT_A_SENTENCE)) continue;
    const passes = passesMeantBy(text.parentElement);
    for (const match of matches) {
      const link = layerLink(match, passes);
      if (!link) continue;
      const words = text.splitText(match.index);
      words.splitText(match[0].length);
      words.replaceWith(link);
    }
  }
}

function passesMeantBy(sentence) {
  const position = sentence.closest("[data-pass]")?.dataset.pass;
  if (position !== undefined) return [data.passes[position]];
  if (sentence.matches(".answer > :not(:last-child)")) return data.passes; // the answer's group is its last line's
  const group = sentence.closest("[data-group]")?.dataset.group;
  return group === undefined ? data.passes : passesOfGroup(Number(group));
}

// Null where several stacks have such a layer, and nothing says which is meant.
function layerLink([words, layer, passIndex], passes) {
  const layerId = Number(layer);
  const isMeant = (pass) => (passIndex ?? `${pass.index}`) === `${pass.index}` && placeOfLayer(pass, layerId) !== null;
  const meant = passes.filter(isMeant);
  if (new Set(meant.map((pass) => pass.stack)).size !== 1) return null;
  const pass = passNearestMedian(mainGroupOf(meant), layerId);
  const link = Object.assign(element("a", words), { href: addressOf({ pass, place: placeOfLayer(pass, layerId) }) });
  Object.assign(link.dataset, { layer: layerId, pass: pass.position });
  return link;
}

// Groups come in order of their GPU time.
function mainGroupOf(passes) {
  const { group } = nearest(passes, (pass) => pass.group ?? Infinity);
  return passes.filter((pass) => pass.group === group);
}
