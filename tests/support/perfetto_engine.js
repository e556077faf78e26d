// Usage: node perfetto_engine.js UI_FOLDER
// Hosts Perfetto's engine, which expects to be a web worker, and joins its message port to stdin and stdout.
"use strict";
const { webcrypto } = require("node:crypto");
const { readFileSync } = require("node:fs");
const { basename, join } = require("node:path");
const { createContext, runInContext } = require("node:vm");

const asset = (url) => readFileSync(join(process.argv[2], basename(`${url}`)));

// The engine fetches its wasm with a synchronous request.
class AssetRequest {
  status = 200;
  open(_method, url) {
    this.response = asset(url);
  }
  send() {}
}

const silent = () => {};
const worker = createContext({
  WorkerGlobalScope: function () {},
  XMLHttpRequest: AssetRequest,
  location: new URL("http://localhost/"),
  console: { log: silent, warn: silent, error: console.error }, // stdout carries the replies
  crypto: webcrypto,
  clearTimeout,
  performance,
  setTimeout,
  TextDecoder,
  TextEncoder,
  Uint8Array,
  URL,
});
worker.self = worker;
runInContext(asset("engine_bundle.js").toString("utf8"), worker);

const channel = {
  postMessage(reply) {
    process.stdout.write(Buffer.from(reply)); // a copy: the engine reuses its buffer
  },
};
worker.onmessage({ data: channel });

// The engine attaches its handler once its start-up promises have settled.
setTimeout(async () => {
  for await (const request of process.stdin) channel.onmessage({ data: request });
});
