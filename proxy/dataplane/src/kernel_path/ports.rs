//! The plain TCP ports that one pod calls, and how the kernel should share out each one's connections.
//!
//! Workers note the calls and the failures. The control loop hears that there is news, and asks for the shares.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use rhumb_capture::{KernelFlow, Share};
use tokio::sync::Notify;

use super::counts::KernelConnections;
use crate::{
    balance::{
        endpoint, endpoint::Endpoint, picker::EndpointPicker, service::ServiceBalancer,
        table::ServiceTable,
    },
    clock::{Seconds, Time, now},
    sync::lock,
    workload::Workload,
};

/// The kernel tries a port's endpoints one by one, so a port with more of them stays in the proxy.
const MAX_ENDPOINTS: usize = 250;
/// The most ports that a pod is remembered to have called.
const MAX_CALLED_PORTS: usize = 128;
/// A port's shares follow the estimates for this long after the pod's last call. Then they are equal again.
const ACTIVE_PERIOD: Seconds = 60.0;
/// After a connect has failed, the whole port is the proxy's for this long. The caller's next SYN comes within that,
/// and the proxy tries every endpoint at once, where the kernel would take a further SYN for each.
const FAILOVER_PERIOD: Seconds = 4.0;

/// One pod's ports, shared by the workers and the control loop.
pub struct KernelPorts {
    pub(super) workload: Arc<Workload>,
    pub(super) services: Arc<ServiceTable>,
    connections: KernelConnections,
    picker: Arc<EndpointPicker>,
    called: Mutex<BTreeMap<SocketAddr, CalledPort>>,
    /// The ports that the kernel has now.
    written: Mutex<Vec<SocketAddr>>,
    has_news: AtomicBool,
    /// Wakes the control loop.
    news: Arc<Notify>,
}

#[derive(Clone, Copy, Default)]
struct CalledPort {
    last_call_at: Time,
    proxied_until: Time,
}

impl KernelPorts {
    pub(crate) fn new(
        workload: Arc<Workload>,
        services: Arc<ServiceTable>,
        picker: Arc<EndpointPicker>,
        news: Arc<Notify>,
    ) -> Self {
        let connections = KernelConnections::new(workload.clone(), services.clone());
        let (called, written, has_news) = Default::default();
        Self { workload, services, connections, picker, called, written, has_news, news }
    }

    /// What counts the connections to these ports.
    pub fn connections(&self) -> &KernelConnections {
        &self.connections
    }

    /// The ports that the pod has called, the latest first.
    pub fn called(&self) -> Vec<SocketAddr> {
        let called = lock(&self.called);
        let mut ports = Vec::from_iter(called.keys().copied());
        ports.sort_by_key(|address| Reverse(called[address].last_call_at.to_bits()));
        ports
    }

    /// The ports whose shares change as time passes: those that it has called lately, and those with an endpoint that is
    /// warming up or failing.
    pub fn active(&self) -> BTreeSet<SocketAddr> {
        let is_unsettled = |address: &SocketAddr| {
            self.services.at(*address).is_some_and(|balancer| is_unsettled(&balancer, now()))
        };
        let mut ports =
            BTreeSet::from_iter(lock(&self.written).iter().copied().filter(is_unsettled));
        let called = lock(&self.called);
        ports.extend(
            called.iter().filter(|(_, port)| port.is_active(now())).map(|(address, _)| *address),
        );
        ports
    }

    /// Whether any share may have changed since the last call.
    pub fn take_news(&self) -> bool {
        self.has_news.swap(false, Relaxed)
    }

    /// How to share out the pod's new connections to a ClusterIP and port. None if they need the proxy.
    pub fn shares(&self, address: SocketAddr) -> Option<Vec<Share>> {
        let balancer = self.services.at(address).filter(|balancer| self.suits(balancer))?;
        let (set, now) = (balancer.endpoint_set(), now());
        let (endpoints, port) = (set.endpoints(), lock(&self.called).get(&address).copied());
        let weights = match set.options.affinity {
            // The proxy makes the first choice, when the pod makes its first call.
            Some(_) => {
                let kept = self.picker.sticky_endpoint(&balancer, now)?;
                endpoints.iter().map(|other| f32::from(other.backend.address == kept)).collect()
            }
            None if port.is_some_and(|port| port.is_active(now))
                || is_unsettled(&balancer, now) =>
            {
                endpoint::shares(endpoints, now)
            }
            None => vec![1.0 / endpoints.len() as f32; endpoints.len()],
        };
        let is_failing_over = port.is_some_and(|port| now < port.proxied_until);
        // Only the proxy can find out at no cost to a caller whether such an endpoint is back. With a lone endpoint
        // there is nothing to choose, and the caller gets its refusal.
        let is_proxied = |endpoint: &Endpoint| {
            endpoints.len() > 1 && (is_failing_over || self.picker.has_failed(endpoint, now))
        };
        let share = |(endpoint, weight): (&Arc<Endpoint>, f32)| Share {
            endpoint: endpoint.backend.address,
            weight,
            is_proxied: is_proxied(endpoint),
        };
        Some(endpoints.iter().zip(weights).map(share).collect())
    }

    /// Says which ports the kernel is about to have.
    pub fn set_written(&self, ports: Vec<SocketAddr>) {
        *lock(&self.written) = ports;
        // The control loop then starts to follow those that are active.
        self.announce();
    }

    /// Goes on from an earlier agent's connections: the pod keeps those ports in the kernel, and its affinities.
    pub fn adopt(&self, flows: &[KernelFlow]) {
        let mut flows = Vec::from_iter(flows);
        // An open one comes last, since a closed one may be from before a change of endpoint.
        flows.sort_by_key(|flow| flow.is_open);
        for flow in flows {
            let Some((balancer, _)) = self.services.find(flow.dialled) else { continue };
            balancer.take_as_plain();
            self.note_connection(&balancer, flow.endpoint);
        }
    }

    /// The proxy has made a connection that carries no HTTP. The next one may not need it.
    pub(crate) fn note_proxied(&self, balancer: &ServiceBalancer) {
        if balancer.called_service().is_some() && self.suits(balancer) {
            self.note_call(balancer, |_| {});
        }
    }

    /// The kernel has made a connection.
    pub(super) fn note_connection(&self, balancer: &ServiceBalancer, endpoint: SocketAddr) {
        self.picker.stick_to(balancer, endpoint, now());
        self.note_call(balancer, |_| {});
    }

    /// The kernel has failed to make one.
    pub(super) fn note_failure(&self, balancer: &ServiceBalancer, endpoint: &Endpoint) {
        if !self.picker.has_failed(endpoint, now()) {
            self.picker.connect_failed(endpoint, now());
        }
        self.note_call(balancer, |port| port.proxied_until = now() + FAILOVER_PERIOD);
    }

    pub(super) fn announce(&self) {
        if !self.has_news.swap(true, Relaxed) {
            self.news.notify_one();
        }
    }

    /// Whether the port needs nothing that only the proxy does.
    fn suits(&self, balancer: &ServiceBalancer) -> bool {
        let set = balancer.endpoint_set();
        let takes_mtls = |endpoint: &Arc<Endpoint>| {
            self.workload.expected_peer(endpoint.backend.address.ip()).is_some()
        };
        !set.options.is_proxied
            && balancer.is_plain_tcp()
            && (1..=MAX_ENDPOINTS).contains(&set.endpoints().len())
            && !set.endpoints().iter().any(takes_mtls)
    }

    fn note_call(&self, balancer: &ServiceBalancer, change: impl FnOnce(&mut CalledPort)) {
        let mut called = lock(&self.called);
        let port = called.entry(balancer.address).or_default();
        port.last_call_at = now();
        change(port);
        if called.len() > MAX_CALLED_PORTS {
            let oldest = called.iter().min_by_key(|(_, port)| port.last_call_at.to_bits());
            if let Some((&address, _)) = oldest {
                called.remove(&address);
            }
        }
        self.announce();
    }
}

impl CalledPort {
    fn is_active(self, now: Time) -> bool {
        now < self.last_call_at + ACTIVE_PERIOD
    }
}

fn is_unsettled(balancer: &ServiceBalancer, now: Time) -> bool {
    balancer
        .endpoint_set()
        .endpoints()
        .iter()
        .any(|endpoint| endpoint.learn(|estimate| estimate.is_unsettled(now)))
}
