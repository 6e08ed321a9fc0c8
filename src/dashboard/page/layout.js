// Places boxes in columns, with callers to the left of whom they call, and finds each line a way between the boxes.

export const BOX = {width: 160, height: 46};
const COLUMN_GAP = 72;
const ROW_GAP = 28;
/** The height that a line takes where it passes through a column. */
const LANE = 4;
const MARGIN = 24;
const SORTING_PASSES = 6;

/**
 * @typedef {{x: number, y: number}} Point
 * @typedef {{from: string, to: string}} Ends
 * @typedef {{id: string | null, column: number, y: number, neighbours: Slot[]}} Slot A box, or with no id a lane.
 * @typedef {object} Layout
 * @property {Map<string, Point>} boxes Each one's top left corner.
 * @property {Point[][]} lines For each link, points from its caller to its server, in pairs that cross a gap.
 * @property {number} width
 * @property {number} height
 */

/**
 * The boxes in an order in which every link leads forwards, but for those that close a cycle.
 * @param {string[]} ids
 * @param {Ends[]} links
 */
function callersFirst(ids, links) {
  const outOf = Map.groupBy(links, (link) => link.from);
  const called = new Set(links.map((link) => link.to));
  const seen = new Set();
  /** @type {string[]} */
  const order = [];
  const visit = (/** @type {string} */ id) => {
    if (seen.has(id)) return;
    seen.add(id);
    outOf.get(id)?.forEach((link) => visit(link.to));
    order.unshift(id);
  };
  [...ids.filter((id) => !called.has(id)), ...ids].forEach(visit);
  return order;
}

/** Each box's column. @param {string[]} ids @param {Ends[]} links */
function columnsOf(ids, links) {
  const order = callersFirst(ids, links);
  const pairs = links.filter((link) => link.from !== link.to)
    .map(({from, to}) => order.indexOf(from) < order.indexOf(to) ? [from, to] : [to, from]);
  const columns = new Map(order.map((id) => [id, 0]));
  const at = (/** @type {string} */ id) => columns.get(id) ?? 0;
  const callersOf = (/** @type {string} */ id) => pairs.filter(([, right]) => right === id).map(([left]) => left);
  const pushRight = () => order.forEach((id) => columns.set(id, Math.max(at(id), ...callersOf(id).map((left) => at(left) + 1))));
  pushRight();
  // One that nobody calls stands next to whom it calls. Those that only it calls then follow it.
  for (const id of order.filter((own) => at(own) === 0)) {
    const shared = pairs.filter(([left, right]) => left === id && callersOf(right).length > 1).map(([, right]) => at(right));
    if (shared.length > 0) columns.set(id, Math.min(...shared) - 1);
  }
  pushRight();
  // That can leave the first columns empty.
  const used = [...new Set(columns.values())].sort((a, b) => a - b);
  order.forEach((id) => columns.set(id, used.indexOf(at(id))));
  return columns;
}

/** Stacks a column's slots about y = 0, and returns its height. @param {Slot[]} slots */
function stack(slots) {
  const heightOf = (/** @type {Slot} */ slot) => slot.id === null ? LANE + ROW_GAP / 2 : BOX.height + ROW_GAP;
  const height = slots.reduce((sum, slot) => sum + heightOf(slot), 0);
  let top = -height / 2;
  for (const slot of slots) {
    slot.y = top + heightOf(slot) / 2;
    top += heightOf(slot);
  }
  return height;
}

/** @param {string[]} ids @param {Ends[]} links @returns {Layout} */
export function layOut(ids, links) {
  const linked = new Set(links.flatMap((link) => [link.from, link.to]));
  /** @type {Map<string, Slot>} */
  const slotOf = new Map();
  for (const [id, column] of [...columnsOf(ids.filter((own) => linked.has(own)), links)].sort()) {
    slotOf.set(id, {id, column, y: 0, neighbours: []});
  }
  const slots = [...slotOf.values()];
  const paths = links.map(({from, to}) => {
    const [start, end] = /** @type {Slot[]} */ ([slotOf.get(from), slotOf.get(to)]);
    const step = Math.sign(end.column - start.column);
    const lanes = Array.from({length: Math.abs(end.column - start.column) - 1},
      (_, i) => /** @type {Slot} */ ({id: null, column: start.column + step * (i + 1), y: 0, neighbours: []}));
    const path = [start, ...lanes, end];
    path.slice(1).forEach((slot, i) => { slot.neighbours.push(path[i]); path[i].neighbours.push(slot); });
    slots.push(...lanes);
    return path;
  });

  const columns = [...Map.groupBy(slots, (slot) => slot.column).values()].sort((a, b) => a[0].column - b[0].column);
  const linkedHeight = Math.max(0, ...columns.map(stack));
  for (let pass = 0; pass < SORTING_PASSES; pass++) {
    const side = pass % 2 === 0 ? -1 : 1;
    for (const column of side < 0 ? columns : columns.toReversed()) {
      const pull = (/** @type {Slot} */ slot) => {
        const near = slot.neighbours.filter((other) => other.column === slot.column + side);
        return near.length === 0 ? slot.y : near.reduce((sum, other) => sum + other.y, 0) / near.length;
      };
      stack(column.sort((a, b) => pull(a) - pull(b)));
    }
  }

  const left = (/** @type {number} */ column) => MARGIN + column * (BOX.width + COLUMN_GAP);
  const middle = (/** @type {Slot} */ slot) => MARGIN + linkedHeight / 2 + slot.y;
  const boxes = new Map([...slotOf].map(([id, slot]) => [id, {x: left(slot.column), y: middle(slot) - BOX.height / 2}]));
  // A box's lines meet it at different heights, in the order of where they lead.
  const meeting = (/** @type {Slot} */ slot, /** @type {Slot} */ other) => {
    const sameSide = slot.neighbours.filter((one) => one.column === other.column).sort((a, b) => a.y - b.y);
    const spread = slot.id === null ? 0 : Math.min(10, (BOX.height - 12) / sameSide.length);
    const y = middle(slot) + spread * (sameSide.indexOf(other) - (sameSide.length - 1) / 2);
    return {x: left(slot.column) + (other.column > slot.column ? BOX.width : 0), y};
  };
  const lines = paths.map((path) => {
    if (path[0] !== path[1]) return path.slice(1).flatMap((slot, i) => [meeting(path[i], slot), meeting(slot, path[i])]);
    const [x, y] = [left(path[0].column) + BOX.width / 2, middle(path[0]) - BOX.height / 2];
    return [{x: x - 14, y}, {x: x + 14, y}];
  });

  const alone = ids.filter((id) => !linked.has(id));
  const across = Math.max(columns.length, Math.min(alone.length, 4), 1);
  alone.forEach((id, i) => boxes.set(id,
    {x: left(i % across), y: MARGIN + linkedHeight + Math.floor(i / across) * (BOX.height + ROW_GAP)}));
  const height = 2 * MARGIN + linkedHeight + Math.ceil(alone.length / across) * (BOX.height + ROW_GAP);
  return {boxes, lines, width: left(across) - COLUMN_GAP + MARGIN, height};
}
