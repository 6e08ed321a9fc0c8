// The text beside the map: everything that the map shows, and what it has no room for.

import {classes, html, percent, plural, rate, time} from './dom.js';
import {byUrgency, linksOf, totals} from './graph.js';
import {summary} from './map.js';

/** @import {Calls, Edge, Row} from './api.js' */
/** @import {Link, View} from './graph.js' */
/** @import {Actions} from './map.js' */
/** @typedef {{calls: Calls | null, explanation: string}} Details */

/** @param {string} key @param {() => void} action @param {boolean} isFailing @param {(Node | string)[]} content */
function item(key, action, isFailing, ...content) {
  const button = html('button', {'type': 'button', 'data-key': key, 'class': classes({failing: isFailing})}, ...content);
  button.addEventListener('click', action);
  return html('li', {}, button);
}

/** @param {string} title @param {Edge[]} edges @param {(link: Link) => string} name @param {Actions} actions */
function linkList(title, edges, name, actions) {
  const items = linksOf(edges).sort((a, b) => byUrgency(a.edges, b.edges)).map((link) => {
    const own = totals(link.edges);
    return item(`${title} ${link.from} ${link.to}`, () => actions.pickLink(link), own.failures > 0, name(link), html('small', {}, summary(own)));
  });
  return items.length === 0 ? [] : [html('h3', {}, title), html('ul', {}, ...items)];
}

/** @param {Link} link */
function bothEnds(link) {
  return `${link.from} → ${link.to}`;
}

/** @param {View} view @param {Actions} actions */
export function overview({parties, edges}, actions) {
  const failing = linksOf(edges).flatMap((link) => totals(link.edges).failures > 0 ? link.edges : []);
  const contested = edges.filter((edge) => edge.contestedWith !== null);
  return [
    html('h2', {}, failing.length > 0 ? 'Calls are failing' : 'No errors in the last minute'),
    ...linkList('With errors', failing, bothEnds, actions),
    ...linkList('To a contested address', contested, bothEnds, actions),
    html('h3', {}, `Workloads and hosts (${parties.length})`),
    html('ul', {}, ...parties.map((party) => item(party, () => actions.pickBox(party), false, party))),
  ];
}

/** @param {string} party @param {Edge[]} edges @param {Actions} actions */
export function partyDetails(party, edges, actions) {
  const lists = [
    ...linkList('Called by', edges.filter((edge) => edge.to === party), (link) => link.from, actions),
    ...linkList('Calls', edges.filter((edge) => edge.from === party), (link) => link.to, actions),
  ];
  return [html('h2', {}, party), ...(lists.length > 0 ? lists : [html('p', {}, 'No call has been seen.')])];
}

/** For a line that stands for the calls of whole namespaces. @param {Link} link @param {Actions} actions */
export function groupDetails(link, actions) {
  const name = (/** @type {string} */ end) => end.replace(/\/$/, '');
  return [html('h2', {}, `${name(link.from)} → ${name(link.to)}`), ...linkList('Calls', link.edges, bothEnds, actions)];
}

/** @param {Link} link @param {Details} details */
export function linkDetails(link, {calls, explanation}) {
  const failures = (calls?.failures ?? []).slice(0, 5).map(({route, pod, calls: count, failures: failed, results}) =>
    html('p', {class: 'failing'}, `${failed} of ${count} failed: ${[route, pod, ...Object.keys(results)].filter(Boolean).join(', ')}`));
  return [
    html('h2', {}, bothEnds(link)),
    ...link.edges.map(describePort),
    ...failures,
    ...table('Routes', calls?.routes ?? []),
    ...table('Endpoints', calls?.pods ?? []),
    html('h3', {}, 'Explain'),
    html('pre', {}, explanation),
  ];
}

/** @param {Edge} edge */
function describePort(edge) {
  const notes = [
    edge.mtls && `${edge.clientIdentities.join(', ')} calls ${edge.serverIdentity ?? 'it'}`,
    edge.services.length > 0 && `Service ${edge.services.join(', ')}`,
    edge.contestedWith !== null && `Service ${edge.contestedWith} and an outside host share this address`,
    edge.lastSeenSecondsAgo >= 120 && `last seen ${plural(Math.round(edge.lastSeenSecondsAgo / 60), 'minute')} ago`,
  ];
  return html('p', {}, `Port ${edge.port}/${edge.transport}: ${summary(totals([edge]))}`, html('small', {}, notes.filter(Boolean).join('; ')));
}

/** @param {string} title @param {Row[]} rows */
function table(title, rows) {
  const body = rows.flatMap(({name, http, tcp}) => [http, tcp].flatMap((figures) => figures === null ? [] : [
    html('tr', {class: classes({failing: figures.failures > 0})}, ...[
      name, rate(figures.callsPerSecond), percent(figures.errorRatio ?? 0), time(figures.p50Seconds), time(figures.p99Seconds),
    ].map((cell) => html('td', {}, cell))),
  ]));
  const head = html('tr', {}, ...['Name', 'Rate', 'Errors', 'p50', 'p99'].map((cell) => html('th', {scope: 'col'}, cell)));
  return body.length === 0 ? [] : [html('h3', {}, title), html('table', {'aria-label': title}, head, ...body)];
}
