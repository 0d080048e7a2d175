// The node's load and cache, as a row of cards.

import { call } from './api.js'
import { bytes, h, poll, update } from './page.js'

const MIB = 1 << 20

// By id, each running sandbox's last measure. `cpu` is the part of one CPU since the one before, if there was one.
export let loads = new Map()
let measuredAt = 0

function note(running) {
  const seconds = (performance.now() - measuredAt) / 1000
  const withCpu = (one) => {
    const before = loads.get(one.sandboxID)?.cpuSeconds
    return [one.sandboxID, { ...one, cpu: before <= one.cpuSeconds && seconds > 0.5 ? (one.cpuSeconds - before) / seconds : null }]
  }
  loads = new Map(running.map(withCpu))
  measuredAt = performance.now()
}

function card(name, figure, detail, part) {
  const meter = part != null && h('meter', { value: part, 'aria-label': name })
  return h('div', { class: 'card' }, h('small', {}, name), h('strong', {}, figure), meter, h('small', {}, detail))
}

function cards({ pool, memory, cache, store }, load) {
  const sum = (field) => [...loads.values()].reduce((total, one) => total + one[field], 0)
  const cpu = sum('cpu') / load.cpuCount, reads = cache.hits + cache.misses
  const held = memory.heldSandboxes ? `${memory.heldSandboxes} held, ` : ''
  const hits = reads ? `${Math.floor(1000 * cache.hits / reads) / 10}% hits` : 'no reads yet'
  return [
    card('Sandboxes', `${loads.size} running`, `${held}${load.paused} paused, ${pool.sandboxes + pool.shells} in pools`),
    card('CPU', `${Math.round(100 * cpu)}%`, `of ${load.cpuCount} CPUs`, cpu),
    card('Memory', bytes(sum('privateBytes')),
      `${bytes(memory.promisedMB * MIB)} promised, ${bytes(memory.availableMB * MIB)} left`, 1 - memory.availableMB / load.memoryMB),
    card('Cache', bytes(cache.usedBytes), `of ${bytes(cache.limitBytes)}, ${hits}`, cache.usedBytes / cache.limitBytes),
    card('Store', `${store.pendingRecords} to upload`, `${bytes(store.fetchedBytes)} fetched, ${bytes(store.uploadedBytes)} sent`),
  ]
}

export function followLoad(root, about, signal) {
  poll(signal, async () => {
    const [node, load] = await Promise.all([call('GET', '/node'), call('GET', '/node/load')])
    if (signal.aborted) return
    note(load.running)
    update(root, ...cards(node, load))
    const notes = [node.team && `team ${node.team}`, node.emulated && 'emulating', node.draining && 'DRAINING']
    about.textContent = [`${node.version} on ${node.vmm} and ${node.disks}`, ...notes].filter(Boolean).join(', ')
  })
}
