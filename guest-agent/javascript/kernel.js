// The kernel for JavaScript and TypeScript. Requests and events are lines of JSON on descriptor 3, which
// `src/interpreter/piped.rs` describes. The argument is the language.
"use strict";

const { Module, createRequire } = require("node:module");
const net = require("node:net");
const path = require("node:path");
const { Writable } = require("node:stream");
const util = require("node:util");
const vm = require("node:vm");
const { compile } = require("./compile.js");
const { reseed } = require("./random.js");

// A cell may declare any of these names for itself.
const { Atomics, Buffer, Error, Int32Array, JSON, Object, Promise, SharedArrayBuffer, String } = globalThis;
const { clearInterval, process, setImmediate, setInterval } = globalThis;
const { startSigintWatchdog, stopSigintWatchdog } = process.binding("contextify");

// Larger values still have their text form.
const MAX_JSON_CHARACTERS = 4 << 20;
const INTERRUPT_POLL_MS = 50;
const RICH = Symbol.for("Jupyter.display");

const typed = process.argv[2] === "typescript";
const agent = new net.Socket({ fd: 3 });
const { stdout, stderr } = process;
/** The modules that cells load are looked for from here. */
const origin = path.resolve("cell.js");
/** The cell that is running. */
let running = null;
/** The first is the agent's probe, so the rest are numbered as their execution counts are. */
let cells = 0;

function send(event) {
  const wellFormed = (_, value) => (typeof value === "string" ? Buffer.from(value).toString() : value);
  // Unlike `write`, this keeps no state that an interrupt could leave half changed.
  agent._write(`${JSON.stringify(event, wellFormed)}\n`, "utf8", () => {});
}

/**
 * An interrupt can stop a cell inside a stream's `write`. The stream would wait for the end of that write for ever, and
 * hold back all later output. These two streams block, so their state has nothing to lose.
 */
function resetOutput() {
  for (const stream of [stdout, stderr]) {
    stream._writableState = new Writable.WritableState({ decodeStrings: false }, stream, true);
  }
}

function asJson(value) {
  if (value === null || typeof value !== "object") return undefined;
  if (!Array.isArray(value) && ![Object.prototype, null].includes(Object.getPrototypeOf(value))) return undefined;
  try {
    const text = JSON.stringify(value);
    return text.length <= MAX_JSON_CHARACTERS ? JSON.parse(text) : undefined;
  } catch {
    return undefined;
  }
}

function encodeBytes(bundle) {
  const encode = (value) => (util.types.isUint8Array(value) ? Buffer.from(value).toString("base64") : value);
  return Object.fromEntries(Object.entries(bundle).map(([type, value]) => [type, encode(value)]));
}

function formats(value) {
  // The agent takes one pair of quotes off, which leaves a string exactly as it is.
  if (typeof value === "string") return { "text/plain": `'${value}'` };
  const text = util.inspect(value, { depth: 8, maxArrayLength: null, maxStringLength: null });
  if (typeof value?.[RICH] === "function") return { "text/plain": text, ...encodeBytes(value[RICH]()) };
  return { "text/plain": text, "application/json": asJson(value) };
}

function display(value, { raw = false } = {}) {
  send({ type: "display", is_main: false, data: raw ? encodeBytes(value) : formats(value) });
}

function describe(thrown) {
  if (!(thrown instanceof Error || util.types.isNativeError(thrown))) {
    const text = typeof thrown === "string" ? thrown : util.inspect(thrown);
    return { ename: "Error", evalue: text, traceback: [`Uncaught ${text}`] };
  }
  // From the kernel's first frame on, the stack says nothing about the cell.
  const lines = String(thrown.stack ?? "").split("\n");
  const ours = lines.findIndex((line) => /^\s+at .*(\/\.aenv\/|node:vm|acorn)/.test(line));
  const traceback = ours < 0 ? lines : lines.slice(0, ours);
  return { ename: String(thrown.name), evalue: String(thrown.message), traceback };
}

/** One cell's run. Once it is stopped, each `await` at its top level throws, so it does not go on behind later cells. */
class Run {
  #waiting = new Set();
  #stopped = null;

  watch(value) {
    return new Promise((resolve, reject) => {
      if (this.#stopped) return reject(this.#stopped.reason);
      this.#waiting.add(reject);
      Promise.resolve(value)
        .then(resolve, reject)
        .then(() => this.#waiting.delete(reject));
    });
  }

  stop(reason) {
    this.#stopped ??= { reason };
    for (const reject of this.#waiting) reject(reason);
  }
}

/** `import()` resolves from the file that it is written in, so this one is compiled as if it were beside the cells. */
function makeLoader() {
  const loader = new Module(origin);
  loader._compile("module.exports = (source, options) => import(source, options);", origin);
  return loader.exports;
}
const load = makeLoader();

/** Replaces Node's own globals too, some of which would ignore an assignment. */
function declare(name) {
  const existing = Object.getOwnPropertyDescriptor(globalThis, name);
  if (!existing || (existing.configurable && !existing.writable)) {
    Object.defineProperty(globalThis, name, { value: globalThis[name], writable: true, configurable: true });
  }
}

async function evaluate(code, run) {
  const filename = `cell-${cells++}`;
  const { names, imports, functions, body } = compile(code, typed && code !== "");
  // `$aenv` is this run to the cell's top level. Its functions, which only load, see the global one.
  const start = new vm.Script(`($aenv) => ${body}`, { filename });
  const hoisted = new vm.Script(functions, { filename });
  names.forEach(declare);
  for (const { source, bindings, attributes } of imports) {
    const module = await run.watch(load(source, { with: attributes }));
    for (const [name, exported] of bindings) {
      // TypeScript may import a type, which is not there to be found.
      if (exported !== null && !(exported in module) && !typed) {
        throw new SyntaxError(`The requested module '${source}' does not provide an export named '${exported}'`);
      }
      globalThis[name] = exported === null ? module : module[exported];
    }
  }
  hoisted.runInThisContext();
  globalThis.$aenv.begin = start.runInThisContext()({ load, watch: (value) => run.watch(value) });
  // The end of a watched script forgets a signal that came before it.
  if (takeSignal()) throw interruption();
  const value = await run.watch(vm.runInThisContext("$aenv.begin()", { filename: __filename, breakOnSigint: true }));
  if (value !== undefined) send({ type: "display", is_main: true, data: formats(value) });
}

/**
 * Gives SIGINT to Node's watchdog for good. Otherwise Node hands the signal back and forth between the watchdog and the
 * listeners around each script, and one that arrives in between ends the process.
 */
function watchSignal() {
  // Node's own hook would take the signal back as soon as a cell listens for it.
  for (const hook of process.listeners("newListener")) {
    process.off("newListener", hook).on("newListener", (name, ...rest) => name !== "SIGINT" && hook(name, ...rest));
  }
  startSigintWatchdog();
}

/** Returns whether a signal has come outside a script since the last call. The watchdog counts its starts. */
function takeSignal() {
  startSigintWatchdog();
  return stopSigintWatchdog();
}

function interruption() {
  return new Error("Script execution was interrupted by `SIGINT`");
}

async function serve({ id, code, variables, signalled }) {
  // No cell can seed these generators, so there is no sequence to keep.
  reseed();
  for (const [name, value] of Object.entries(variables)) {
    if (value === null) delete process.env[name];
    else process.env[name] = value;
  }
  // A signal that came too late for the last cell would stop this one, so the watchdog's thread gets time to see it.
  if (signalled) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 200);
  takeSignal();
  const run = (running = new Run());
  const polling = setInterval(() => {
    if (!takeSignal()) return;
    run.stop(interruption());
    process.emit("SIGINT", "SIGINT");
  }, INTERRUPT_POLL_MS);
  let failure = null;
  try {
    await evaluate(code, run);
    // A rejection that nobody handles comes to light only after this turn of the loop.
    await run.watch(new Promise(setImmediate));
  } catch (thrown) {
    if (thrown?.code === "ERR_SCRIPT_EXECUTION_INTERRUPTED") resetOutput();
    failure = describe(thrown);
    run.stop(thrown);
  }
  clearInterval(polling);
  running = null;
  send({ type: "done", id, failure });
}

// Otherwise what a full pipe has not taken would arrive after its cell has ended.
for (const stream of [stdout, stderr]) stream._handle.setBlocking(true);
// Children and workers would inherit the kernel's options.
process.execArgv = [];
process.argv.length = 1;
Object.defineProperty(globalThis, "$aenv", { value: { load } });
const exported = {};
Object.assign(globalThis, { display, require: createRequire(origin), module: { exports: exported }, exports: exported });

watchSignal();
process.on("uncaughtException", (thrown) => running?.stop(thrown));
process.on("unhandledRejection", (thrown) => running?.stop(thrown));

let partial = "";
agent.setEncoding("utf8");
agent.on("close", () => process.exit());
// The agent sends a request only when the last one is done.
agent.on("data", (text) => {
  partial += text;
  if (!text.endsWith("\n")) return;
  const request = JSON.parse(partial);
  partial = "";
  serve(request);
});
