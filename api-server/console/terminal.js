// A shell in a sandbox, through the same calls to its agent that the SDKs make.

import { call, path, send } from './api.js'
import { Escapes } from './escapes.js'
import { h, report } from './page.js'
import { Screen } from './screen.js'

const HEADER = 5, END_OF_STREAM = 2, MAX_FRAME = 16 << 20, INPUT_CHUNK = 32 << 10
const CURSOR_KEYS = { ArrowUp: 'A', ArrowDown: 'B', ArrowRight: 'C', ArrowLeft: 'D', Home: 'H', End: 'F' }
const KEYS = {
  Enter: '\r', Backspace: '\x7f', Tab: '\t', Escape: '\x1b', Insert: '\x1b[2~', Delete: '\x1b[3~', PageUp: '\x1b[5~', PageDown: '\x1b[6~',
}

// Text comes by input events instead. Ctrl-V, and Ctrl-C with a selection, are the browser's.
function sequenceOf({ key, ctrlKey, altKey, metaKey, shiftKey, isComposing }, screen) {
  if (isComposing || metaKey || (ctrlKey && (altKey || key === 'v' || (key === 'c' && String(getSelection()))))) return null
  if (key in CURSOR_KEYS) return (ctrlKey ? '\x1b[1;5' : screen.modes.has(1) ? '\x1bO' : '\x1b[') + CURSOR_KEYS[key]
  // Shift-Tab leaves the terminal.
  if (key in KEYS) return shiftKey && key === 'Tab' ? null : KEYS[key]
  if (ctrlKey && /^[a-z[\\\] _]$/.test(key)) return String.fromCharCode(key.charCodeAt(0) & 31)
  return altKey && /^[a-z.]$/.test(key) ? `\x1b${key}` : null
}

function frame(message) {
  const body = new TextEncoder().encode(JSON.stringify(message)), head = new DataView(new ArrayBuffer(HEADER))
  head.setUint32(1, body.length)
  return new Blob([head, body])
}

async function* events(answer) {
  const reader = answer.body.getReader()
  let held = new Uint8Array()
  const take = async (length) => {
    while (held.length < length) {
      const { value, done } = await reader.read()
      if (done) throw new Error('the sandbox was paused, rolled back or killed')
      held = new Uint8Array(await new Blob([held, value]).arrayBuffer())
    }
    const taken = held.slice(0, length)
    held = held.subarray(length)
    return taken
  }
  for (;;) {
    const head = new DataView((await take(HEADER)).buffer)
    if (head.getUint32(1) > MAX_FRAME) throw new Error('the guest sent nonsense')
    const message = JSON.parse(new TextDecoder().decode(await take(head.getUint32(1))))
    if (head.getUint8(0) & END_OF_STREAM) throw new Error(message.error?.message ?? 'the guest ended the stream')
    yield message.event
  }
}

// Returns the shell's exit status.
async function converse(id, screen, signal) {
  const { envdAccessToken } = await call('GET', path`/sandboxes/${id}`)
  const headers = { 'E2b-Sandbox-Id': id, 'X-Access-Token': envdAccessToken, 'Connect-Protocol-Version': '1' }
  const post = (method, type, options) =>
    send(`/process.Process/${method}`, { method: 'POST', headers: { ...headers, 'Content-Type': type }, ...options })
  const shell = { cmd: '/bin/bash', args: ['-i', '-l'], envs: { TERM: 'xterm-256color' } }
  const output = events(await post('Start', 'application/connect+json', { body: frame({ process: shell, pty: { size: screen.fit() } }), signal }))
  const process = (await output.next()).value.start
  const tell = (method, message, options) => post(method, 'application/json', { body: JSON.stringify({ process, ...message }), ...options })

  // One request at a time, so that keys keep their order.
  let typed = [], sending = Promise.resolve()
  const flush = async () => {
    while (typed.length) await tell('SendInput', { input: { pty: btoa(String.fromCharCode(...typed.splice(0, INPUT_CHUNK))) } }, { signal })
  }
  const type = (text) => {
    typed = typed.concat(Array.from(new TextEncoder().encode(text)))
    sending = sending.then(flush).catch((error) => report('action', error))
  }
  const over = new AbortController(), listen = (target, name, listener) => target.addEventListener(name, listener, { signal: over.signal })
  listen(screen.element, 'keydown', (event) => {
    const sequence = sequenceOf(event, screen)
    if (sequence === null) return
    event.preventDefault()
    type(sequence)
  })
  for (const name of ['input', 'compositionend']) {
    listen(screen.input, name, ({ isComposing }) => {
      if (isComposing) return
      type(screen.input.value)
      screen.input.value = ''
    })
  }
  listen(screen.element, 'paste', (event) => {
    event.preventDefault()
    const text = event.clipboardData.getData('text').replace(/\r?\n/g, '\r').replaceAll('\x1b', '')
    type(screen.modes.has(2004) ? `\x1b[200~${text}\x1b[201~` : text)
  })
  listen(window, 'resize', () => tell('Update', { pty: { size: screen.fit() } }).catch((error) => report('action', error)))
  const kill = () => tell('SendSignal', { signal: 'SIGNAL_SIGKILL' }, { keepalive: true }).catch(() => {})
  listen(signal, 'abort', kill)
  listen(window, 'pagehide', kill)

  const escapes = new Escapes(screen, type), decoder = new TextDecoder()
  try {
    for await (const { data, end } of output) {
      if (end) return end.exitCode ?? 0
      if (data?.pty) escapes.write(decoder.decode(Uint8Array.from(atob(data.pty), (byte) => byte.charCodeAt(0)), { stream: true }))
    }
  } finally {
    over.abort()
  }
}

export async function showTerminal(root, signal, { id }) {
  const screen = new Screen(), status = h('span', { class: 'note', role: 'status' }, 'The shell ends when you leave. It does not extend the timeout.')
  root.append(h('div', { class: 'bar' }, h('h2', {}, `Terminal in ${id}`), status), screen.element)
  screen.input.focus()
  status.textContent = await converse(id, screen, signal).then((code) => `The shell exited with ${code}.`, (error) => `Disconnected: ${error.message}`)
}
