// Keeps the browser's history to the user's own choices.
//
// Perfetto changes its frame's address once it has read a trace. That adds an entry on which Back does nothing, and
// the only sign of it is a new history.length. So the page watches for that, and steps back off the entry.

const WATCH_EVERY_MS = 50;

let knownLength = history.length;
let heldAddresses = null; // a list, while a new entry would cancel the step back

function writeAddress(address, isStep) {
  if (heldAddresses) return heldAddresses.push([address, isStep]);
  if (address !== location.hash) history[isStep ? "replaceState" : "pushState"](null, "", address);
  knownLength = history.length;
}

// A link or an edited address adds an entry that is not Perfetto's.
addEventListener("popstate", () => {
  const held = heldAddresses ?? [];
  [knownLength, heldAddresses] = [history.length, null];
  for (const one of held) writeAddress(...one);
});

function undoPerfettosEntry() {
  // A new entry drops those ahead. With just one ahead, as after a reload, the length would stay as it is.
  history.pushState(null, "");
  history.pushState(null, "");
  heldAddresses = [];
  history.go(-2);
  const watching = setInterval(() => {
    if (heldAddresses || history.length === knownLength) return;
    clearInterval(watching);
    history.back();
  }, WATCH_EVERY_MS);
}
