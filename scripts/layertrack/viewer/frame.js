// Hands the trace to the Perfetto frame, and moves the frame's window.

const PING_EVERY_MS = 100;
const GIVE_UP_AFTER_MS = 15000;
const ANSWER_AFTER_LOAD_MS = 2000; // Perfetto answers as soon as its page has loaded; an error page never does
const REPEAT_ZOOM_EVERY_MS = 1000;

const uiOrigin = new URL(data.uiUrl).origin;
// Made here and not in the markup, or Back would load it from the address that Perfetto last gave it.
const frame = Object.assign(document.createElement("iframe"), {
  title: "Perfetto",
  allow: "clipboard-write",
  referrerPolicy: "no-referrer",
});
let traceWasSent = false;
let zoomThatIsDue = null;
let repeatingZoom;

function showProblem(text) {
  byId("problem-text").textContent = text;
  byId("problem").hidden = !text;
  byId("progress").textContent = "";
  document.body.classList.toggle("without-perfetto", Boolean(text));
  showState();
}

// For a script that drives the browser: "loading", "sent" or "failed".
function showState() {
  const failed = !byId("problem").hidden || !byId("wrong-address").hidden;
  document.body.dataset.state = failed ? "failed" : traceWasSent ? "sent" : "loading";
  dispatchEvent(new Event("statechange"));
}

// `view` is {spanNs, share}: a span, and the share of the window that it takes.
function frameUrl(view) {
  const commands = JSON.stringify(startupCommands(data.stacks[chosen.pass?.stack]?.gpu));
  const url = `${data.uiUrl}#!/viewer?mode=embedded&startupCommands=${encodeURIComponent(commands)}`;
  if (!view) return url;
  let [start, end] = view.spanNs.map(BigInt);
  const margin = BigInt(Math.round((Number(end - start) * (1 / view.share - 1)) / 2));
  [start, end] = [start - margin, end + margin];
  // Perfetto ignores a window that ends 1 ns outside the trace, after it has rounded times through doubles.
  const lastPass = nearest(data.passes, (one) => -one.spanNs[1]);
  const known = lastPass ? [data.passes[0].spanNs[0], lastPass.spanNs[1]] : data.busySpanNs;
  const inset = 1n + ((end < 0n ? -end : end) >> 51n);
  const [first, last] = [BigInt(known[0]) + inset, BigInt(known[1]) - inset];
  return `${url}&visStart=${start > first ? start : first}&visEnd=${end < last ? end : last}`;
}

const ping = () => frame.contentWindow.postMessage("PING", "*");

function pong() {
  return new Promise((resolve) => {
    addEventListener("message", ({ source, origin, data }) => {
      if (source === frame.contentWindow && origin === uiOrigin && data === "PONG") resolve();
    });
  });
}

async function perfettoAnswers(view) {
  let answered = false;
  const complain = (cause) => () => {
    if (answered || !byId("problem").hidden) return;
    showProblem(
      `The Perfetto UI at ${data.uiUrl} ${cause}. The summary works without it. ` +
        "Reload to try again, or start the viewer with --ui-url and a Perfetto UI that this browser can reach.",
    );
  };
  // A frame does not tell when it fails to load, but a request does. Pinging goes on, in case the UI is only slow.
  fetch(data.uiUrl, { method: "HEAD", mode: "no-cors" }).catch(complain("cannot be reached"));
  setTimeout(complain("cannot be reached"), GIVE_UP_AFTER_MS);
  const complainOfPage = complain("cannot be reached: that address gives an error page or another site");
  frame.onload = () => setTimeout(complainOfPage, ANSWER_AFTER_LOAD_MS);
  frame.src = frameUrl(view);
  byId("stage").append(frame);
  const pinging = setInterval(ping, PING_EVERY_MS);
  await pong();
  answered = true;
  clearInterval(pinging);
}

function userInsists() {
  showProblem(data.damage);
  byId("try-anyway").hidden = false;
  return new Promise((resolve) => (byId("try-anyway").onclick = resolve)).then(() => {
    byId("try-anyway").hidden = true;
    showProblem("");
  });
}

async function fetchTrace() {
  try {
    const response = await fetch(data.traceUrl);
    if (response.ok) return await response.arrayBuffer();
    showProblem(`The trace could not be loaded. ${await response.text()}`);
  } catch (error) {
    showProblem(
      `The trace could not be loaded (${error.message}). Check that the viewer's command still runs. ` +
        "If the trace is too large for a browser, write a smaller one with --keep-passes or --drop-python.",
    );
  }
  return null;
}

async function openTrace(view) {
  if (data.damage) await userInsists();
  byId("progress").textContent = "Waiting for Perfetto…";
  await makeNewEntriesShow();
  await perfettoAnswers(view);
  showProblem("");
  byId("progress").textContent = "Reading the trace…";
  const buffer = await fetchTrace();
  if (!buffer) return;
  undoPerfettosEntry();
  const perfetto = { buffer, title: data.title, keepApiOpen: true, localOnly: true };
  frame.contentWindow.postMessage({ perfetto }, uiOrigin, [buffer]);
  byId("progress").textContent = "";
  traceWasSent = true;
  showState();
  if (zoomThatIsDue) zoom(zoomThatIsDue);
}

function zoom(view) {
  zoomThatIsDue = traceWasSent ? null : view;
  if (!traceWasSent) return;
  // Perfetto takes seconds, so this is the one place where nanoseconds become doubles.
  const [timeStart, timeEnd] = view.spanNs.map((ns) => Number(BigInt(ns)) / 1e9);
  const perfetto = { timeStart, timeEnd, viewPercentage: view.share };
  const send = () => frame.contentWindow.postMessage({ perfetto }, uiOrigin);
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

// A browser's own screenshot command fires on the load event, which waits for an image that never comes.
function holdLoadEvent(seconds) {
  const image = Object.assign(new Image(), { src: "hold" });
  let timer;
  addEventListener("statechange", () => {
    clearTimeout(timer);
    if (document.body.dataset.state !== "loading") timer = setTimeout(() => (image.src = "data:,"), seconds * 1000);
  });
}
