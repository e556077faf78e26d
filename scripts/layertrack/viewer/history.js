// Keeps the browser's history to the user's own choices.
//
// Perfetto changes its frame's address once it has read a trace. That adds an entry on which Back does nothing, and
// the only sign of it is a new history.length. So the page watches for that, and steps back off the entry.

const WATCH_EVERY_MS = 50;
const LONGEST_STEP_BACK_MS = 2000;

let knownLength = history.length;
let heldAddresses = null; // a list, while a new entry would cancel a step back
let isLeaving = false; // as for another rank, which a step back would cancel

addEventListener("beforeunload", () => (isLeaving = true));
addEventListener("popstate", () => (knownLength = history.length)); // an edited address adds an entry too

function writeAddress(address, isStep) {
  if (heldAddresses) return heldAddresses.push([address, isStep]);
  if (address !== location.hash) history[isStep ? "replaceState" : "pushState"](null, "", address);
  knownLength = history.length;
}

// A new entry drops those ahead. With just one ahead, as after a reload, the length would not change, so make it two.
async function makeNewEntriesShow() {
  if (!performance.getEntriesByType("navigation").some(({ type }) => type !== "navigate")) return;
  const held = (heldAddresses = []);
  history.pushState(null, "");
  history.pushState(null, "");
  history.go(-2);
  await new Promise((resolve) => {
    addEventListener("popstate", resolve, { once: true });
    setTimeout(resolve, LONGEST_STEP_BACK_MS);
  });
  heldAddresses = null;
  for (const one of held) writeAddress(...one);
}

function undoPerfettosEntry() {
  knownLength = history.length;
  let isSamePage = true;
  frame.onload = () => (isSamePage = false);
  const watching = setInterval(async () => {
    if (history.length === knownLength) return;
    clearInterval(watching);
    // After a hard reload, Firefox loads a frame anew at each change of its address, and a step back would lose the
    // trace. A page that is loading does not answer.
    const address = location.href;
    ping();
    await pong();
    if (isSamePage && !isLeaving && address === location.href) history.back();
  }, WATCH_EVERY_MS);
}
