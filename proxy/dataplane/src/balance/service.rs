//! One ClusterIP and port, with the endpoints that it balances over.
//!
//! A connection keeps its balancer for as long as it lasts, and so sees the endpoints change.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock,
        atomic::{AtomicBool, AtomicU8, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::{ArcSwap, ArcSwapOption, Guard};
use rhumb_destination_core::{AppProtocol, Backend, Name, PortRoutes, Uid};

use super::{
    baseline::{Baseline, TrafficClass},
    direct::DirectCalls,
    endpoint::Endpoint,
    ewma::PeakEwma,
    outcome::Outcome,
    stats::{SeriesLimiter, ServiceStats},
};
use crate::{clock::now, detect::DetectedProtocol, sync::lock};

/// A port that declares no protocol counts as plain TCP after this many replies that are not HTTP.
const PLAIN_REPLIES_TO_LEARN: u8 = 3;

/// One ClusterIP and port.
pub struct ServiceBalancer {
    /// The Service. It is empty for a call to a pod's own address.
    pub service: Name,
    /// The ClusterIP and port.
    pub address: SocketAddr,
    /// Whether its last connection turned out to be HTTP.
    carried_http: AtomicBool,
    /// Whether any has.
    has_ever_carried_http: AtomicBool,
    /// How many connections have had a reply that is not HTTP, up to [`PLAIN_REPLIES_TO_LEARN`].
    plain_replies: AtomicU8,
    /// Whether its last TCP server to speak did so before its client.
    pub(crate) servers_greet: AtomicBool,
    endpoint_set: ArcSwap<EndpointSet>,
    /// None for a port with no route, and no annotation for timeouts or retries.
    pub(crate) routes: ArcSwapOption<PortRoutes>,
    /// Made on first use: a node calls few of a large cluster's Services.
    stats: OnceLock<Arc<ServiceStats>>,
    baseline: OnceLock<Box<Mutex<Baseline>>>,
    series: Option<Arc<SeriesLimiter>>,
}

/// How a Service port asks to be treated.
#[derive(Clone, Copy, Default)]
pub struct PortOptions {
    /// What it declares that it speaks.
    pub app: AppProtocol,
    /// How long a pod keeps its endpoint, under ClientIP session affinity.
    pub affinity: Option<Duration>,
    /// Whether it stays in the proxy even if it is plain TCP.
    pub is_proxied: bool,
}

/// What a balancer can choose from, at one moment.
#[derive(Default)]
pub struct EndpointSet {
    pub(crate) options: PortOptions,
    /// Sorted.
    backends: Box<[Backend]>,
    /// One for each backend, made on first use like the balancer's stats.
    endpoints: OnceLock<Box<[Arc<Endpoint>]>>,
}

impl ServiceBalancer {
    /// A balancer with no endpoints yet. With no `series`, its calls are in no metric.
    pub(crate) fn new(
        service: Name,
        address: SocketAddr,
        series: Option<Arc<SeriesLimiter>>,
    ) -> Self {
        let (carried_http, servers_greet, endpoint_set, routes, stats, baseline) =
            Default::default();
        Self {
            service,
            address,
            carried_http,
            has_ever_carried_http: AtomicBool::default(),
            plain_replies: AtomicU8::default(),
            servers_greet,
            endpoint_set,
            routes,
            stats,
            baseline,
            series,
        }
    }

    /// A balancer for one pod's address. It is in no Service's metrics: pods come and go too fast to have series.
    pub(crate) fn direct(address: SocketAddr, app: AppProtocol, calls: &DirectCalls) -> Self {
        let options = PortOptions { app, ..PortOptions::default() };
        let backend = Backend { address, uid: Uid::default() };
        let endpoint = Endpoint::counted_in(
            calls.activity(address).unwrap_or_default(),
            backend,
            PeakEwma::default(),
        );
        let endpoints = OnceLock::from(Box::from([endpoint]));
        let endpoint_set =
            ArcSwap::from_pointee(EndpointSet { options, backends: [backend].into(), endpoints });
        Self { endpoint_set, ..Self::new(Name::default(), address, None) }
    }

    /// None for a call to a pod's own address.
    pub(crate) fn called_service(&self) -> Option<&Name> {
        Some(&self.service).filter(|service| !service.as_str().is_empty())
    }

    /// The endpoints that it has now.
    pub fn endpoint_set(&self) -> Guard<Arc<EndpointSet>> {
        self.endpoint_set.load()
    }

    /// Learns what a connection's first bytes have turned out to be.
    pub(crate) fn note_protocol(&self, protocol: DetectedProtocol) {
        let is_http = protocol != DetectedProtocol::Tcp;
        self.carried_http.store(is_http, Relaxed);
        if is_http {
            self.has_ever_carried_http.store(true, Relaxed);
        }
    }

    /// Whether its next connection is likely to be HTTP.
    pub(crate) fn expects_http(&self) -> bool {
        self.endpoint_set().options.app == AppProtocol::Http || self.carried_http.load(Relaxed)
    }

    /// Notes the first reply on a connection that was taken for plain TCP.
    pub(crate) fn note_reply(&self, is_http: bool) {
        if is_http {
            return self.has_ever_carried_http.store(true, Relaxed);
        }
        let one_more = |count| (count < PLAIN_REPLIES_TO_LEARN).then_some(count + 1);
        let _ = self.plain_replies.fetch_update(Relaxed, Relaxed, one_more);
    }

    /// Takes an earlier agent's word for it.
    pub(crate) fn take_as_plain(&self) {
        self.plain_replies.store(PLAIN_REPLIES_TO_LEARN, Relaxed);
    }

    /// Whether it carries no HTTP, as declared or as learnt. A route says that it is meant to.
    pub(crate) fn is_plain_tcp(&self) -> bool {
        match self.endpoint_set().options.app {
            AppProtocol::Opaque => true,
            AppProtocol::Http => false,
            AppProtocol::Unknown => {
                self.plain_replies.load(Relaxed) == PLAIN_REPLIES_TO_LEARN
                    && !self.has_ever_carried_http.load(Relaxed)
                    && self.routes.load().is_none()
            }
        }
    }

    /// Counts a call that has ended, for the endpoint and for the Service.
    pub(crate) fn count(&self, endpoint: &Endpoint, outcome: Outcome) {
        endpoint.count(outcome);
        self.stats().record(outcome);
    }

    /// What is usual for its calls.
    pub(crate) fn baseline(&self) -> MutexGuard<'_, Baseline> {
        lock(self.baseline.get_or_init(Box::default))
    }

    /// Judges a call of an endpoint's against the other endpoints' calls of the same class.
    pub(crate) fn judge(&self, endpoint: &Endpoint, class: TrafficClass, failed: bool) {
        let mut baseline = self.baseline();
        let lone_failure = baseline.lone_failure(class);
        baseline.observe_outcome(class, endpoint.id, failed);
        drop(baseline);
        if failed {
            return self.judge_failure(endpoint, class);
        }
        endpoint.learn(|estimate| estimate.observe_outcome(now(), false));
        // The first call of a class has nothing to be compared with until the second has ended.
        if let Some(id) = lone_failure.filter(|id| *id != endpoint.id)
            && let Some(first) = self.endpoint_set().endpoints().iter().find(|other| other.id == id)
        {
            self.judge_failure(first, class);
        }
    }

    fn judge_failure(&self, endpoint: &Endpoint, class: TrafficClass) {
        let peer_rate = self.baseline().peer_failure_rate(class, endpoint.id);
        // With no peer to compare it with, the fault may as well be the route's.
        let is_to_blame =
            endpoint.learn(|estimate| estimate.observe_failure(now(), peer_rate.unwrap_or(1.0)));
        if is_to_blame {
            let is_spared = self.is_at_ejection_cap(endpoint);
            endpoint.learn(|estimate| estimate.is_spared = is_spared);
        }
    }

    /// Whether ejecting this endpoint too would leave fewer than half, which the load might then overwhelm.
    fn is_at_ejection_cap(&self, endpoint: &Endpoint) -> bool {
        let set = self.endpoint_set();
        let others = set.endpoints().iter().filter(|other| other.id != endpoint.id);
        others.filter(|other| other.is_ejected()).count() >= (set.endpoints().len() / 2).max(1)
    }

    pub(crate) fn stats(&self) -> &ServiceStats {
        self.stats
            .get_or_init(|| self.series.as_deref().map(SeriesLimiter::allocate).unwrap_or_default())
    }

    pub(crate) fn is_used(&self) -> bool {
        self.stats.get().is_some()
    }

    /// Replaces the endpoints. Those that stay keep their estimates, and those that go are retired.
    pub(crate) fn update(&self, options: PortOptions, backends: &[Backend]) {
        let old = self.endpoint_set.load();
        let endpoints = old.endpoints.get().map_or_else(OnceLock::new, |known| {
            let endpoint = |backend: &Backend| match old.backends.binary_search(backend) {
                Ok(index) => known[index].clone(),
                Err(_) => Endpoint::new(*backend, PeakEwma::joining(now())),
            };
            OnceLock::from(backends.iter().map(endpoint).collect::<Box<_>>())
        });
        let new = Arc::new(EndpointSet { options, backends: backends.into(), endpoints });
        let old = self.endpoint_set.swap(new.clone());
        // This makes the old endpoints if nobody has yet. Otherwise a worker that still holds the old
        // set could make them later, and they would never be retired.
        for endpoint in old.endpoints() {
            endpoint.set_retired(!new.contains(endpoint));
        }
    }
}

impl EndpointSet {
    /// The endpoints, in the order of their addresses.
    pub fn endpoints(&self) -> &[Arc<Endpoint>] {
        let settled = |backend: &Backend| Endpoint::new(*backend, PeakEwma::default());
        self.endpoints.get_or_init(|| self.backends.iter().map(settled).collect())
    }

    pub(crate) fn find(&self, address: SocketAddr) -> Option<Arc<Endpoint>> {
        let index = self.backends.binary_search_by_key(&address, |backend| backend.address).ok()?;
        Some(self.endpoints()[index].clone())
    }

    pub(crate) fn contains(&self, endpoint: &Endpoint) -> bool {
        let (Some(endpoints), Ok(index)) =
            (self.endpoints.get(), self.backends.binary_search(&endpoint.backend))
        else {
            return false;
        };
        endpoints[index].id == endpoint.id
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_of_the_very_first_call_counts_once_a_peer_has_answered_the_second() {
        let cost_after = |has_peer_failed| {
            let address = |host| SocketAddr::from(([10, 0, 0, host], 80));
            let balancer = ServiceBalancer::new(Name::default(), address(9), None);
            let backends = [1, 2].map(|host| Backend { address: address(host), uid: Uid(0) });
            balancer.update(PortOptions::default(), &backends);
            let set = balancer.endpoint_set();
            let [first, peer] = set.endpoints() else { unreachable!() };
            first.learn(|estimate| estimate.observe_latency(now(), 0.0));
            balancer.judge(first, TrafficClass::default(), true);
            balancer.judge(peer, TrafficClass::default(), has_peer_failed);
            first.snapshot().cost.unwrap()
        };
        assert!(cost_after(false) > 100.0 * cost_after(true));
    }
}
