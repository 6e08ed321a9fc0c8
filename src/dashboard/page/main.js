// Keeps the page's state, polls the command, and has the map and the panel drawn.

import {fetchCalls, fetchExplanation, fetchTraffic} from './api.js';
import {findByKey, html, plural, redraw} from './dom.js';
import {linksOf, namespaceOf, partiesOf, view} from './graph.js';
import {drawMap} from './map.js';
import {groupDetails, linkDetails, overview, partyDetails} from './panel.js';

/** @import {Traffic} from './api.js' */
/** @import {Link, View} from './graph.js' */
/** @import {Actions, Selection} from './map.js' */
/** @import {Details} from './panel.js' */

const POLL_MILLISECONDS = 2000;

const byId = (/** @type {string} */ id) => /** @type {HTMLElement} */ (document.getElementById(id));
const map = /** @type {SVGSVGElement} */ (document.querySelector('#map'));
const search = /** @type {HTMLInputElement} */ (byId('search'));
const onlyFailing = /** @type {HTMLInputElement} */ (byId('failing'));
const namespace = /** @type {HTMLSelectElement} */ (byId('namespace'));
const panel = byId('panel');

/** @type {Traffic} */
let traffic = {nodes: 0, problems: [], workloads: [], edges: []};
/** @type {Selection} */
let selection = {party: null, link: null};
/** @type {Details} */
let details = {calls: null, explanation: ''};
/** Whether a button of the mouse is down. What is redrawn meanwhile would lose the click. */
let isPressed = false;

/** @type {Actions} */
const actions = {
  pickBox(id) {
    if (id.endsWith('/')) namespace.value = id.slice(0, -1);
    select({party: id.endsWith('/') ? null : id, link: null});
  },
  pickLink(link) {
    const own = details = {calls: null, explanation: 'Asking…'};
    select({...selection, link});
    if (isBetweenGroups(link)) return;
    Promise.all([loadCalls(), explain(link)]).then(([, text]) => { own.explanation = text; }, showProblem).then(draw);
  },
};

/** @param {{from: string, to: string}} link */
function isBetweenGroups({from, to}) {
  return from.endsWith('/') || to.endsWith('/');
}

/** @param {Selection} next */
function select(next) {
  selection = next;
  draw();
  panel.scrollTop = 0;
  panel.focus({preventScroll: true});
}

function goBack() {
  const {party, link} = selection;
  if (link === null && party === null) [search.value, namespace.value] = ['', ''];
  selection = {party: link === null ? null : party, link: null};
  draw();
  const left = selection.party === null ? party ?? link?.from : undefined;
  ((left && findByKey(map, left)) || panel).focus();
}

async function loadCalls() {
  const [own, link] = [details, selection.link];
  if (link !== null && !isBetweenGroups(link)) own.calls = await fetchCalls(link.from, link.to);
}

/** @param {Link} link */
async function explain({edges}) {
  const latest = edges.filter((edge) => edge.dialled !== null).sort((a, b) => a.lastSeenSecondsAgo - b.lastSeenSecondsAgo)[0];
  if (!latest?.fromPod || !latest.dialled) return 'The caller is neither enrolled nor observed, so rhumb decides nothing about where its calls go.';
  const address = latest.dialledAddress ?? '';
  const answer = await fetchExplanation(latest.fromPod, latest.dialled, address).catch((error) => ({text: String(error.message)}));
  return `rhumb explain ${latest.dialled} --from ${latest.fromPod}${address && ` --address ${address}`}\n\n${answer.text}`;
}

function draw() {
  const shown = view(traffic, {search: search.value.trim(), namespace: namespace.value, onlyFailing: onlyFailing.checked, party: selection.party});
  drawMap(map, shown, selection, actions);
  byId('note').textContent = note(shown);
  const back = html('button', {'type': 'button', 'class': 'back', 'data-key': 'back button'}, '← Back');
  back.addEventListener('click', goBack);
  const {party, link} = selection;
  if (link !== null) {
    const isIt = (/** @type {Link} */ other) => other.from === link.from && other.to === link.to;
    const own = (isBetweenGroups(link) ? shown.links : linksOf(traffic.edges)).find(isIt) ?? {...link, edges: []};
    redraw(panel, [back, ...(isBetweenGroups(link) ? groupDetails(own, actions) : linkDetails(own, details))]);
  } else {
    redraw(panel, party === null ? overview(shown, actions) : [back, ...partyDetails(party, traffic.edges, actions)]);
  }
}

/** @param {View} shown */
function note({boxes, hiddenBoxes, hiddenLinks}) {
  if (boxes.length === 0) return partiesOf(traffic).length > 0 ? 'Nothing matches.' : 'No pod is enrolled or observed yet.';
  return [
    `The last minute, on ${plural(traffic.nodes, 'node')}.`,
    boxes.some((box) => box.id.endsWith('/')) && 'A thick box is a whole namespace; choose one to open it.',
    hiddenBoxes + hiddenLinks > 0 &&
      `These are the failing and the busiest: ${hiddenBoxes} more boxes and ${hiddenLinks} more lines are left out. Choose a workload to see its own.`,
  ].filter(Boolean).join(' ');
}

function listNamespaces() {
  const [chosen, all] = [namespace.value, ['', ...new Set(partiesOf(traffic).map(namespaceOf).sort())]];
  if (all.join('/') === [...namespace.options].map((option) => option.value).join('/') && namespace.length > 0) return;
  namespace.replaceChildren(...all.map((name) => html('option', {value: name}, name || 'all')));
  namespace.value = all.includes(chosen) ? chosen : '';
}

/** @param {unknown} problem */
function showProblem(problem) {
  const text = problem instanceof Error ? `${problem.message} What is shown may be out of date.` : String(problem);
  if (byId('problem').textContent !== text) byId('problem').textContent = text;
  byId('problem').hidden = text === '';
}

async function poll() {
  try {
    if (document.hidden) return;
    [traffic] = await Promise.all([fetchTraffic(), loadCalls()]);
    showProblem(traffic.problems.join('\n'));
    listNamespaces();
    // Drawing again would also undo a selection of text that is about to be copied.
    if (!isPressed && document.getSelection()?.isCollapsed !== false) draw();
  } catch (error) {
    showProblem(error);
  } finally {
    setTimeout(poll, POLL_MILLISECONDS);
  }
}

for (const control of [search, namespace, onlyFailing]) {
  control.addEventListener('input', () => {
    selection = {party: null, link: null};
    draw();
  });
}
byId('theme').addEventListener('click', () => {
  const {dataset} = document.documentElement;
  const isDark = dataset.theme === undefined ? matchMedia('(prefers-color-scheme: dark)').matches : dataset.theme === 'dark';
  dataset.theme = isDark ? 'light' : 'dark';
});
document.addEventListener('keydown', (event) => {
  if (event.key === 'Escape' && event.target !== search) goBack();
  if (event.key === '/' && event.target !== search) {
    event.preventDefault();
    search.focus();
  }
});
map.addEventListener('pointerdown', () => { isPressed = true; });
panel.addEventListener('pointerdown', () => { isPressed = true; });
for (const name of ['pointerup', 'pointercancel']) document.addEventListener(name, () => { isPressed = false; });
poll();
