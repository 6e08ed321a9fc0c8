//! One enrolled pod as a caller: which endpoint it gets next, and how it connects there.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use dashmap::DashMap;
use rhumb_capture::{Netns, UPSTREAM_MARK};
use rhumb_destination::Name;
use rhumb_policy::Identity;
use rustix::io::Errno;
use tokio::time::timeout;
use tower::retry::budget::{Budget, TpsBudget};

use crate::{
    balance::{self, Call, Endpoint, Route, Time, now},
    limits::{Limit, Usage},
    mtls::{self, Peers, Record},
    socket::{self, Opener, Socket},
};

/// The most endpoints that one connection or request is tried on.
const MOST_TRIES: usize = 8;
/// How long a connect may take while other endpoints are left: one lost SYN's retransmission.
const HASTY: Duration = Duration::from_millis(1250);
/// How long mTLS may take on top. In a burst, giving up sooner would only add handshakes.
const HANDSHAKE: Duration = Duration::from_secs(8);
/// How long each may take with the last.
const PATIENT: Duration = Duration::from_secs(30);
/// How long an endpoint is avoided after a failed connect, in seconds. It doubles up to the second.
const AVOID: (Time, Time) = (1.0, 8.0);

/// Over this time, a pod may retry on one Service port
const BUDGET_WINDOW: Duration = Duration::from_secs(10);
/// this many times a second, and this share of its calls on top.
const BUDGET: (u32, f32) = (100, 0.2);

/// A pod, shared by the workers.
pub(crate) struct Caller {
    pub(crate) name: Name,
    pub(crate) netns: Netns,
    pub(crate) usage: Arc<Usage>,
    pub(crate) record: Arc<Record>,
    peers: Arc<Peers>,
    /// Whether it calls with mTLS those that accept it.
    is_mutual: AtomicBool,
    /// Its own. What it sends to itself never leaves it, and never meets its inbound rules.
    pub(crate) addresses: ArcSwap<Vec<IpAddr>>,
    /// Whether it has the table that deliveries of mTLS need.
    pub(crate) has_deliveries: Mutex<bool>,
    /// For each route that has needed a retry lately, its budget and when it last did.
    budgets: DashMap<SocketAddr, (TpsBudget, Time)>,
    /// Failed connects count only against the pod that made them: NetworkPolicy may block it alone.
    avoided: DashMap<u64, Avoidance>,
    /// The endpoint that each route with session affinity last gave the pod, and until when.
    sticky: DashMap<SocketAddr, (Arc<Endpoint>, Time)>,
}

struct Avoidance {
    until: Time,
    period: Time,
}

/// Why there is no connection to an endpoint.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum DialError {
    #[error("the Service has no endpoints")]
    NoEndpoints,
    #[error("cannot connect to {0}: {1}")]
    Endpoint(SocketAddr, Arc<io::Error>),
    #[error("the pod has no ephemeral port left for {0}")]
    NoPorts(SocketAddr),
    #[error("cannot make a socket in the pod: {0}")]
    Local(Arc<io::Error>),
}

impl Caller {
    pub(crate) fn new(usage: Arc<Usage>, netns: Netns, peers: Arc<Peers>) -> Self {
        Self {
            name: usage.pod.clone(),
            record: usage.record.clone(),
            peers,
            is_mutual: AtomicBool::new(false),
            addresses: ArcSwap::default(),
            has_deliveries: Mutex::new(false),
            usage,
            budgets: DashMap::with_shard_amount(2),
            netns,
            avoided: DashMap::with_shard_amount(2),
            sticky: DashMap::with_shard_amount(2),
        }
    }

    /// The endpoint to use next, other than those `tried`.
    pub(crate) fn pick(&self, route: &Route, tried: &[u64]) -> Option<Arc<Endpoint>> {
        let (choices, now) = (route.choices.load(), now());
        let choose = || {
            let usual = balance::choose(choices.endpoints(), now)?;
            if tried.is_empty() && !self.avoids(&usual, now) {
                return Some(usual);
            }
            let left = choices.endpoints().iter().filter(|e| !tried.contains(&e.id)).cloned();
            let (avoided, others): (Vec<_>, Vec<_>) = left.partition(|e| self.avoids(e, now));
            balance::choose(&others, now).or_else(|| balance::choose(&avoided, now))
        };
        if tried.len() >= MOST_TRIES {
            return None;
        }
        let Some(affinity) = choices.affinity else { return choose() };
        let until = now + affinity.as_secs_f64();
        // Held while choosing, so that two workers cannot give the pod different endpoints.
        let mut kept = self
            .sticky
            .entry(route.address)
            .or_try_insert_with(|| choose().map(|e| (e, until)).ok_or(()))
            .ok()?;
        if kept.1 < now || kept.0.is_retired() || tried.contains(&kept.0.id) {
            kept.0 = choose()?;
        }
        kept.1 = until;
        Some(kept.0.clone())
    }

    /// Connects to `first`, or else to another endpoint. Nothing has been sent, so that is safe.
    pub(crate) async fn dial(
        &self,
        route: &Route,
        first: Option<Arc<Endpoint>>,
        opener: Opener,
    ) -> Result<(Call, Socket), DialError> {
        let mut tried = Vec::new();
        let mut endpoint = first.or_else(|| self.pick(route, &[])).ok_or(DialError::NoEndpoints)?;
        loop {
            let call = Call::new(endpoint);
            match self.connect(route, &call.endpoint, tried.len(), opener).await {
                Ok(socket) => return Ok((call, socket)),
                Err(error @ DialError::Local(_)) => return Err(error),
                Err(error) => {
                    tried.push(call.endpoint.id);
                    endpoint = self
                        .pick(route, &tried)
                        .filter(|_| self.spend_retry(route))
                        .ok_or(error)?;
                }
            }
        }
    }

    /// Connects to one endpoint from inside the pod, after `tried` others.
    pub(crate) async fn connect(
        &self,
        route: &Route,
        endpoint: &Endpoint,
        tried: usize,
        opener: Opener,
    ) -> Result<Socket, DialError> {
        let address = endpoint.backend.address;
        let socket =
            self.socket(|| socket::tcp(address)).map_err(|error| DialError::Local(error.into()))?;
        // One connect finds out whether an avoided endpoint is back, while the others stay away.
        if let Some(mut avoidance) = self.avoided.get_mut(&endpoint.id) {
            avoidance.until = now() + avoidance.period.max(HASTY.as_secs_f64());
        }
        let is_last = tried + 1 >= route.choices.load().endpoints().len().min(MOST_TRIES);
        let patience = if is_last { [PATIENT; 2] } else { [HASTY, HANDSHAKE] };
        let error = match self.connect_to(socket, address, opener, patience).await {
            Ok(socket) => {
                self.avoided.remove(&endpoint.id);
                return Ok(socket);
            }
            Err(error) => error,
        };
        route.stats().connect_failed();
        endpoint.connect_failed();
        if Errno::from_io_error(&error) == Some(Errno::ADDRNOTAVAIL) {
            return Err(DialError::NoPorts(address));
        }
        let period =
            self.avoided.get(&endpoint.id).map_or(AVOID.0, |old| (old.period * 2.0).min(AVOID.1));
        self.avoided.insert(endpoint.id, Avoidance { until: now() + period, period });
        Err(DialError::Endpoint(address, error.into()))
    }

    pub(crate) fn set_mutual(&self, is_mutual: bool) {
        self.is_mutual.store(is_mutual, Relaxed);
    }

    /// Who an endpoint must prove to be. None if it is called in plaintext.
    pub(crate) fn peer(&self, endpoint: &Endpoint) -> Option<Identity> {
        self.peer_at(endpoint.backend.address.ip())
    }

    pub(crate) fn peer_at(&self, address: IpAddr) -> Option<Identity> {
        let peer = self.is_mutual.load(Relaxed).then(|| self.peers.at(address))?;
        peer.filter(|_| !self.addresses.load().contains(&address))
    }

    /// `patience` is for TCP's handshake, and then for all that mTLS adds.
    async fn connect_to(
        &self,
        socket: socket2::Socket,
        to: SocketAddr,
        opener: Opener,
        patience: [Duration; 2],
    ) -> io::Result<Socket> {
        let peer = self.peer_at(to.ip());
        if opener == Opener::Client || peer.is_some() {
            socket::defer_ack(&socket)?;
        }
        if peer.is_some() {
            mtls::mark(&socket, to, true)?;
        }
        let socket = timeout(patience[0], Socket::connect(socket, to)).await??;
        let Some(peer) = peer else { return Ok(socket) };
        let credentials = self.record.credentials.load_full().ok_or(io::ErrorKind::NotFound)?;
        Box::pin(timeout(patience[1], mtls::secure(socket, to, (credentials, peer), &self.record)))
            .await?
    }

    /// Counts a call towards the retry budget.
    pub(crate) fn earn_retry(&self, route: &Route) {
        self.budgets.get(&route.address).iter().for_each(|budget| budget.0.deposit());
    }

    /// Whether the budget allows one more retry. Without it, retries would multiply an outage's load.
    pub(crate) fn spend_retry(&self, route: &Route) -> bool {
        let fresh = || (TpsBudget::new(BUDGET_WINDOW, BUDGET.0, BUDGET.1), 0.0);
        let mut budget = self.budgets.entry(route.address).or_insert_with(fresh);
        budget.1 = now();
        let allowed = budget.0.withdraw();
        if allowed {
            route.stats().retried()
        } else {
            self.usage.refused(Limit::Retries)
        }
        allowed
    }

    /// Makes a socket inside the pod, marked so that the pod's rules do not send it back here.
    pub(crate) fn socket(
        &self,
        make: impl FnOnce() -> io::Result<socket2::Socket>,
    ) -> io::Result<socket2::Socket> {
        self.marked_socket(UPSTREAM_MARK, make)
    }

    pub(crate) fn marked_socket(
        &self,
        mark: u32,
        make: impl FnOnce() -> io::Result<socket2::Socket>,
    ) -> io::Result<socket2::Socket> {
        self.netns.enter_sticky()?;
        let socket = make()?;
        socket.set_mark(mark).map(|()| socket)
    }

    /// Forgets what no longer matters.
    pub(crate) fn sweep(&self) {
        let now = now();
        self.avoided.retain(|_, avoidance| now < avoidance.until + AVOID.1);
        self.budgets.retain(|_, (_, used)| now < *used + BUDGET_WINDOW.as_secs_f64());
        self.sticky.retain(|_, (endpoint, until)| now < *until && !endpoint.is_retired());
    }

    fn avoids(&self, endpoint: &Endpoint, now: Time) -> bool {
        self.avoided.get(&endpoint.id).is_some_and(|avoidance| now < avoidance.until)
    }
}
