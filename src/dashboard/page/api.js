// What the command's server tells the page. The types are those of the Rust crate rhumb-traffic.

/**
 * @typedef {object} Figures
 * @property {number} calls
 * @property {number} failures
 * @property {number} callsPerSecond
 * @property {number | null} errorRatio
 * @property {number | null} p50Seconds
 * @property {number | null} p99Seconds
 *
 * @typedef {object} Edge
 * @property {string} from
 * @property {string} to
 * @property {number} port
 * @property {string} transport
 * @property {boolean} mtls
 * @property {string[]} clientIdentities
 * @property {string | null} serverIdentity
 * @property {string[]} services
 * @property {string | null} contestedWith
 * @property {string | null} fromPod
 * @property {string | null} dialled
 * @property {string | null} dialledAddress
 * @property {number} openConnections
 * @property {number} lastSeenSecondsAgo
 * @property {Figures} recent
 *
 * @typedef {{nodes: number, problems: string[], workloads: string[], edges: Edge[]}} Traffic
 * @typedef {{name: string, http: Figures | null, tcp: Figures | null}} Row
 * @typedef {{route: string | null, pod: string | null, calls: number, failures: number, results: Record<string, number>}} Failure
 * @typedef {{routes: Row[], pods: Row[], failures: Failure[]}} Calls
 */

/**
 * @param {string} path
 * @param {Record<string, string>} query
 * @returns {Promise<unknown>}
 */
async function get(path, query) {
  const response = await fetch(`api/${path}?${new URLSearchParams(query)}`).catch(() => {
    throw new Error('The rhumb command has stopped.');
  });
  if (!response.ok) throw new Error((await response.text()).trim());
  return response.json();
}

export function fetchTraffic() {
  return /** @type {Promise<Traffic>} */ (get('edges', {}));
}

/** @param {string} from @param {string} to */
export function fetchCalls(from, to) {
  return /** @type {Promise<Calls>} */ (get('calls', {from, to}));
}

/** @param {string} pod @param {string} target @param {string} address */
export function fetchExplanation(pod, target, address) {
  return /** @type {Promise<{text: string}>} */ (get('explain', {pod, target, address}));
}
