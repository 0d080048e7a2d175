// Templates, snapshots, forks and sandboxes as a picture: one row each, in lanes as in a commit graph.

import { call, path } from './api.js'
import { bytes, h, poll, svg, update } from './page.js'

const ROW = 28, LANE = 22, LABEL = 900
const MOST = 2000

// Entries come depth first. A last child stays in its parent's lane, so a long chain is a straight line.
function place(entries) {
  const lastChild = new Map(entries.map((entry) => [entry.parentID, entry])), placed = new Map()
  entries.forEach((entry, row) => {
    const parent = placed.get(entry.parentID)
    const lane = parent ? parent.lane + Number(lastChild.get(entry.parentID) !== entry) : 0
    placed.set(entry.id, { entry, parent, lane, x: LANE * (lane + 0.5), y: ROW * (row + 0.5) })
  })
  return [...placed.values()]
}

function edge({ parent, x, y }) {
  const bend = x === parent.x ? `V${y}` : `V${y - ROW / 2} Q${parent.x} ${y} ${x} ${y}`
  return svg('path', { d: `M${parent.x} ${parent.y} ${bend}` })
}

function mark({ entry, x, y }) {
  const { id, kind, state, names = [], addedBytes, deleted } = entry
  const details = [state ?? kind, deleted && 'deleted', ...names, addedBytes && `+${bytes(addedBytes)}`].filter(Boolean)
  const shape = kind === 'sandbox' ? svg('circle', { cx: x, cy: y, r: 6 }) : svg('rect', { x: x - 5, y: y - 5, width: 10, height: 10, rx: 2 })
  return svg('a', { href: path`#tree?id=${id}` }, svg('g', { class: deleted ? 'deleted' : state ?? kind }, shape,
    svg('text', { x: x + 14, y: y + 4 }, id.replace(/:default$/, ''), svg('tspan', { dx: 10 }, details.join(', ')))))
}

export function showTree(root, signal, { id }) {
  const picture = h('div', { class: 'card' }), note = h('span', { class: 'note' })
  root.append(h('div', { class: 'bar' }, h('h2', {}, id ? `Ancestors and descendants of ${id}` : 'All lineages'), note), picture)
  poll(signal, async () => {
    const entries = await call('GET', id ? path`/lineage?id=${id}` : '/lineage'), placed = place(entries).slice(0, MOST)
    note.textContent = entries.length > MOST ? `The first ${MOST} of ${entries.length}; pick one to narrow it.` : ''
    const size = { width: Math.max(0, ...placed.map(({ x }) => x)) + LABEL, height: ROW * placed.length }
    update(picture, svg('svg', { ...size, 'aria-label': 'Fork tree' }, placed.filter(({ parent }) => parent).map(edge), placed.map(mark)))
  })
}
