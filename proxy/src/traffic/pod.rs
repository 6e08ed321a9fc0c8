//! One pod's calls, from each of its sources.
//!
//! The workers count what they carry, and the kernel path what it balances. nftables counts the first packet of every
//! other flow. A list of the pod's sockets shows which of those are still open, and the connections that are older
//! than its rules.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use rhumb_capture::{
    CountedFlow, FlowCounter, Netns, OpenConnection, kernel_flows, listening_ports,
    nft::{Nftables, UDP},
    unproxied_connections,
};
use rhumb_dataplane::{InboundConfig, KernelPorts, PodCalls, Subscriber, Workload};
use rhumb_destination::{Name, Pod, Snapshot};
use rhumb_traffic::{Counts, HostNames, Named, Namer, Peer, Sample, Transport, WatchedPod, pages};

use super::lock;

/// How long a call waits for its peer's name: for a DNS answer to be passed on, or for a new pod's address to be
/// published.
const NAMING_DELAY: Duration = Duration::from_secs(3);
const MAX_UNNAMED: usize = 4096;
const MAX_NAMELESS: usize = 128;

pub(crate) struct PodTraffic {
    name: Name,
    calls: Arc<PodCalls>,
    /// Weak, so that a deleted pod's namespace is not kept until the next collection.
    workload: Weak<Workload>,
    kernel_ports: Weak<KernelPorts>,
    host_netns: Arc<Netns>,
    inbound: Subscriber<InboundConfig>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// As it was last in the snapshot.
    pod: Option<Arc<Pod>>,
    is_stopped: bool,
    /// None if the kernel cannot count, and once it is stopped.
    counter: Option<FlowCounter>,
    /// Whether a caller may have gone unseen since the last collection.
    may_lack_callers: bool,
    host_names: HostNames,
    /// New flows that have not been named yet, and when each was read.
    unnamed: Vec<(Sample, Instant)>,
    /// The peers that waited for a name in vain, and are not held up again.
    nameless: HashSet<Peer>,
    /// The node's addresses, and the ports that it has called itself.
    from_node: HashSet<(IpAddr, u16)>,
    /// The same, for the callers that it has masqueraded.
    through_node: HashSet<(IpAddr, u16)>,
    /// The connections that the last scan found.
    open: Vec<Sample>,
    scanned_at: Option<Instant>,
    /// Whether a scan now could find anything.
    may_have_open: bool,
}

impl PodTraffic {
    /// Starts the kernel's counters in the pod. Without them, only what the agent carries and what is open is seen.
    pub(crate) fn start(
        workload: &Arc<Workload>,
        kernel_ports: &Arc<KernelPorts>,
        inbound: Subscriber<InboundConfig>,
        (nftables, table_id): (&mut Nftables, u16),
        host_netns: &Arc<Netns>,
    ) -> Self {
        let start = || FlowCounter::start(nftables, table_id);
        let counter = workload.netns.run_in(host_netns, start).flatten();
        if let Err(error) = &counter {
            tracing::warn!(pod = %workload.name, %error, "cannot count the flows that stay in the kernel");
        }
        let state = State { counter: counter.ok(), may_have_open: true, ..State::default() };
        Self {
            name: workload.name.clone(),
            calls: workload.calls.clone(),
            workload: Arc::downgrade(workload),
            kernel_ports: Arc::downgrade(kernel_ports),
            host_netns: host_netns.clone(),
            inbound,
            state: state.into(),
        }
    }

    /// Reads the kernel's counters for the last time, and removes them. What the workers still carry is counted on.
    pub(crate) fn stop(&self, nftables: &mut Nftables) -> Result<(), rhumb_capture::Error> {
        let state = &mut *lock(&self.state);
        self.read_counter(state, Instant::now());
        (state.is_stopped, state.open) = (true, Vec::new());
        state.counter.take().map_or(Ok(()), |counter| counter.stop(nftables))
    }

    /// Keeps the pod's own names, which a later snapshot may no longer have.
    pub(crate) fn follow(&self, snapshot: &Snapshot) {
        if let Some(pod) = snapshot.pod(&self.name) {
            lock(&self.state).pod = Some(pod.clone());
        }
    }

    /// Whether it can have nothing more to tell, after the next [`Self::collect`].
    pub(super) fn has_gone(&self) -> bool {
        self.workload.strong_count() == 0
    }

    /// When its sockets were last listed, if that is worth doing again. The inner None is for never.
    pub(super) fn scan_due_since(&self) -> Option<Option<Instant>> {
        let state = &mut *lock(&self.state);
        self.read_counter(state, Instant::now());
        (!state.is_stopped && (state.may_have_open || state.counter.is_none()))
            .then_some(state.scanned_at)
    }

    /// The same, if connections on its kernel path may have opened or closed since.
    pub(super) fn kernel_scan_due_since(&self) -> Option<Option<Instant>> {
        let has_changed = self.kernel_ports.upgrade()?.connections().read_counter();
        has_changed.then(|| lock(&self.state).scanned_at)
    }

    /// Lists the pod's open connections. The kernel reads through the whole machine's for that, so no lock is held.
    pub(super) fn scan(&self) {
        lock(&self.state).may_have_open = false;
        let Some(workload) = self.workload.upgrade() else { return };
        let found = workload.netns.run_in(&self.host_netns, || self.list_connections());
        let state = &mut *lock(&self.state);
        state.scanned_at = Some(Instant::now());
        let Ok(Ok(found)) = found else {
            (state.may_lack_callers, state.may_have_open) = (true, true);
            return;
        };
        let mut open = HashMap::<Peer, u64>::new();
        for connection in found.iter().filter(|_| !state.is_stopped) {
            *open.entry(state.peer_of(connection)).or_default() += 1;
        }
        state.may_have_open |= !open.is_empty();
        let sample = |(peer, open)| Sample {
            peer,
            requests: None,
            counts: Counts { open, ..Counts::default() },
        };
        state.open = open.into_iter().map(sample).collect();
    }

    /// Names what is new and what is open. Also describes the pod's workload, unless the pod has left.
    pub(super) fn collect(
        &self,
        namer: &mut Namer<'_>,
        now: Instant,
    ) -> (Vec<Named>, Option<pages::Workload>) {
        let is_last = self.has_gone();
        let state = &mut *lock(&self.state);
        self.read_counter(state, now);
        let pod = state
            .pod
            .clone()
            .unwrap_or_else(|| Arc::new(Pod { name: self.name.clone(), ..Pod::default() }));
        let rules = self.inbound.load().rules.clone();
        let own = WatchedPod {
            pod: &pod,
            node_addresses: &rules.node_addresses,
            host_names: &state.host_names,
        };
        let fresh = self
            .calls
            .take()
            .into_iter()
            .chain(state.open.iter().cloned())
            .map(|sample| (sample, now));
        let mut calls = Vec::new();
        for (sample, since) in std::mem::take(&mut state.unnamed).into_iter().chain(fresh) {
            let named = namer.name(&own, &sample);
            let can_wait = !is_last
                && now.duration_since(since) < NAMING_DELAY
                && state.unnamed.len() < MAX_UNNAMED;
            let needs_name = named.is_provisional
                && sample.counts.connections > 0
                && !state.nameless.contains(&sample.peer);
            if !(needs_name && can_wait) {
                if state.nameless.len() >= MAX_NAMELESS {
                    state.nameless.clear();
                }
                state.nameless.extend(needs_name.then_some(sample.peer));
                calls.push(named);
                continue;
            }
            // The next collection will say again what is open.
            state
                .unnamed
                .push((Sample { counts: Counts { open: 0, ..sample.counts }, ..sample }, since));
        }
        let labels = pod.labels.iter().map(|(key, value)| (key.clone(), value.clone()));
        let workload = (!state.is_stopped).then(|| pages::Workload {
            name: pod.workload().into(),
            labels: labels.collect(),
            has_mtls: self.workload.upgrade().is_some_and(|workload| workload.has_mtls()),
            plaintext_ports: rules.plaintext_ports.to_string(),
            may_lack_callers: std::mem::take(&mut state.may_lack_callers)
                || state.counter.is_none(),
            ..pages::Workload::default()
        });
        (calls, workload)
    }

    /// Lists the connections that are open, in the pod's namespace. It gives the kernel path its own, and returns the rest.
    fn list_connections(&self) -> io::Result<Vec<OpenConnection>> {
        let mut found = BTreeSet::from_iter(unproxied_connections()?);
        let Some(ports) = self.kernel_ports.upgrade().filter(|ports| !ports.called().is_empty())
        else {
            return Ok(found.into_iter().collect());
        };
        // Without conntrack's netlink module, they are counted like any other call that the agent does not carry.
        let mut flows = kernel_flows().unwrap_or_default();
        flows.retain(|flow| {
            found.remove(&OpenConnection {
                local: flow.client,
                remote: flow.dialled,
                is_inbound: false,
            })
        });
        ports.connections().set_open(&flows);
        Ok(found.into_iter().collect())
    }

    fn read_counter(&self, state: &mut State, now: Instant) {
        state.may_have_open |=
            self.kernel_ports.upgrade().is_some_and(|ports| ports.connections().read_counter());
        let Some(Ok(mut counts)) = state.counter.as_mut().map(FlowCounter::read) else { return };
        state.may_lack_callers |= counts.may_lack_callers;
        counts.answers.iter().for_each(|response| state.host_names.note(response));
        // The rules count a SYN whether or not anyone listens, and a port scan must earn no policy.
        if counts.flows.iter().any(|flow| flow.is_inbound)
            && let Some(workload) = self.workload.upgrade()
            && let Ok(Ok(ports)) = workload.netns.run_in(&self.host_netns, listening_ports)
        {
            counts.flows.retain(|flow| !flow.is_inbound || ports.contains(&flow.port));
        }
        let node_addresses = &self.inbound.load().rules.node_addresses;
        for CountedFlow { is_inbound, peer: address, protocol, port, was_routed, count } in
            counts.flows
        {
            let is_from_node = is_inbound && node_addresses.contains(&address);
            if is_from_node {
                let seen = if was_routed { &mut state.through_node } else { &mut state.from_node };
                seen.insert((address, port));
            }
            // A probe's connection is over at once.
            state.may_have_open |= protocol != UDP && (!is_from_node || was_routed);
            state.host_names.renew(address);
            let transport = if protocol == UDP { Transport::Udp } else { Transport::Tcp };
            let peer = match is_inbound {
                true => Peer::Caller { address, port, identity: None, was_routed },
                false => Peer::Unproxied { dialled: SocketAddr::new(address, port), transport },
            };
            let counts = Counts { connections: count, ..Counts::default() };
            state.unnamed.push((Sample { peer, requests: None, counts }, now));
        }
    }
}

impl State {
    fn peer_of(&self, OpenConnection { local, remote, is_inbound }: &OpenConnection) -> Peer {
        if !is_inbound {
            return Peer::Unproxied { dialled: *remote, transport: Transport::Tcp };
        }
        // A socket does not say how far its caller is. Taking a masqueraded one for the node would hide that strict
        // mode will cut it.
        let (address, port) = (remote.ip(), local.port());
        let [is_own, is_masqueraded] =
            [&self.from_node, &self.through_node].map(|seen| seen.contains(&(address, port)));
        Peer::Caller { address, port, identity: None, was_routed: is_masqueraded || !is_own }
    }
}
