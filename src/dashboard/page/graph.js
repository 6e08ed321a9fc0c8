// Decides what the map shows. It never has more boxes and lines than can be read: a large cluster is shown by
// namespace, and of a large namespace the failing and the busiest workloads are. The panel lists all the rest.

/** @import {Edge, Traffic} from './api.js' */

const MAX_BOXES = 24;
const MAX_LINKS = 60;
/** The group of whatever is in no namespace. No namespace can have this name. */
export const OUTSIDE = 'outside the cluster';

/**
 * @typedef {{search: string, namespace: string, onlyFailing: boolean, party: string | null}} Filter
 *
 * @typedef {object} Totals
 * @property {number} rate
 * @property {number} calls
 * @property {number} failures
 * @property {number} open
 * @property {boolean} hasPlaintext
 * @property {boolean} isContested
 *
 * @typedef {object} Box
 * @property {string} id A party's name, or a namespace's with a slash at the end.
 * @property {Set<string>} members The parties that it stands for.
 * @property {Edge[]} incoming
 * @property {Edge[]} outgoing
 *
 * @typedef {{from: string, to: string, edges: Edge[]}} Link
 * @typedef {{boxes: Box[], links: Link[], parties: string[], edges: Edge[], hiddenBoxes: number, hiddenLinks: number}} View
 */

/** @param {string} party Such as `shop/deploy/api`, `node/aks-3` or `bar.onprem`. */
export function namespaceOf(party) {
  const parts = party.split('/');
  return parts.length === 3 ? parts[0] : OUTSIDE;
}

/** @param {Traffic} traffic */
export function partiesOf({workloads, edges}) {
  return [...new Set([...workloads, ...edges.flatMap((edge) => [edge.from, edge.to])])].sort();
}

/** @param {Edge[]} edges @returns {Totals} */
export function totals(edges) {
  const sum = (/** @type {(edge: Edge) => number} */ of) => edges.reduce((all, edge) => all + of(edge), 0);
  const inUse = edges.filter((edge) => edge.recent.calls + edge.openConnections > 0);
  return {
    rate: sum((edge) => edge.recent.callsPerSecond),
    calls: sum((edge) => edge.recent.calls),
    failures: sum((edge) => edge.recent.failures),
    open: sum((edge) => edge.openConnections),
    // Plaintext from before enrolment is no news once it has ended.
    hasPlaintext: (inUse.length > 0 ? inUse : edges).some((edge) => !edge.mtls),
    isContested: edges.some((edge) => edge.contestedWith !== null),
  };
}

/** The most errors first, and then the busiest. @param {Edge[]} a @param {Edge[]} b */
export function byUrgency(a, b) {
  const [first, second] = [totals(a), totals(b)];
  return second.failures - first.failures || second.rate - first.rate;
}

/**
 * Joins the edges between the same two ends.
 * @param {Edge[]} edges
 * @param {(party: string) => string} endOf
 * @returns {Link[]}
 */
export function linksOf(edges, endOf = (party) => party) {
  const groups = Map.groupBy(edges, (edge) => JSON.stringify([endOf(edge.from), endOf(edge.to)]));
  return [...groups.values()].map((own) => ({from: endOf(own[0].from), to: endOf(own[0].to), edges: own}));
}

/** @param {Traffic} traffic @param {Filter} filter @returns {View} */
export function view(traffic, {search, namespace, onlyFailing, party}) {
  const all = partiesOf(traffic);
  const isLarge = all.length > MAX_BOXES;
  const focus = isLarge ? party : null;
  const isWanted = (/** @type {string} */ name) => focus !== null
    ? name === focus
    : name.toLowerCase().includes(search.toLowerCase()) && (namespace === '' || namespaceOf(name) === namespace);
  const edges = traffic.edges.filter((edge) =>
    (isWanted(edge.from) || isWanted(edge.to)) && (!onlyFailing || edge.recent.failures > 0));
  const parties = partiesOf({...traffic, edges, workloads: onlyFailing ? [] : traffic.workloads.filter(isWanted)});

  const isNarrowed = focus !== null || search !== '' || namespace !== '';
  const isGrouping = parties.length > MAX_BOXES && focus === null && new Set(parties.map(namespaceOf)).size > (isNarrowed ? 1 : 2);
  const boxOf = (/** @type {string} */ name) => isGrouping && !(isNarrowed && isWanted(name)) ? `${namespaceOf(name)}/` : name;
  const [into, outOf] = [Map.groupBy(edges, (edge) => boxOf(edge.to)), Map.groupBy(edges, (edge) => boxOf(edge.from))];
  const boxes = [...Map.groupBy(parties, boxOf)].map(([id, members]) =>
    ({id, members: new Set(members), incoming: into.get(id) ?? [], outgoing: outOf.get(id) ?? []}));

  const links = linksOf(edges, boxOf).filter((link) => !(link.from === link.to && link.from.endsWith('/')));
  links.sort((a, b) => byUrgency(a.edges, b.edges));
  const kept = new Set(focus === null ? [] : [focus]);
  // Both ends of a line are kept or neither, so that no box seems to call nobody.
  for (const ends of [...links.map((link) => [link.from, link.to]), ...boxes.map((box) => [box.id])]) {
    if (new Set([...kept, ...ends]).size <= MAX_BOXES) ends.forEach((end) => kept.add(end));
  }
  const between = links.filter((link) => kept.has(link.from) && kept.has(link.to));
  return {
    boxes: boxes.filter((box) => kept.has(box.id)),
    links: between.slice(0, MAX_LINKS).sort((a, b) => a.from.localeCompare(b.from) || a.to.localeCompare(b.to)),
    parties: parties.filter(isWanted),
    edges,
    hiddenBoxes: boxes.filter((box) => !kept.has(box.id)).length,
    hiddenLinks: links.length - Math.min(between.length, MAX_LINKS),
  };
}
