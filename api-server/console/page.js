// Building the page. Strings only ever become text nodes.

const REFRESH_MS = 2000

// An attribute that begins with "on" is a listener, and one that is false or missing is left out.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith('on')) node.addEventListener(name.slice(2), value)
    else if (value !== false && value != null) node.setAttribute(name, value)
  }
  for (const child of children.flat()) if (child !== false && child != null) node.append(child)
  return node
}

export const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children)
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS('http://www.w3.org/2000/svg', tag), attributes, children)

// Changes only what differs, so that a selection, the focus and a click that is under way survive a refresh.
// Elements with listeners are told apart by their data-key.
export function update(parent, ...children) {
  const shape = (node) => node.cloneNode(false)
  while (parent.childNodes.length > children.length) parent.lastChild.remove()
  children.forEach((child, index) => {
    const shown = parent.childNodes[index]
    if (!shown) parent.append(child)
    else if (shown.isEqualNode(child)) return
    else if (shape(shown).isEqualNode(shape(child))) update(shown, ...child.childNodes)
    else shown.replaceWith(child)
  })
}

export function table(columns, rows, whenEmpty) {
  if (!rows.length) return h('p', { class: 'note' }, whenEmpty)
  return h('table', {}, h('thead', {}, h('tr', {}, columns.map((name) => h('th', {}, name)))), h('tbody', {}, rows))
}

export function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10))
  return `${(count / 1024 ** power).toFixed(power ? 1 : 0)} ${['B', 'KiB', 'MiB', 'GiB', 'TiB'][power]}`
}

export function span(milliseconds) {
  const seconds = Math.max(0, milliseconds / 1000)
  const [unit, size] = [['d', 86400], ['h', 3600], ['min', 60]].find(([, size]) => seconds >= 2 * size) ?? ['s', 1]
  return `${Math.floor(seconds / size)} ${unit}`
}

export const ago = (time) => span(Date.now() - Date.parse(time))

const problems = new Map()

// Each source has one problem at a time. Without an error, it is over.
export function report(source, error) {
  if (error?.name === 'AbortError') return
  if (error) problems.set(source, error.message)
  else problems.delete(source)
  const box = document.getElementById('problem')
  box.textContent = [...new Set(problems.values())].join('\n')
  box.hidden = !problems.size
}

// Refreshes until the signal, one run at a time, and not while the tab is hidden. The result asks for a run at once.
export function poll(signal, refresh) {
  let wake, isDue
  const run = async () => {
    while (!signal.aborted) {
      isDue = false
      if (!document.hidden) report(refresh, await refresh().then(() => null, (error) => error))
      if (!isDue) await new Promise((resolve) => setTimeout(wake = resolve, REFRESH_MS))
    }
    report(refresh)
  }
  signal.addEventListener('abort', () => report(refresh))
  run()
  return () => {
    isDue = true
    wake?.()
  }
}
