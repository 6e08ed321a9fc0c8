// Making elements and figures. Names only ever become text nodes and attribute values, never markup.

/** @typedef {Record<string, string | number>} Attributes */

/**
 * @template {Element} T
 * @param {T} element
 * @param {Attributes} attributes
 * @param {(Node | string)[]} children
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...children);
  return element;
}

/** @param {string} tag @param {Attributes} attributes @param {(Node | string)[]} children */
export function html(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/** @param {string} tag @param {Attributes} attributes @param {(Node | string)[]} children */
export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS('http://www.w3.org/2000/svg', tag), attributes, children);
}

/** The names of the classes that hold. @param {Record<string, boolean>} conditions */
export function classes(conditions) {
  return Object.keys(conditions).filter((name) => conditions[name]).join(' ');
}

/**
 * Replaces what an element holds. The keyboard's focus stays on the child with the same `data-key`.
 * @param {Element} parent
 * @param {Node[]} children
 */
export function redraw(parent, children) {
  const key = parent.contains(document.activeElement) ? document.activeElement?.getAttribute('data-key') : null;
  parent.replaceChildren(...children);
  if (key) findByKey(parent, key)?.focus({preventScroll: true});
}

/** @param {Element} parent @param {string} key */
export function findByKey(parent, key) {
  return /** @type {HTMLElement | null} */ (parent.querySelector(`[data-key="${CSS.escape(key)}"]`));
}

/** @param {number} perSecond */
export function rate(perSecond) {
  if (perSecond > 0 && perSecond < 0.05) return '<0.1/s';
  return perSecond >= 10000 ? `${Math.round(perSecond / 1000)}k/s` : `${perSecond.toFixed(perSecond < 10 ? 1 : 0)}/s`;
}

/** @param {number} ratio */
export function percent(ratio) {
  return ratio > 0 && ratio < 0.0005 ? '<0.1%' : `${(ratio * 100).toFixed(ratio < 0.1 ? 1 : 0)}%`;
}

/** @param {number | null} seconds */
export function time(seconds) {
  if (seconds === null) return '-';
  return seconds < 1 ? `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms` : `${seconds.toFixed(1)} s`;
}

/** @param {number} count @param {string} noun */
export function plural(count, noun) {
  return `${count} ${noun}${count === 1 ? '' : 's'}`;
}
