// What a program's output does to the screen: the part of xterm that shells, pagers and editors use. Other sequences are
// skipped, among them all that set titles, make links or reach the clipboard.

import { clamp, PLAIN } from './screen.js'

const SEQUENCE = /\x1b(?:\[([0-?]*)([ -/]*)([@-~])|[\]PX^_][^\x07\x1b]*(?:\x07|\x1b\\)|([ -/]+[0-~]|[0-OQ-WYZ\\`-~]))/y
const UNFINISHED = /\x1b(?:\[[0-?]*[ -/]*|[\]PX^_][^\x07\x1b]*\x1b?|[ -/]*)$/y
const LONGEST = 4096, TAB = 8
const COLORS = '#101216 #e06c75 #98c379 #e5c07b #61afef #c678dd #56b6c2 #dcdfe4 #6b7280 #ff8b94 #b5e890 #ffd98e #8cc8ff #e0a3f5 #7fdbe6 #ffffff'.split(' ')
const LINE_DRAWING = { j: '┘', k: '┐', l: '┌', m: '└', n: '┼', q: '─', t: '├', u: '┤', v: '┴', w: '┬', x: '│' }
const LOOKS = {
  1: { weight: 'bold' }, 3: { slant: 'italic' }, 4: { line: 'underline' }, 7: { inverse: true },
  22: { weight: null }, 23: { slant: null }, 24: { line: null }, 27: { inverse: false }, 39: { color: null }, 49: { background: null },
}

function palette(number) {
  if (number < 16) return COLORS[number]
  const cube = (step) => [0, 95, 135, 175, 215, 255][Math.floor((number - 16) / step) % 6]
  return `rgb(${number < 232 ? [36, 6, 1].map(cube) : Array(3).fill(8 + 10 * (number - 232))})`
}

function restyled(style, codes) {
  while (codes.length) {
    const code = codes.shift(), tens = Math.floor(code / 10), unit = code % 10
    const part = { 3: 'color', 9: 'color', 4: 'background', 10: 'background' }[tens]
    if (code === 0) style = PLAIN
    else if (code in LOOKS) style = { ...style, ...LOOKS[code] }
    else if (part && unit === 8) style = { ...style, [part]: codes.shift() === 5 ? palette(codes.shift()) : `rgb(${codes.splice(0, 3)})` }
    else if (part) style = { ...style, [part]: COLORS[unit + (tens > 4 ? 8 : 0)] }
  }
  return style
}

export class Escapes {
  unfinished = ''
  saved = { x: 0, y: 0, style: PLAIN }
  drawsLines = false
  last = ' '

  constructor(screen, answer) {
    Object.assign(this, { screen, answer })
  }

  write(output) {
    const text = this.unfinished + output
    this.unfinished = ''
    for (let at = 0; at < text.length;) {
      const character = String.fromCodePoint(text.codePointAt(at))
      SEQUENCE.lastIndex = UNFINISHED.lastIndex = at
      const found = character === '\x1b' && SEQUENCE.exec(text)
      if (found) {
        const [, parameters, between, final, short] = found
        if (short) this.short(short)
        else if (final && !between) this.command(parameters, final)
      } else if (character === '\x1b' && text.length - at < LONGEST && UNFINISHED.test(text)) {
        this.unfinished = text.slice(at)
        break
      } else {
        this.character(character)
      }
      at += (found?.[0] ?? character).length
    }
    this.screen.draw()
  }

  character(character) {
    const { screen } = this, { x, y } = screen
    if (character === '\r') screen.x = 0
    else if ('\n\v\f'.includes(character)) screen.lineFeed()
    else if (character === '\b') screen.move(Math.min(x, screen.columns - 1) - 1, y)
    else if (character === '\t') screen.move(x + TAB - x % TAB, y)
    else if (!/\p{Cc}/u.test(character)) screen.print(this.last = (this.drawsLines && LINE_DRAWING[character]) || character)
  }

  short(name) {
    const { screen } = this, { x, y, style } = screen
    switch (name) {
      case '7': this.saved = { x, y, style }; break
      case '8': screen.move(this.saved.x, this.saved.y); screen.style = this.saved.style; break
      case 'E': screen.x = 0; screen.lineFeed(); break
      case 'D': screen.lineFeed(); break
      case 'M': if (y === screen.top) screen.scroll(y, -1); else screen.move(x, y - 1); break
      case 'c': screen.reset(); break
      case '(0': case '(B': this.drawsLines = name === '(0'
    }
  }

  command(parameters, final) {
    const { screen } = this, { columns, lines, top, y } = screen, x = Math.min(screen.x, columns - 1)
    const codes = parameters.replace(/^\?/, '').split(/[;:]/).map(Number), [first, second] = codes, count = Math.min(first || 1, LONGEST)
    if (codes.some(Number.isNaN)) return
    if (parameters.startsWith('?')) return 'hl'.includes(final) && codes.forEach((mode) => this.mode(mode, final === 'h'))
    const erase = (from, to) => screen.splice(from, to - from, to - from)
    const eraseLine = () => erase(first ? 0 : x, first === 1 ? x + 1 : columns)
    switch (final) {
      case 'A': return screen.move(x, y - count)
      case 'B': return screen.move(x, y + count)
      case 'C': return screen.move(x + count, y)
      case 'D': return screen.move(x - count, y)
      case 'E': return screen.move(0, y + count)
      case 'F': return screen.move(0, y - count)
      case 'G': return screen.move(count - 1, y)
      case 'd': return screen.move(x, count - 1)
      case 'H': case 'f': return screen.move((second || 1) - 1, count - 1)
      case 'K': return eraseLine()
      case 'J':
        if (first > 2) return
        screen.lines = lines.map((line, row) => (first === 2 || (first ? row < y : row > y) ? screen.blanks(columns) : line))
        return eraseLine()
      case 'X': return erase(x, x + count)
      case 'P': return screen.splice(x, count, 0)
      case '@': return screen.splice(x, 0, count)
      case 'L': case 'M': return y >= top && screen.scroll(y, final === 'M' ? count : -count)
      case 'S': case 'T': return screen.scroll(top, final === 'S' ? count : -count)
      case 'b': return Array(Math.min(count, columns)).fill(this.last).forEach((character) => screen.print(character))
      case 'm': screen.style = restyled(screen.style, codes); return
      case 'r':
        screen.bottom = clamp((second || lines.length) - 1, 0, lines.length - 1)
        screen.top = Math.min(count - 1, screen.bottom)
        return screen.move(0, 0)
      case 's': return this.short('7')
      case 'u': return this.short('8')
      case 'n': return first === 6 && this.answer(`\x1b[${y + 1};${x + 1}R`)
      case 'c': return this.answer('\x1b[?1;2c')
    }
  }

  mode(mode, isOn) {
    if (mode === 1049) this.short(isOn ? '7' : '8')
    if ([47, 1047, 1049].includes(mode)) this.screen.useOtherScreen(isOn)
    if (mode < LONGEST) this.screen.modes[isOn ? 'add' : 'delete'](mode)
  }
}
