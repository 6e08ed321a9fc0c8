//! One ClusterIP and port, with the endpoints that it balances over.
//!
//! A connection keeps its balancer for as long as it lasts, and so sees the endpoints change.

use std::{
    net::SocketAddr,
    sync::{Arc, OnceLock, atomic::AtomicBool},
    time::Duration,
};

use arc_swap::{ArcSwap, Guard};
use rhumb_destination_core::{AppProtocol, Backend, Name, Uid};

use super::{
    endpoint::Endpoint,
    ewma::PeakEwma,
    outcome::Outcome,
    stats::{SeriesLimiter, ServiceStats},
};
use crate::clock::now;

/// One ClusterIP and port.
pub struct ServiceBalancer {
    /// The Service. It is empty for a call to a pod's own address.
    pub service: Name,
    /// The ClusterIP and port.
    pub address: SocketAddr,
    /// Whether its last connection turned out to be HTTP.
    pub(crate) carried_http: AtomicBool,
    endpoint_set: ArcSwap<EndpointSet>,
    /// Made on first use: a node calls few of a large cluster's Services.
    stats: OnceLock<Arc<ServiceStats>>,
    series: Option<Arc<SeriesLimiter>>,
}

/// How a Service port asks to be treated.
#[derive(Clone, Copy, Default)]
pub struct PortOptions {
    /// What it declares that it speaks.
    pub app: AppProtocol,
    /// How long a pod keeps its endpoint, under ClientIP session affinity.
    pub affinity: Option<Duration>,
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
        let (carried_http, endpoint_set, stats) = Default::default();
        Self { service, address, carried_http, endpoint_set, stats, series }
    }

    /// A balancer for one pod's address. It is in no metric: pods come and go too fast to have series.
    pub(crate) fn direct(address: SocketAddr, app: AppProtocol) -> Self {
        let options = PortOptions { app, affinity: None };
        let backends = [Backend { address, uid: Uid::default() }].into();
        let endpoint_set =
            ArcSwap::from_pointee(EndpointSet { options, backends, endpoints: OnceLock::new() });
        let (carried_http, stats) = Default::default();
        Self { service: Name::default(), address, carried_http, endpoint_set, stats, series: None }
    }

    /// The endpoints that it has now.
    pub fn endpoint_set(&self) -> Guard<Arc<EndpointSet>> {
        self.endpoint_set.load()
    }

    /// Gives the outcome of a call to both of its consumers: the balancer, and the metrics.
    pub(crate) fn record(&self, endpoint: &Endpoint, outcome: Outcome) {
        endpoint.record(outcome);
        self.stats().record(outcome);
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

    fn contains(&self, endpoint: &Endpoint) -> bool {
        let (Some(endpoints), Ok(index)) =
            (self.endpoints.get(), self.backends.binary_search(&endpoint.backend))
        else {
            return false;
        };
        endpoints[index].id == endpoint.id
    }
}
