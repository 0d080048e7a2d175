// Turns a cell into scripts that Node can run, with every line where it was.
//
// The cell becomes the body of an async function, so it may await. What it declares at its top level becomes a property
// of the global object, so it outlives the cell and a later cell may declare it again.
"use strict";

const { execFileSync } = require("node:child_process");
// Every build of Node carries this parser for its own REPL.
const acorn = require("internal/deps/acorn/acorn/dist/acorn");

const GRAMMAR = {
  ecmaVersion: "latest",
  allowAwaitOutsideFunction: true,
  allowImportExportEverywhere: true,
  allowHashBang: true,
  preserveParens: true,
};
const OWN_SCOPE = /Function|StaticBlock|PropertyDefinition/;
const WHOLE = { ImportDefaultSpecifier: "default", ImportNamespaceSpecifier: null };
// As they were at the start: a cell may change them.
const { PATH } = process.env;
const TARGET = `--target=node${process.versions.node}`;

/** An import that its cell does not use is kept, since a later cell may. */
function stripTypes(code) {
  const settings = '--tsconfig-raw={"compilerOptions":{"verbatimModuleSyntax":true}}';
  const options = ["--loader=ts", "--log-level=error", "--color=false", TARGET];
  try {
    return execFileSync("esbuild", [...options, settings, "--sourcefile=cell.ts"], {
      input: code,
      env: { PATH },
      encoding: "utf8",
      stdio: "pipe",
      maxBuffer: Infinity,
    });
  } catch (error) {
    throw error.status ? new SyntaxError(error.stderr.trim()) : error;
  }
}

/** As at Node's prompt, a cell that is one pair of braces is an object if it can be. */
function parse(code) {
  if (/^\s*\{/.test(code) && /\}\s*$/.test(code)) {
    try {
      return [`(${code})`, acorn.parse(`(${code})`, GRAMMAR)];
    } catch {}
  }
  return [code, acorn.parse(code, GRAMMAR)];
}

function boundNames(pattern) {
  if (pattern === null) return [];
  if (pattern.type === "Identifier") return [pattern.name];
  const parts = pattern.properties ?? pattern.elements ?? [pattern.value ?? pattern.left ?? pattern.argument];
  return parts.flatMap(boundNames);
}

const blank = (text) => text.replace(/[^\n]/g, " ");
const children = (node) => Object.values(node).flatMap((value) => [value].flat().filter((child) => child?.type));

class Compiler {
  names = [];
  imports = [];
  functions = [];

  constructor(code) {
    this.code = code;
  }

  /** The node's text from `start` on, with its children rewritten. */
  copy(node, top, start = node.start) {
    let [text, at] = ["", start];
    for (const child of children(node).sort((a, b) => a.start - b.start || b.end - a.end)) {
      // A shorthand property has two children in one place.
      if (child.start < at) continue;
      text += this.code.slice(at, child.start) + this.rewrite(child, node, top && !OWN_SCOPE.test(node.type));
      at = child.end;
    }
    return text + this.code.slice(at, node.end);
  }

  /** `top` is whether the node is outside every function. */
  rewrite(node, parent, top) {
    if (node.type === "ImportExpression") return `$aenv.load${this.copy(node, top, node.start + "import".length)}`;
    if (top && node.type === "AwaitExpression") {
      return `await $aenv.watch(${this.copy(node, top, node.start + "await".length)})`;
    }
    if (top && node.type === "VariableDeclaration" && node.kind === "var") {
      return this.assignments(node, [parent.init, parent.left].includes(node));
    }
    return this.copy(node, top);
  }

  assignments(node, inLoopHead) {
    let [text, at] = ["", node.start + node.kind.length];
    for (const declarator of node.declarations) {
      this.names.push(...boundNames(declarator.id));
      const reset = declarator.init || node.kind === "var" ? "" : " = void 0";
      text += this.code.slice(at, declarator.start) + this.copy(declarator, true) + reset;
      at = declarator.end;
    }
    return inLoopHead ? text : `void (${text});${blank(this.code.slice(at, node.end))}`;
  }

  statement(node, isLast) {
    const gap = (end = node.end) => `;${blank(this.code.slice(node.start + 1, end))}`;
    if (node.type === "ImportDeclaration") {
      const wanted = ({ type, imported }) => (imported ? (imported.name ?? imported.value) : WHOLE[type]);
      const bindings = node.specifiers.map((specifier) => [specifier.local.name, wanted(specifier)]);
      const attributes = (node.attributes ?? []).map(({ key, value }) => [key.name ?? key.value, value.value]);
      this.names.push(...bindings.map(([name]) => name));
      this.imports.push({ source: node.source.value, bindings, attributes: Object.fromEntries(attributes) });
      return gap();
    }
    if (node.type.startsWith("Export") && !node.source) {
      const inner = node.declaration;
      if (!inner) return gap();
      const isDeclaration = inner.id || inner.declarations;
      const text = isDeclaration ? this.statement(inner, false) : `(${this.rewrite(inner, node, true)});`;
      return gap(inner.start) + text + blank(this.code.slice(inner.end, node.end));
    }
    if (node.type === "VariableDeclaration" && !node.kind.includes("using")) return this.assignments(node, false);
    if (node.type === "ClassDeclaration") {
      this.names.push(node.id.name);
      return `;${node.id.name} = ${this.copy(node, true)};`;
    }
    if (node.type === "FunctionDeclaration") {
      this.names.push(node.id.name);
      this.functions.push({ ...node, text: this.copy(node, true) });
      return gap();
    }
    if (node.type === "ExpressionStatement" && isLast) {
      return `;return (${this.rewrite(node.expression, node, true)});`;
    }
    return this.copy(node, true);
  }
}

/**
 * Returns the `names` to declare, the `imports` to load, a script of the `functions`, which are hoisted, and a script
 * whose value is the `body`. A binding is a local name and the export that it takes, or null for the whole module.
 */
function compile(cell, typed) {
  const [code, program] = parse((typed ? stripTypes(cell) : cell).replace(/^#!/, "//"));
  const compiler = new Compiler(code);
  const last = program.body.findLast((node) => node.type !== "EmptyStatement");
  let [body, at] = ["", 0];
  for (const node of program.body) {
    body += code.slice(at, node.start) + compiler.statement(node, node === last);
    at = node.end;
  }
  let functions = program.body.some((node) => node.directive === "use strict") ? '"use strict";' : "";
  at = 0;
  for (const node of compiler.functions) {
    functions += blank(code.slice(at, node.start)) + node.text;
    at = node.end;
  }
  return { names: compiler.names, imports: compiler.imports, functions, body: `(async () => {${body}\n})` };
}

module.exports = { compile };
