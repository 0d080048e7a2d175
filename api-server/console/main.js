// Signing in, and the view that the address names.

import { call, session } from './api.js'
import { showBuild, showBuilds } from './builds.js'
import { followLoad } from './load.js'
import { h, report } from './page.js'
import { showLog, showSandboxes } from './sandboxes.js'
import { showTerminal } from './terminal.js'
import { showTree } from './tree.js'

const VIEWS = new Map(Object.entries({
  sandboxes: showSandboxes, log: showLog, terminal: showTerminal, tree: showTree, builds: showBuilds, build: showBuild,
}))
const byId = (id) => document.getElementById(id)
let leaving = new AbortController()

function route() {
  leaving.abort()
  leaving = new AbortController()
  report('action')
  const root = h('div'), load = h('div', { id: 'load', 'aria-label': 'Load' })
  byId('view').replaceChildren(root)
  byId('load').replaceWith(load)
  byId('about').textContent = ''
  byId('sign-in').hidden = Boolean(session.key)
  byId('tabs').hidden = byId('sign-out').hidden = !session.key
  if (!session.key) return byId('key').focus()

  const [, name, query] = location.hash.match(/^#?([^?]*)(.*)/s)
  const view = VIEWS.has(name) ? name : 'sandboxes'
  for (const tab of byId('tabs').children) tab.ariaCurrent = tab.hash === `#${view}` ? 'page' : null
  followLoad(load, byId('about'), leaving.signal)
  VIEWS.get(view)(root, leaving.signal, Object.fromEntries(new URLSearchParams(query)))
}

byId('sign-in').addEventListener('submit', async (event) => {
  event.preventDefault()
  session.begin(byId('key').value.trim())
  try {
    await call('GET', '/v2/sandboxes?limit=1')
    byId('key').value = ''
    route()
  } catch (error) {
    session.end()
    report('action', error)
  }
})
byId('sign-out').addEventListener('click', () => {
  session.end()
  route()
})
addEventListener('hashchange', route)
route()
