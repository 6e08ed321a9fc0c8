//! The calls of one pod that the workers have carried since the agent last took them.
//!
//! A call is counted by its addresses, which costs one lookup. It gets its names later, off the workers' threads.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use foldhash::HashMap;
use rhumb_destination_core::Name;
use rhumb_traffic::{Counts, Peer, Response, RouteName, Sample};

use crate::{clock::Seconds, net::relay::RelayEvent, sync::lock};

/// From this many kinds of request, further ones are counted without their paths.
const MAX_KINDS_WITH_PATHS: usize = 512;
/// From this many kinds of request or of outbound connection, further ones are not counted.
const MAX_KINDS: usize = 8192;

/// One pod's counters, shared by the workers.
#[derive(Default)]
pub struct PodCalls {
    requests: Mutex<HashMap<RequestKey, Sample>>,
    connections: Mutex<HashMap<Peer, Arc<ConnectionCounts>>>,
}

/// A request that has ended.
pub(crate) struct EndedRequest<'a> {
    /// The ClusterIP and port, or else the other pod's own.
    pub(crate) called: SocketAddr,
    pub(crate) service: Option<&'a Name>,
    pub(crate) endpoint: Option<SocketAddr>,
    pub(crate) mtls: bool,
    pub(crate) route: Option<&'a RouteName>,
    pub(crate) response: Response,
    pub(crate) latency: Seconds,
    pub(crate) retries: u32,
}

#[derive(PartialEq, Eq, Hash)]
struct RequestKey {
    called: SocketAddr,
    endpoint: Option<SocketAddr>,
    mtls: bool,
    /// Where the route's name is in memory. The sample holds that name, so no other can come to be there.
    route: usize,
    response: Response,
}

#[derive(Default)]
struct ConnectionCounts {
    opened: AtomicU64,
    failed: AtomicU64,
    sent: AtomicU64,
    received: AtomicU64,
}

/// Counts one connection's bytes, and counts it as open until this is dropped.
pub(crate) struct ConnectionMeter(Arc<ConnectionCounts>);

impl PodCalls {
    /// Takes what has been counted since the last call, and says what is open now.
    pub fn take(&self) -> Vec<Sample> {
        let requests = std::mem::take(&mut *lock(&self.requests));
        let mut samples = Vec::from_iter(requests.into_values());
        lock(&self.connections).retain(|peer, shared| {
            // Read first, so that a connection which is not open has added all that it ever will.
            let open = Arc::strong_count(shared) as u64 - 1;
            let [connections, failures, sent_bytes, received_bytes] =
                [&shared.opened, &shared.failed, &shared.sent, &shared.received]
                    .map(|count| count.swap(0, Relaxed));
            let counts = Counts {
                connections,
                failures,
                open,
                sent_bytes,
                received_bytes,
                ..Counts::default()
            };
            if counts != Counts::default() {
                samples.push(Sample { peer: peer.clone(), requests: None, counts });
            }
            open > 0
        });
        samples
    }

    pub(crate) fn count_request(&self, request: &EndedRequest<'_>) {
        let EndedRequest { called, endpoint, mtls, response, mut route, .. } = *request;
        let requests = &mut *lock(&self.requests);
        let key_for = |route: Option<&RouteName>| {
            let place =
                |(RouteName::Rule(name) | RouteName::Path(name)): &RouteName| name.as_ptr().addr();
            RequestKey { called, endpoint, mtls, route: route.map_or(0, place), response }
        };
        if requests.len() >= MAX_KINDS_WITH_PATHS && !requests.contains_key(&key_for(route)) {
            route = route.filter(|route| matches!(route, RouteName::Rule(_)));
            if requests.len() >= MAX_KINDS && !requests.contains_key(&key_for(route)) {
                return;
            }
        }
        let Sample { counts, .. } = requests.entry(key_for(route)).or_insert_with(|| Sample {
            peer: Peer::Proxied { called, service: request.service.cloned(), endpoint, mtls },
            requests: Some((route.cloned(), response)),
            counts: Counts::default(),
        });
        counts.requests += 1;
        counts.failures += u64::from(response.is_failure());
        counts.retries += u64::from(request.retries);
        counts.latency.observe(request.latency);
    }

    /// A meter for a connection with `peer`. It does not count the connection as a new one.
    pub(crate) fn meter(&self, peer: Peer) -> ConnectionMeter {
        let connections = &mut *lock(&self.connections);
        // Policies are written from the callers, and each of those has had to prove who it is.
        let has_room = connections.len() < MAX_KINDS || matches!(peer, Peer::Caller { .. });
        ConnectionMeter(match has_room {
            true => connections.entry(peer).or_default().clone(),
            false => connections.get(&peer).cloned().unwrap_or_default(),
        })
    }
}

impl ConnectionMeter {
    /// Counts the connection as a new one. One that another agent has handed over is not.
    pub(crate) fn opened(self) -> Self {
        self.add_opened(1);
        self
    }

    pub(crate) fn add_opened(&self, count: u64) {
        self.0.opened.fetch_add(count, Relaxed);
    }

    pub(crate) fn add_bytes(&self, sent: u64, received: u64) {
        self.0.sent.fetch_add(sent, Relaxed);
        self.0.received.fetch_add(received, Relaxed);
    }

    pub(crate) fn failed(&self) {
        self.0.failed.fetch_add(1, Relaxed);
    }

    pub(crate) fn observe(&self, event: &RelayEvent<'_>) {
        match event {
            RelayEvent::ClientSent(bytes) => self.0.sent.fetch_add(*bytes, Relaxed),
            RelayEvent::ServerCarried(bytes) => self.0.received.fetch_add(*bytes, Relaxed),
            _ => return,
        };
    }
}
