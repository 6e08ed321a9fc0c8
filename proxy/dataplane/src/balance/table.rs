//! Finds the balancer for the address that a pod dialled.
//!
//! The control loop is the only writer. It swaps in a changed map, so a worker's lookup never waits.

use std::{net::SocketAddr, sync::Arc};

use arc_swap::ArcSwap;
use imbl::OrdMap;
use rhumb_destination_core::{AliasRange, Backend, Name, PortRoutes, Reason, Service, ServicePort};

use super::{
    direct::DirectCalls,
    service::{PortOptions, ServiceBalancer},
    stats::SeriesLimiter,
};

/// Every Service port that the agent may be given a connection for. Read for each connection, and for routes' backends.
#[derive(Default)]
pub struct ServiceTable {
    by_address: ArcSwap<OrdMap<SocketAddr, Arc<ServiceBalancer>>>,
    aliases: ArcSwap<Vec<AliasRange>>,
    pub(crate) series: Arc<SeriesLimiter>,
    /// The calls that go to no Service.
    pub direct: DirectCalls,
}

impl ServiceTable {
    /// The balancer for a redirected connection, and the classifier's reason for choosing it.
    pub(crate) fn find(&self, dialled: SocketAddr) -> Option<(Arc<ServiceBalancer>, Reason)> {
        let unaliased = self.aliases.load().iter().find_map(|range| range.cluster_ip(dialled.ip()));
        let (cluster_ip, reason) = match unaliased {
            Some(cluster_ip) => (cluster_ip, Reason::ServiceAlias),
            None => (dialled.ip(), Reason::ClusterIp),
        };
        Some((self.at(SocketAddr::new(cluster_ip, dialled.port()))?, reason))
    }

    /// The balancer for a ClusterIP and port.
    pub(crate) fn at(&self, address: SocketAddr) -> Option<Arc<ServiceBalancer>> {
        self.by_address.load().get(&address).cloned()
    }

    /// Sets the ranges in which an address stands for a ClusterIP.
    pub fn set_aliases(&self, aliases: &[AliasRange]) {
        self.aliases.store(Arc::new(aliases.to_vec()));
    }

    /// Adds or updates a Service port. Backends that it already has keep their estimates.
    pub fn put(
        &self,
        address: SocketAddr,
        service: &Name,
        options: PortOptions,
        backends: &[Backend],
    ) {
        let table = self.by_address.load();
        if let Some(known) = table.get(&address).filter(|known| known.service == *service) {
            return known.update(options, backends);
        }
        let balancer = ServiceBalancer::new(service.clone(), address, Some(self.series.clone()));
        balancer.update(options, backends);
        self.edit(|table| table.insert(address, Arc::new(balancer)));
    }

    /// Gives a Service port its routes. They are built again only if the Service has changed.
    pub fn put_routes(&self, address: SocketAddr, service: &Arc<Service>, port: &ServicePort) {
        let Some(balancer) = self.at(address) else { return };
        let known = balancer.routes.load();
        if known.as_ref().is_some_and(|known| Arc::ptr_eq(&known.service, service)) {
            return;
        }
        let routes = PortRoutes::new(service, port);
        // A swap has to look at every thread, and most ports never have routes.
        if routes.is_some() || known.is_some() {
            balancer.routes.store(routes.map(Arc::new));
        }
    }

    /// Removes a Service port.
    pub fn remove(&self, address: SocketAddr) {
        self.edit(|table| table.remove(&address));
    }

    /// The Service ports that have carried traffic.
    pub fn used(&self) -> Vec<Arc<ServiceBalancer>> {
        self.by_address.load().values().filter(|balancer| balancer.is_used()).cloned().collect()
    }

    /// Swaps in the changed map. `change` returns the balancer that it displaced, if any.
    fn edit(
        &self,
        change: impl FnOnce(
            &mut OrdMap<SocketAddr, Arc<ServiceBalancer>>,
        ) -> Option<Arc<ServiceBalancer>>,
    ) {
        let mut table = OrdMap::clone(&self.by_address.load());
        let displaced = change(&mut table);
        self.by_address.store(Arc::new(table));
        // Connections that are open still hold the old balancer, and must find no endpoint in it.
        if let Some(displaced) = displaced {
            displaced.update(PortOptions::default(), &[]);
            displaced.routes.store(None);
        }
    }
}
