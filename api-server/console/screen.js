// A terminal's grid of cells, and its picture.

import { h, update } from './page.js'

const LINE_HEIGHT = 18, PADDING = 16, SCROLLBACK = 2000, MAX_MARKS = 8
const WIDE = /[\u1100-\u115f\u2e80-\ua4cf\uac00-\ud7a3\uf900-\ufaff\uff00-\uff60\u{20000}-\u{3fffd}\p{Emoji_Presentation}]/u
const NO_WIDTH = /[\p{Mn}\p{Me}\p{Cf}]/u
export const PLAIN = Object.freeze({})
export const SHOWS_CURSOR = 25, WRAPS = 7

export const clamp = (value, least, most) => Math.max(least, Math.min(most, value))

function styled({ style, isWide, isCursor }) {
  const run = h('span', { class: [isWide && 'wide', isCursor && 'cursor'].filter(Boolean).join(' ') || null })
  const [color, background] = style.inverse ? [style.background ?? '#101216', style.color ?? '#dcdfe4'] : [style.color, style.background]
  if (!isCursor) Object.assign(run.style, { color, background, fontWeight: style.weight, fontStyle: style.slant, textDecoration: style.line })
  return run
}

function picture(cells, cursor) {
  const line = h('div')
  let last
  cells.forEach((cell, column) => {
    const own = { ...cell, isCursor: column === cursor }
    if (!last || own.style !== last.style || [own, last].some(({ isWide, isCursor }) => isWide || isCursor)) line.append(styled(own))
    line.lastChild.textContent += cell.text
    last = own
  })
  return line
}

export class Screen {
  columns = 80
  lines = []
  // The lines that the other screen hides, while a program uses that.
  hidden = null
  // Lines that have left the top and are not drawn yet.
  gone = []
  isDue = false

  constructor() {
    this.past = h('section')
    this.present = h('section')
    this.input = h('textarea', { 'aria-label': 'Terminal input', autocapitalize: 'off', spellcheck: 'false' })
    const onclick = () => String(getSelection()) || this.input.focus({ preventScroll: true })
    this.element = h('div', { class: 'screen', tabindex: -1, onclick }, this.past, this.present, this.input)
    this.reset()
  }

  reset() {
    Object.assign(this, { x: 0, y: 0, top: 0, bottom: this.lines.length - 1, style: PLAIN, modes: new Set([SHOWS_CURSOR, WRAPS]) })
    this.lines = this.blankLines(this.lines.length)
  }

  // Takes the size of its element, and returns that.
  fit() {
    const probe = this.present.appendChild(h('span', {}, '0'.repeat(100)))
    this.columns = Math.max(20, Math.floor((this.element.clientWidth - PADDING) / probe.offsetWidth * 100))
    probe.remove()
    const rows = Math.floor((this.element.clientHeight - PADDING) / LINE_HEIGHT)
    const resized = (lines) => [...lines, ...this.blankLines(rows)].slice(0, rows).map((line) => [...line, ...this.blanks(this.columns)].slice(0, this.columns))
    this.gone.push(...this.lines.splice(0, Math.max(0, this.y + 1 - rows)))
    Object.assign(this, { lines: resized(this.lines), hidden: this.hidden && resized(this.hidden), top: 0, bottom: rows - 1 })
    this.move(this.x, this.y)
    this.draw()
    return { cols: this.columns, rows }
  }

  blanks(count) {
    return Array(count).fill({ text: ' ', style: this.style.background ? { background: this.style.background } : PLAIN })
  }

  blankLines(count) {
    return Array.from({ length: count }, () => this.blanks(this.columns))
  }

  move(x, y) {
    this.x = clamp(x, 0, this.columns - 1)
    this.y = clamp(y, 0, this.lines.length - 1)
  }

  // After the last column, x stays beyond it until the next character wraps.
  print(text) {
    if (text > '~' && NO_WIDTH.test(text)) {
      const base = this.lines[this.y][this.x - 1]
      if (base?.text.length < MAX_MARKS) this.lines[this.y][this.x - 1] = { ...base, text: base.text + text }
      return
    }
    const isWide = text > '~' && WIDE.test(text), { style } = this, width = isWide ? 2 : 1
    if (this.x + width > this.columns) {
      this.x = this.modes.has(WRAPS) ? 0 : this.columns - width
      if (this.modes.has(WRAPS)) this.lineFeed()
    }
    this.lines[this.y][this.x++] = { text, style, isWide }
    if (isWide) this.lines[this.y][this.x++] = { text: '', style }
  }

  lineFeed() {
    if (this.y !== this.bottom) return this.move(this.x, this.y + 1)
    if (this.top === 0 && !this.hidden && this.gone.push(this.lines[0]) > SCROLLBACK) this.gone.shift()
    this.scroll(this.top, 1)
  }

  // Moves the lines from `from` to the bottom margin up, or down if the count is negative.
  scroll(from, count) {
    const size = clamp(Math.abs(count), 0, this.bottom + 1 - from), last = this.bottom + 1 - size
    this.lines.splice(count > 0 ? from : last, size)
    this.lines.splice(count > 0 ? last : from, 0, ...this.blankLines(size))
  }

  // Replaces so many cells of the cursor's line with so many blank ones.
  splice(from, removed, added) {
    const line = this.lines[this.y], { columns } = this
    line.splice(from, removed, ...this.blanks(Math.min(added, columns)))
    this.lines[this.y] = [...line, ...this.blanks(columns)].slice(0, columns)
  }

  useOtherScreen(isUsed) {
    if (isUsed === Boolean(this.hidden)) return
    [this.lines, this.hidden] = isUsed ? [this.blankLines(this.lines.length), this.lines] : [this.hidden, null]
  }

  draw() {
    if (this.isDue) return
    this.isDue = true
    requestAnimationFrame(() => {
      this.isDue = false
      const { element, past } = this, wasAtEnd = element.scrollHeight - element.scrollTop - element.clientHeight < LINE_HEIGHT
      past.append(...this.gone.splice(0).map((line) => picture(line)))
      while (past.childElementCount > SCROLLBACK) past.firstChild.remove()
      const cursor = (row) => row === this.y && this.modes.has(SHOWS_CURSOR) && Math.min(this.x, this.columns - 1)
      update(this.present, ...this.lines.map((line, row) => picture(line, cursor(row))))
      if (wasAtEnd) element.scrollTop = element.scrollHeight
    })
  }
}
