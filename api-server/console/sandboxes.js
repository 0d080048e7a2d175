// The list of sandboxes, with filters and actions, and a sandbox's log.

import { call, page, path } from './api.js'
import { loads } from './load.js'
import { ago, bytes, h, poll, report, span, table, update } from './page.js'

// Of a sandbox that is forked here.
const TIMEOUT_SECONDS = 900

async function fork(id) {
  const [{ error }] = await call('POST', path`/sandboxes/${id}/fork`, { timeout: TIMEOUT_SECONDS })
  if (error) throw new Error(error.message)
}

const ACTIONS = {
  Pause: (id) => call('POST', path`/sandboxes/${id}/pause`, {}),
  Resume: (id) => call('POST', path`/sandboxes/${id}/resume`, {}),
  Snapshot: async (id) => {
    await call('POST', path`/sandboxes/${id}/snapshots`, {})
    location.hash = path`#tree?id=${id}`
  },
  Fork: fork,
  Kill: async (id) => confirm(`Kill ${id}? That cannot be undone.`) && call('DELETE', path`/sandboxes/${id}`),
}

const pairs = (fields) => Object.entries(fields).map((pair) => pair.join('=')).join('\n')

// The API wants each side encoded twice.
function metadataFilter(text) {
  const encode = (side) => encodeURIComponent(encodeURIComponent(side))
  const pair = (words) => words.trim().split(/=(.*)/s, 2).map(encode).join('=')
  return text.split('&').map(pair).filter(Boolean).join('&')
}

function row(one, button) {
  const id = one.sandboxID, isPaused = one.state === 'paused', load = isPaused ? null : loads.get(id)
  const state = load?.held ? 'held' : one.state, end = isPaused ? one.expiresAt : one.endAt
  const open = (name, view) => h('button', { 'data-key': id, onclick: () => { location.hash = path`#${view}?id=${id}` } }, name)
  return h('tr', {},
    h('td', {}, h('a', { class: 'id', href: path`#tree?id=${id}` }, id)),
    h('td', { class: 'text' }, one.alias),
    h('td', { class: state }, state),
    h('td', {}, load?.cpu == null ? '' : `${Math.round(100 * load.cpu)}%`),
    h('td', {}, load ? bytes(load.privateBytes) : ''),
    h('td', {}, ago(one.startedAt)),
    h('td', {}, end ? span(Date.parse(end) - Date.now()) : 'never'),
    h('td', { class: 'text' }, pairs(one.metadata)),
    h('td', { class: 'actions' }, !isPaused && open('Terminal', 'terminal'), open('Log', 'log'),
      [isPaused ? 'Resume' : 'Pause', 'Snapshot', 'Fork', 'Kill'].map((name) => button(name, id))))
}

const failedRow = (one) => h('tr', {},
  h('td', { class: 'id' }, one.sandboxID),
  h('td', { class: 'text' }, one.templateID),
  h('td', {}, ago(one.failedAt)),
  h('td', { class: 'text' }, pairs(one.metadata)),
  h('td', { class: 'text failed' }, one.cause))

export function showSandboxes(root, signal, given) {
  const states = ['', 'running', 'paused', 'failed'].map((value) => h('option', { value, selected: value === given.state }, value || 'running or paused'))
  const filters = h('form', { class: 'bar' },
    h('label', {}, 'State ', h('select', { name: 'state' }, states)),
    h('label', {}, 'Template ', h('input', { name: 'template', value: given.template })),
    h('label', {}, 'Metadata ', h('input', { name: 'metadata', value: given.metadata, placeholder: 'run=42 & task=7' })))
  const list = h('div', { class: 'card' }), pager = h('div', { class: 'bar' }), busy = new Set()
  // The token of each page so far.
  let tokens = [null], next = null
  root.append(filters, list, pager)

  const button = (name, id) => h('button', { 'data-key': `${name} ${id}`, disabled: busy.has(id), onclick: () => act(name, id) }, name)
  const turn = (name, isPossible, change) => h('button', { disabled: !isPossible, onclick: () => { change(); refresh() } }, name)
  const refresh = poll(signal, async () => {
    const { state, template, metadata } = Object.fromEntries(new FormData(filters))
    const common = { metadata: metadataFilter(metadata), nextToken: tokens.at(-1) }, isFailed = state === 'failed'
    filters.elements.template.disabled = isFailed
    const found = await (isFailed ? page('/sandboxes/failed', common) : page('/v2/sandboxes', { ...common, state, template }))
    next = found.next
    update(list, isFailed
      ? table(['ID', 'Template', 'Ago', 'Metadata', 'Cause'], found.items.map(failedRow), 'No such sandbox has failed.')
      : table(['ID', 'Template', 'State', 'CPU', 'Memory', 'Age', 'Ends in', 'Metadata', ''], found.items.map((one) => row(one, button)), 'No sandbox matches.'))
    pager.hidden = tokens.length === 1 && !next
    update(pager, turn('Newer', tokens.length > 1, () => tokens.length > 1 && tokens.pop()),
      turn('Older', next, () => next !== tokens.at(-1) && tokens.push(next)))
  })

  async function act(name, id) {
    if (busy.has(id)) return
    busy.add(id)
    refresh()
    report('action', await ACTIONS[name](id).then(() => null, (error) => error))
    busy.delete(id)
    refresh()
  }

  filters.addEventListener('submit', (event) => event.preventDefault())
  filters.addEventListener('change', () => {
    history.replaceState(null, '', `#sandboxes?${new URLSearchParams(new FormData(filters))}`)
    tokens = [null]
    refresh()
  })
}

// It is read once, as asking a guest keeps it from counting as idle.
export async function showLog(root, _, { id }) {
  const list = h('div', { class: 'card' })
  root.append(h('div', { class: 'bar' }, h('h2', {}, `Log of ${id}, newest first`)), list)
  const line = ({ timestamp, level, message, fields }) => h('tr', {},
    h('td', {}, new Date(timestamp).toLocaleString()), h('td', { class: `text ${level}` }, message), h('td', { class: 'text id' }, pairs(fields)))
  try {
    const { logs } = await call('GET', path`/v2/sandboxes/${id}/logs?direction=backward`)
    list.append(table(['Time', 'Event', 'Details'], logs.map(line), 'It is empty.'))
  } catch (error) {
    report('action', error)
  }
}
