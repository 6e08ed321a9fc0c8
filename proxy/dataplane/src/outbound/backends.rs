//! Finds the balancer of a route's backend, and remembers it until the cluster changes.
//!
//! A route names a Service. Looking that name up in a large cluster would cost more than the rest of routing.

use std::{
    net::{IpAddr, SocketAddr},
    sync::{Arc, Weak},
};

use foldhash::HashMap;
use rhumb_destination_core::TableRule;
use rhumb_policy::route::{BackendRef, Rule};

use crate::{
    balance::{service::ServiceBalancer, table::ServiceTable},
    cluster::ClusterState,
    sync::Subscriber,
};

/// The backends that one pod has called on one worker.
pub(crate) struct BackendCache {
    services: Arc<ServiceTable>,
    cluster: Subscriber<ClusterState>,
    /// By the reference's place in memory, and by whether the call is over IPv4.
    found: HashMap<(*const BackendRef, bool), Found>,
}

struct Found {
    /// Weak, since an idle pod does not sweep, and must not keep a deleted Service's metrics.
    balancer: Weak<ServiceBalancer>,
    /// It holds the reference, so no other can come to be in that place.
    _rule: Arc<Rule>,
}

impl BackendCache {
    pub(crate) fn new(services: Arc<ServiceTable>, cluster: Subscriber<ClusterState>) -> Self {
        Self { services, cluster, found: HashMap::default() }
    }

    /// The balancer of one of the rule's backends or mirrors, for a call to `parent`. The error says why it is invalid.
    pub(crate) fn balancer(
        &mut self,
        rule: &TableRule,
        backend: &BackendRef,
        parent: IpAddr,
    ) -> Result<Arc<ServiceBalancer>, String> {
        self.sweep();
        let key = (std::ptr::from_ref(backend), parent.is_ipv4());
        if let Some(balancer) = self.found.get(&key).and_then(|found| found.balancer.upgrade()) {
            return Ok(balancer);
        }
        let balancer = self.look_up(rule, backend, parent)?;
        self.found
            .insert(key, Found { balancer: Arc::downgrade(&balancer), _rule: rule.rule.clone() });
        Ok(balancer)
    }

    /// Forgets them all, if the cluster has changed.
    pub(crate) fn sweep(&mut self) {
        if self.cluster.take_change() {
            self.found.clear();
        }
    }

    fn look_up(
        &self,
        rule: &TableRule,
        backend: &BackendRef,
        parent: IpAddr,
    ) -> Result<Arc<ServiceBalancer>, String> {
        let cluster = self.cluster.load();
        let (service, port) = cluster
            .snapshot
            .route_backend(backend, rule.namespace())
            .map_err(|error| error.to_string())?;
        let address = service.cluster_ip_for(parent);
        let found =
            address.and_then(|address| self.services.at(SocketAddr::new(address, port.number)));
        // The table is changed a moment before the snapshot, so the address may be another Service's by now.
        let found = found.filter(|found| found.service == service.name);
        found.ok_or_else(|| format!("the backend {} does not exist", service.name))
    }
}
