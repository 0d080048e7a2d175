// Templates, their builds, and a build's log.

import { call, page, path } from './api.js'
import { ago, bytes, h, poll, table, update } from './page.js'

function row(one) {
  return h('tr', {},
    h('td', { class: 'text' }, h('a', { href: path`#build?template=${one.templateID}` }, one.names[0])),
    h('td', { class: one.buildStatus }, one.buildStatus),
    h('td', {}, `${one.cpuCount} CPU, ${bytes(one.memoryMB * 2 ** 20)}`),
    h('td', {}, String(one.buildCount)),
    h('td', {}, ago(one.updatedAt)),
    h('td', { class: 'text' }, one.tags.join(' ')))
}

export function showBuilds(root, signal, { after }) {
  const list = h('div', { class: 'card' }), pager = h('div', { class: 'bar' })
  root.append(list, pager)
  poll(signal, async () => {
    const { items, next } = await page('/v2/templates', { nextToken: after })
    update(list, table(['Template', 'Status', 'Size', 'Builds', 'Changed', 'Tags'], items.map(row), 'There is no template.'))
    update(pager, ...next ? [h('a', { href: path`#builds?after=${next}` }, 'Older')] : [])
  })
}

// Without a build, it follows the one that is newest now.
export function showBuild(root, signal, { template, build }) {
  const choice = h('div', { class: 'bar' }), log = h('pre'), outcome = h('pre')
  root.append(choice, h('div', { class: 'card' }, log, outcome))
  let isOver = false
  poll(signal, async () => {
    if (isOver) return
    const { names, builds } = await call('GET', path`/v2/templates/${template}`)
    build ??= builds[0].buildID
    const option = (one) => h('option', { value: one.buildID, selected: one.buildID === build }, `${new Date(one.createdAt).toLocaleString()}: ${one.status}`)
    const onchange = ({ target }) => { location.hash = path`#build?template=${template}&build=${target.value}` }
    update(choice, h('h2', {}, names[0]), h('select', { 'aria-label': 'Build', onchange }, builds.map(option)))
    while (!signal.aborted) {
      const { status, reason, logEntries } = await call('GET', path`/templates/${template}/builds/${build}/status?logsOffset=${log.childElementCount}`)
      log.append(...logEntries.map(({ timestamp, level, message }) =>
        h('div', { class: level }, h('span', { class: 'note' }, `${new Date(timestamp).toLocaleTimeString()}  `), message)))
      if (logEntries.length) continue
      outcome.className = status
      outcome.textContent = reason ? `${status}: ${reason.message}` : status
      isOver = ['ready', 'error'].includes(status) && builds.some((one) => one.buildID === build && one.status === status)
      break
    }
  })
}
