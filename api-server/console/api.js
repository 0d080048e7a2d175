// The node's API, called with the key of this tab.

const KEY = 'aenv-key'

export const session = {
  get key() { return sessionStorage.getItem(KEY) },
  begin: (key) => sessionStorage.setItem(KEY, key),
  end: () => sessionStorage.removeItem(KEY),
}

export class Refusal extends Error {
  constructor(status, message) {
    super(message)
    this.status = status
  }
}

// A tag for paths, so that an id stays one part of its path.
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent))

export async function send(url, options) {
  const answer = await fetch(url, { redirect: 'error', ...options }).catch((error) => {
    throw error.name === 'AbortError' ? error : new Refusal(0, 'The node does not answer.')
  })
  if (answer.ok) return answer
  const body = await answer.json().catch(() => ({}))
  throw new Refusal(answer.status, body.message ?? `The node answered ${answer.status}.`)
}

const request = (method, url, body) => send(url, { method, headers: { 'X-API-Key': session.key }, body: JSON.stringify(body) })

export async function call(method, url, body) {
  return JSON.parse(await (await request(method, url, body)).text() || 'null')
}

// Parameters that are empty are left out.
export async function page(url, parameters) {
  const answer = await request('GET', `${url}?${new URLSearchParams(Object.entries(parameters).filter(([, value]) => value))}`)
  return { items: await answer.json(), next: answer.headers.get('X-Next-Token') }
}
