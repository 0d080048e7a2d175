// Does one piece of work through the TypeScript SDKs for the benchmark, and prints its seconds without Node.js's start.
// Usage: timed.ts SANDBOX WORK ARGUMENT

import { readdir, readFile } from 'node:fs/promises'
import { join } from 'node:path'

import { Sandbox } from '@e2b/code-interpreter'

const [id, name, argument] = process.argv.slice(2)
const sandbox = await Sandbox.connect(id)
const options = { timeoutMs: 0, requestTimeoutMs: 0 }
const work: Record<string, () => Promise<unknown>> = {
  run: () => sandbox.commands.run(argument, options),
  cell: () => sandbox.runCode(argument, options),
  list: () => sandbox.files.list(argument, options),
  download: () => sandbox.files.read(argument, { format: 'bytes', ...options }),
  upload: async () => sandbox.files.write('uploaded', new Blob([await readFile(argument)]), options),
  uploadFolder: async () => {
    const read = async (file: string) => ({ path: `folder/${file}`, data: await readFile(join(argument, file), 'utf8') })
    return sandbox.files.writeFiles(await Promise.all((await readdir(argument)).map(read)), options)
  },
}

// The first request loads the SDK's code and opens its connection.
await sandbox.commands.run(':')
const began = performance.now()
await work[name]()
console.log((performance.now() - began) / 1000)
