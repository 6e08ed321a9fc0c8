// Draws the map, and moves the keyboard's focus about it.

import {classes, findByKey, percent, plural, rate, redraw, svg} from './dom.js';
import {OUTSIDE, byUrgency, totals} from './graph.js';
import {BOX, layOut} from './layout.js';

/** @import {Box, Link, Totals, View} from './graph.js' */
/** @import {Point} from './layout.js' */
/** @typedef {{party: string | null, link: {from: string, to: string} | null}} Selection */
/** @typedef {{pickBox: (id: string) => void, pickLink: (link: Link) => void}} Actions */

/** The map shrinks to fit this far, and beyond that scrolls, so that its text stays readable. */
const MIN_SCALE = 0.8;
/** @type {Record<string, Point>} */
const DIRECTIONS = {ArrowLeft: {x: -1, y: 0}, ArrowRight: {x: 1, y: 0}, ArrowUp: {x: 0, y: -1}, ArrowDown: {x: 0, y: 1}};

/** The box at which Tab enters the map. The arrow keys lead to the others. */
let entry = '';

/** @param {SVGSVGElement} map @param {View} view @param {Selection} selection @param {Actions} actions */
export function drawMap(map, {boxes, links}, selection, actions) {
  const layout = layOut(boxes.map((box) => box.id), links);
  if (!layout.boxes.has(entry)) entry = [...layout.boxes].sort(([, a], [, b]) => a.x - b.x || a.y - b.y)[0]?.[0] ?? '';
  const lines = links.map((link, i) => drawLink(link, layout.lines[i], selection, actions));
  const nodes = boxes.map((box) => drawBox(box, /** @type {Point} */ (layout.boxes.get(box.id)), selection, actions));
  map.setAttribute('viewBox', `0 0 ${layout.width} ${layout.height}`);
  Object.assign(map.style, {width: `${layout.width}px`, minWidth: `${layout.width * MIN_SCALE}px`, maxWidth: '100%'});
  redraw(map, [...lines, ...drawLabels(links, layout.lines), ...nodes]);
  for (const text of map.querySelectorAll('.node text')) shorten(/** @type {SVGTextElement} */ (text));
  map.onkeydown = (event) => {
    const direction = DIRECTIONS[event.key];
    if (direction === undefined) return;
    event.preventDefault();
    findByKey(map, nearest(layout.boxes, direction) ?? entry)?.focus();
  };
}

/** Cuts the middle out of a name that is wider than its box. @param {SVGTextElement} text */
function shorten(text) {
  const whole = [...text.textContent ?? ''];
  for (let kept = Math.min(whole.length - 1, 40); kept > 2 && text.getComputedTextLength() > BOX.width - 16; kept--) {
    text.textContent = `${whole.slice(0, Math.ceil(kept / 2)).join('')}…${whole.slice(-Math.floor(kept / 2)).join('')}`;
  }
}

/** The closest box to the focused one, that way. @param {Map<string, Point>} boxes @param {Point} direction */
function nearest(boxes, direction) {
  const from = boxes.get(entry) ?? {x: 0, y: 0};
  const ahead = [...boxes].map(([id, {x, y}]) => {
    const along = (x - from.x) * direction.x + (y - from.y) * direction.y;
    const aside = Math.abs((x - from.x) * direction.y) + Math.abs((y - from.y) * direction.x);
    // Up and down stay in their column, and left and right go to the next one.
    return {id, along, distance: direction.x === 0 ? along + aside * 1000 : along * 1000 + aside};
  });
  return ahead.filter((box) => box.along > 0).sort((a, b) => a.distance - b.distance)[0]?.id;
}

/** A box's name, and what it is. @param {Box} box */
function describe({id, members}) {
  if (id.endsWith('/')) return [id.slice(0, -1), plural(members.size, id === `${OUTSIDE}/` ? 'host' : 'workload')];
  const parts = id.split('/');
  if (parts.length === 3) return [parts[2], `${parts[0]} · ${parts[1]}`];
  return parts.length === 2 ? [parts[1], 'node'] : [id, 'external'];
}

/** @param {Box} box @param {Point} corner @param {Selection} selection @param {Actions} actions */
function drawBox(box, {x, y}, selection, actions) {
  const [name, kind] = describe(box);
  const served = totals(box.incoming);
  const [isGroup, isHost] = [box.id.endsWith('/'), !box.id.includes('/')];
  const isContested = served.isContested && !isGroup;
  const about = served.failures > 0 ? `${percent(served.failures / served.calls)} errors` : isContested ? 'contested address' : kind;
  const whole = `${isGroup ? name : box.id}, ${about}`;
  const node = svg('g', {
    'class': classes({node: true, group: isGroup, host: isHost, failing: served.failures > 0, contested: isContested, selected: selection.party === box.id}),
    'transform': `translate(${x} ${y})`,
    'role': 'button',
    'tabindex': box.id === entry ? 0 : -1,
    'aria-label': whole,
    'data-key': box.id,
  },
  svg('title', {}, whole),
  svg('rect', {width: BOX.width, height: BOX.height, rx: isHost ? 16 : 6}),
  svg('text', {x: 10, y: 20}, name),
  svg('text', {x: 10, y: 37, class: 'about'}, about));
  node.addEventListener('click', () => actions.pickBox(box.id));
  node.addEventListener('keydown', (event) => {
    if (event.key !== 'Enter' && event.key !== ' ') return;
    event.preventDefault();
    actions.pickBox(box.id);
  });
  node.addEventListener('focus', () => {
    node.parentElement?.querySelector('[tabindex="0"]')?.setAttribute('tabindex', '-1');
    node.setAttribute('tabindex', '0');
    entry = box.id;
  });
  return node;
}

/** @param {Link} link @param {Point[]} points @param {Selection} selection @param {Actions} actions */
function drawLink(link, points, selection, actions) {
  const own = totals(link.edges);
  const [start, end] = [points[0], points[points.length - 1]];
  const isLoop = link.from === link.to;
  const curves = points.slice(1).map(({x, y}, i) => {
    const [before, halfway] = [points[i], (points[i].x + x) / 2];
    return isLoop ? `C${before.x} ${y - 22} ${x} ${y - 22} ${x} ${y}` : `C${halfway} ${before.y} ${halfway} ${y} ${x} ${y}`;
  });
  const d = `M${start.x} ${start.y}${curves.join('')}`;
  const turn = isLoop ? 90 : end.x < start.x ? 180 : 0;
  const state = {failing: own.failures > 0, contested: own.isContested && own.failures === 0};
  const isSelected = selection.link?.from === link.from && selection.link.to === link.to;
  const isDimmed = selection.party !== null && selection.party !== link.from && selection.party !== link.to;
  const line = svg('g', {'class': classes({link: true, ...state, selected: isSelected, dimmed: isDimmed}), 'data-from': link.from, 'data-to': link.to},
    svg('title', {}, `${link.from} → ${link.to}: ${summary(own)}`),
    svg('path', {d, class: classes({line: true, ...state, plaintext: own.hasPlaintext, idle: own.calls + own.open === 0})}),
    svg('path', {d: 'M0 0L-9 -4.5V4.5Z', class: 'tip', transform: `translate(${end.x} ${end.y}) rotate(${turn})`}),
    svg('path', {d, class: 'reach'}));
  line.addEventListener('click', () => actions.pickLink(link));
  return line;
}

/** Each line's rate, where that covers no other's. @param {Link[]} links @param {Point[][]} lines */
function drawLabels(links, lines) {
  /** @type {Point[]} */
  const taken = [];
  const all = links.map((link, i) => ({link, points: lines[i]})).filter(({link}) => link.from !== link.to);
  return all.sort((a, b) => byUrgency(a.link.edges, b.link.edges)).flatMap(({link, points: [start, next]}) => {
    const own = totals(link.edges);
    const at = {x: (start.x + next.x) / 2, y: (start.y + next.y) / 2 - 6};
    if (own.calls + own.open === 0 || taken.some((other) => other.x === at.x && Math.abs(other.y - at.y) < 16)) return [];
    taken.push(at);
    return [svg('text', {...at, class: classes({label: true, failing: own.failures > 0})}, own.calls > 0 ? rate(own.rate) : `${own.open} open`)];
  });
}

/** @param {Totals} own */
export function summary(own) {
  return [
    own.calls > 0 && rate(own.rate),
    own.failures > 0 && `${percent(own.failures / own.calls)} errors`,
    own.open > 0 && `${own.open} open`,
    own.calls + own.open === 0 && 'idle',
    own.hasPlaintext ? 'plaintext' : 'mTLS',
    own.isContested && 'contested address',
  ].filter(Boolean).join(', ');
}
