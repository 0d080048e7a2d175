// Drives a running node through E2B's unmodified TypeScript SDKs.

import assert from 'node:assert/strict'
import { randomUUID } from 'node:crypto'
import { mkdtemp, rm, writeFile } from 'node:fs/promises'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { after, before, test } from 'node:test'
import { setTimeout as sleep } from 'node:timers/promises'

import { Sandbox as Interpreter } from '@e2b/code-interpreter'
import { CommandExitError, FileNotFoundError, Sandbox, Template, TimeoutError, waitForPort } from 'e2b'

// With either URL unset, the SDKs would talk to E2B's cloud.
for (const name of ['E2B_API_URL', 'E2B_SANDBOX_URL']) {
  const url = process.env[name] ?? ''
  if (!URL.canParse(url) || !/^(localhost|127(\.\d+){3}|\[::1\])$/.test(new URL(url).hostname)) {
    throw new Error(`set ${name} to a node on this machine, such as http://127.0.0.1:8000`)
  }
}

// The same guest may run natively or under nested emulation, so these only catch a hang.
const PATIENCE_MS = 180_000
const LIFE_MS = 1_800_000

async function waitUntil(condition: () => boolean): Promise<void> {
  const deadline = Date.now() + PATIENCE_MS
  while (!condition()) {
    assert.ok(Date.now() < deadline, `still false: ${condition}`)
    await sleep(50)
  }
}

const run = randomUUID()
let sbx: Sandbox

before(async () => {
  sbx = await Sandbox.create({ timeoutMs: LIFE_MS, metadata: { run }, requestTimeoutMs: PATIENCE_MS })
})
after(() => sbx?.kill())

test('the interpreter runs the README example, and reports errors', async (t) => {
  const interpreter = await Interpreter.create({ timeoutMs: LIFE_MS, requestTimeoutMs: PATIENCE_MS })
  t.after(() => interpreter.kill())
  const options = { timeoutMs: PATIENCE_MS }
  assert.equal((await interpreter.runCode('import numpy as np; int(np.arange(10).sum())', options)).text, '45')

  const failed = await interpreter.runCode("print('😀' * 50000); 1 / 0", options)
  assert.deepEqual(failed.logs.stdout, ['😀'.repeat(50000) + '\n'])
  assert.equal(failed.error?.name, 'ZeroDivisionError')
})

test('uname names the kernel', async () => {
  const { stdout } = await sbx.commands.run('uname -r')
  assert.match(stdout, /^\d+\.\d+/)
  assert.equal(stdout, await sbx.files.read('/proc/sys/kernel/osrelease'))
})

test('a failed command gives its streams and exit code', async () => {
  const error = await sbx.commands.run('echo $X; echo err >&2; exit 3', { envs: { X: 'out' } }).catch((e) => e)
  assert.ok(error instanceof CommandExitError)
  assert.deepEqual([error.stdout, error.stderr, error.exitCode], ['out\n', 'err\n', 3])
})

test('a background command takes input after a reconnect', async () => {
  const first = await sbx.commands.run('tr a-z A-Z', { background: true, stdin: true, timeoutMs: 0 })
  await first.disconnect()
  const second = await sbx.commands.connect(first.pid, { timeoutMs: 0 })
  await sbx.commands.sendStdin(first.pid, 'hello')
  await sbx.commands.closeStdin(first.pid)
  assert.equal((await second.wait()).stdout, 'HELLO')
})

test('a command that overruns times out', async () => {
  await assert.rejects(sbx.commands.run('sleep 1000', { timeoutMs: 5000 }), TimeoutError)
})

test('files keep their names and bytes', async () => {
  const names = ['a "b".txt', 'back\\slash', 'ü']
  await sbx.files.write(names.map((name) => ({ path: `js/${name}`, data: name })))
  const listed = await sbx.files.list('js')
  assert.deepEqual(listed.map((entry) => entry.name), names)
  assert.deepEqual(await Promise.all(listed.map((entry) => sbx.files.read(entry.path))), names)

  const bytes = Uint8Array.from({ length: 3_000_000 }, (_, index) => index % 251)
  await sbx.files.write('js/big', bytes.buffer, { gzip: true })
  assert.equal(Buffer.compare(await sbx.files.read('js/big', { format: 'bytes' }), bytes), 0)

  await sbx.files.remove('js')
  await assert.rejects(sbx.files.read('js/big'), FileNotFoundError)
})

test('a watch streams events', async () => {
  await sbx.files.makeDir('watched/sub')
  const seen: string[] = []
  const watch = await sbx.files.watchDir('watched', ({ type, name }) => void seen.push(`${type} ${name}`), {
    recursive: true,
    timeoutMs: 0,
  })
  await sbx.files.write('watched/sub/f', 'x')
  await waitUntil(() => seen.length >= 3)
  await watch.stop()
  assert.deepEqual(seen, ['create sub/f', 'chmod sub/f', 'write sub/f'])
})

test('a terminal has its size and ends with its shell', async () => {
  const shown: Uint8Array[] = []
  const terminal = await sbx.pty.create({ cols: 100, rows: 30, timeoutMs: 0, onData: (data) => void shown.push(data) })
  await sbx.pty.sendInput(terminal.pid, Buffer.from('echo "<$(stty size)>"; exit 0\n'))
  assert.equal((await terminal.wait()).exitCode, 0)
  assert.match(Buffer.concat(shown).toString(), /<30 100>/)
})

test('a pause keeps a process and its input', async () => {
  const command = await sbx.commands.run('tr a-z A-Z', { background: true, stdin: true, timeoutMs: 0 })
  await sbx.commands.sendStdin(command.pid, 'before ')
  await command.disconnect()
  assert.deepEqual([await sbx.pause(), await sbx.pause()], [true, false])
  assert.equal((await sbx.getInfo()).state, 'paused')

  await sbx.connect({ timeoutMs: LIFE_MS, requestTimeoutMs: PATIENCE_MS })
  const resumed = await sbx.commands.connect(command.pid, { timeoutMs: 0 })
  await sbx.commands.sendStdin(command.pid, 'after')
  await sbx.commands.closeStdin(command.pid)
  assert.equal((await resumed.wait()).stdout, 'BEFORE AFTER')
})

test('a fork starts as its parent and goes its own way', async (t) => {
  await sbx.files.write('forked', 'parent')
  const [child] = await sbx.fork({ timeoutMs: LIFE_MS, requestTimeoutMs: PATIENCE_MS })
  if (child instanceof Error) throw child
  t.after(() => child.kill())
  const { stdout } = await child.commands.run('cat forked; echo " $E2B_SANDBOX_ID"; echo child > forked')
  assert.equal(stdout, `parent ${child.sandboxId}\n`)
  assert.equal(await sbx.files.read('forked'), 'parent')
})

test('a snapshot is listed, started by its name and deleted', async (t) => {
  const name = `js/${run}`
  await sbx.files.write('captured', 'before')
  const snapshot = await sbx.createSnapshot({ name })
  t.after(() => Sandbox.deleteSnapshot(snapshot.snapshotId))
  await sbx.files.write('captured', 'after')
  assert.deepEqual(await sbx.listSnapshots().nextItems(), [{ snapshotId: snapshot.snapshotId, names: [name] }])

  const copy = await Sandbox.create(name, { requestTimeoutMs: PATIENCE_MS })
  t.after(() => copy.kill())
  assert.deepEqual([await Sandbox.deleteSnapshot(name), await Sandbox.deleteSnapshot(name)], [true, false])
  assert.equal(await copy.files.read('captured'), 'before')
})

const machineOnly = { skip: process.env.AENV_SKIP_MACHINE_ONLY && 'the same on every VMM' }

test('a template is built on the default image, and its server is running', machineOnly, async (t) => {
  const name = `js-${run}`
  const context = await mkdtemp(join(tmpdir(), 'context-'))
  t.after(() => rm(context, { recursive: true }))
  await writeFile(join(context, 'page.txt'), run)
  const template = Template({ fileContextPath: context })
    .fromBaseImage()
    .setWorkdir('/home/user/site')
    .copy('page.txt', './')
    .setEnvs({ GREETING: 'hello' })
    .runCmd('echo "$GREETING from $(whoami)" | tee built')
    .setStartCmd('python3 -m http.server 8080', waitForPort(8080))
  const log: string[] = []
  t.after(() => Sandbox.deleteSnapshot(name))
  await Template.build(template, name, { onBuildLogs: ({ message }) => void log.push(message) })
  assert.ok(log.includes('hello from user'), log.join('\n'))
  assert.equal(await Template.exists(name), true)

  const built = await Sandbox.create(name, { requestTimeoutMs: PATIENCE_MS })
  t.after(() => built.kill())
  const { stdout } = await built.commands.run('cat built; curl -s 127.0.0.1:8080/page.txt')
  assert.equal(stdout, `hello from user\n${run}`)
})

test("a command's error says whether its sandbox was paused or killed", async (t) => {
  const sandbox = await Sandbox.create({ timeoutMs: LIFE_MS, requestTimeoutMs: PATIENCE_MS })
  t.after(() => sandbox.kill())
  for (const [cut, words] of [
    [() => sandbox.pause(), /was paused.*command lives on/],
    [() => sandbox.kill(), /a client killed it.*sandbox was killed or reached its end of life/],
  ] as const) {
    await sandbox.connect()
    const command = await sandbox.commands.run('sleep 1000', { background: true, timeoutMs: 0 })
    await cut()
    await assert.rejects(command.wait(), (error) => error instanceof TimeoutError && words.test(error.message))
  }
})

test('a sandbox is listed, reconnected, given longer and killed', async () => {
  const listed = async () => (await Sandbox.list({ query: { metadata: { run } } }).nextItems()).map((s) => s.sandboxId)
  assert.deepEqual(await listed(), [sbx.sandboxId])

  await sbx.files.write('mark', run)
  const again = await Sandbox.connect(sbx.sandboxId)
  assert.equal(await again.files.read('mark'), run)

  const { endAt } = await again.getInfo()
  await again.setTimeout(2 * LIFE_MS)
  assert.ok((await again.getInfo()).endAt > endAt)

  assert.equal(await Sandbox.kill(sbx.sandboxId), true)
  assert.equal(await sbx.isRunning(), false)
  assert.deepEqual(await listed(), [])
})
