//! Adds the kernel path's connections to the Service's, the endpoint's and the pod's counters, as a worker does for
//! those that it carries. So the metrics, `top`, `stat` and `edges` need not know which way a connection went.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
};

use rhumb_capture::{KernelCounter, KernelCounts, KernelFlow};
use rhumb_traffic::Peer;

use crate::{
    balance::{endpoint::Endpoint, service::ServiceBalancer, table::ServiceTable},
    detect::DetectedProtocol,
    pod_calls::ConnectionMeter,
    sync::lock,
    workload::Workload,
};

/// Counts one pod's connections on the kernel path.
pub struct KernelConnections {
    workload: Arc<Workload>,
    services: Arc<ServiceTable>,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    /// None while the pod has no table for the kernel path.
    counter: Option<KernelCounter>,
    open: Vec<OpenConnection>,
    /// Whether a connection may have opened or closed since `open` was set.
    may_have_changed: bool,
}

/// Counts as open until it is dropped.
struct OpenConnection {
    balancer: Arc<ServiceBalancer>,
    /// None if it has left its Service.
    endpoint: Option<Arc<Endpoint>>,
    _meter: ConnectionMeter,
}

impl KernelConnections {
    pub(super) fn new(workload: Arc<Workload>, services: Arc<ServiceTable>) -> Self {
        Self { workload, services, counts: Mutex::default() }
    }

    /// Counts by this from now on. With None, the open connections are left for another agent to count.
    pub fn set_counter(&self, counter: Option<KernelCounter>) {
        self.read_counter();
        *lock(&self.counts) = Counts { counter, open: Vec::new(), may_have_changed: true };
    }

    /// Goes on counting the long ones of an earlier agent's connections.
    pub fn adopt(&self, flows: &[KernelFlow]) {
        lock(&self.counts).counter.iter_mut().for_each(|counter| counter.adopt(flows));
    }

    /// Takes in what the kernel has counted, and returns whether [`Self::set_open`] may be out of date.
    pub fn read_counter(&self) -> bool {
        let counts = &mut *lock(&self.counts);
        let Some(Ok(counted)) = counts.counter.as_mut().map(KernelCounter::read) else {
            return false;
        };
        counts.may_have_changed |= !counted.is_empty();
        for ([dialled, to], KernelCounts { opened, sent_bytes, received_bytes }) in counted {
            let Some((balancer, _)) = self.services.find(dialled) else { continue };
            self.count_opened(&balancer, to, opened).add_bytes(sent_bytes, received_bytes);
            if let Some(endpoint) = balancer.endpoint_set().find(to) {
                endpoint.activity().counters.calls += opened;
            }
        }
        counts.may_have_changed
    }

    /// Says which connections are open now.
    pub fn set_open(&self, flows: &[KernelFlow]) {
        let counts = &mut *lock(&self.counts);
        let flows = flows.iter().filter(|_| counts.counter.is_some());
        let open = flows.filter_map(|flow| {
            let (balancer, _) = self.services.find(flow.dialled)?;
            let endpoint = balancer.endpoint_set().find(flow.endpoint);
            balancer.stats().open.fetch_add(1, Relaxed);
            endpoint.iter().for_each(|endpoint| endpoint.add_in_flight_elsewhere(1));
            Some(OpenConnection {
                _meter: self.meter(&balancer, flow.endpoint),
                balancer,
                endpoint,
            })
        });
        counts.open = open.collect();
        counts.may_have_changed = false;
    }

    /// See [`KernelCounter::follow`]. The flow is logged again if the counter is being read now.
    pub(super) fn follow(&self, client: SocketAddr, endpoint: SocketAddr) {
        if let Ok(Counts { counter: Some(counter), .. }) = self.counts.try_lock().as_deref_mut() {
            counter.follow(client, endpoint);
        }
    }

    /// Counts new connections for the Service and the pod. The endpoint counts a call by its outcome.
    pub(super) fn count_opened(
        &self,
        balancer: &ServiceBalancer,
        endpoint: SocketAddr,
        count: u64,
    ) -> ConnectionMeter {
        balancer.stats().connections[DetectedProtocol::Tcp as usize].fetch_add(count, Relaxed);
        let meter = self.meter(balancer, endpoint);
        meter.add_opened(count);
        meter
    }

    pub(super) fn meter(
        &self,
        balancer: &ServiceBalancer,
        endpoint: SocketAddr,
    ) -> ConnectionMeter {
        self.workload.calls.meter(Peer::Proxied {
            called: balancer.address,
            service: Some(balancer.service.clone()),
            endpoint: Some(endpoint),
            mtls: false,
        })
    }
}

impl Drop for OpenConnection {
    fn drop(&mut self) {
        self.balancer.stats().open.fetch_sub(1, Relaxed);
        self.endpoint.iter().for_each(|endpoint| endpoint.add_in_flight_elsewhere(-1));
    }
}
