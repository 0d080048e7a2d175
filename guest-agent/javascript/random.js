// Keeps restores of one snapshot from drawing the same numbers. Node can reseed neither V8's generator nor OpenSSL's, so
// the functions that draw from those are replaced.
"use strict";

const crypto = require("node:crypto");
const fs = require("node:fs");
const { syncBuiltinESMExports } = require("node:module");

const { Buffer, Math, Object, Uint8Array, Uint32Array } = globalThis;
const source = fs.openSync("/dev/urandom", "r");

/** The kernel's generator is reseeded at each restore. */
function fill(view) {
  for (let done = 0; done < view.byteLength; ) done += fs.readSync(source, view, done, view.byteLength - done, null);
  return view;
}

const state = new Uint32Array(4);

/** A step of the generator sfc32. */
function next() {
  const sum = (state[0] + state[1] + state[3]++) >>> 0;
  state[0] = state[1] ^ (state[1] >>> 9);
  state[1] = state[2] + (state[2] << 3);
  state[2] = ((state[2] << 21) | (state[2] >>> 11)) + sum;
  return sum;
}

Math.random = function random() {
  return ((next() >>> 5) * 2 ** 26 + (next() >>> 6)) / 2 ** 53;
};

/** Node's own function still checks the arguments and makes the result, which `redraw` then replaces. */
function replace(owner, name, redraw) {
  const original = owner[name];
  const replaced = function (...given) {
    const done = given.at(-1);
    if (typeof done !== "function") return redraw(original.apply(this, given), ...given);
    const before = given.slice(0, -1);
    return original.call(this, ...before, (error, result) => done(error, error ? result : redraw(result, ...before)));
  };
  owner[name] = Object.defineProperty(replaced, "name", { value: name });
}

function part(target, offset = 0, size = undefined) {
  const { buffer = target, byteOffset = 0, BYTES_PER_ELEMENT: unit = 1 } = target;
  const length = size === undefined ? target.byteLength - offset * unit : size * unit;
  fill(new Uint8Array(buffer, byteOffset + offset * unit, length));
  return target;
}

function uuid() {
  const bytes = fill(Buffer.alloc(16));
  bytes[6] = (bytes[6] & 0x0f) | 0x40;
  bytes[8] = (bytes[8] & 0x3f) | 0x80;
  return bytes.toString("hex").replace(/(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
}

function integer(_, first, second) {
  const [least, range] = second === undefined ? [0, first] : [first, second - first];
  for (;;) {
    const drawn = fill(Buffer.alloc(6)).readUIntBE(0, 6);
    if (drawn < 2 ** 48 - (2 ** 48 % range)) return least + (drawn % range);
  }
}

const web = Object.getPrototypeOf(crypto.webcrypto);
replace(crypto, "randomBytes", (bytes) => fill(bytes));
replace(crypto, "randomInt", integer);
for (const name of ["randomFill", "randomFillSync"]) replace(crypto, name, (_, ...where) => part(...where));
for (const owner of [crypto, web]) replace(owner, "randomUUID", uuid);
replace(web, "getRandomValues", (view) => part(view));
syncBuiltinESMExports();

module.exports = { reseed: () => fill(state) };
module.exports.reseed();
