//! Which endpoints of a Service a node should use, by kube-proxy's rules.
//!
//! The agent's balancer chooses among these. Following kube-proxy means that enrolment does not change
//! where a call may go.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use smol_str::SmolStr;

use crate::{
    name::{Name, Uid},
    object::{CLUSTER_DNS, Hints, Pod, Service, ServicePort, SliceEndpoint},
    snapshot::Snapshot,
};

/// Somewhere that a Service's traffic can be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Backend {
    /// The address and target port.
    pub address: SocketAddr,
    /// Differs when another pod takes over the address.
    pub uid: Uid,
}

type Candidate<'a> = (&'a SliceEndpoint, u16);

impl Snapshot {
    /// The first Service of a namespace, by name, that has this endpoint. One with a ClusterIP comes before a headless one.
    pub fn service_with(&self, namespace: &str, endpoint: SocketAddr) -> Option<&Arc<Service>> {
        let has_it = |service: &&Arc<Service>| {
            self.slices_of(&service.name).any(|slice| {
                slice.ports.iter().any(|port| port.number == endpoint.port())
                    && slice.endpoints.iter().any(|other| other.address == endpoint.ip())
            })
        };
        let candidates = self.services_of(namespace).filter(has_it);
        candidates.min_by_key(|service| service.cluster_ips.is_empty())
    }

    /// Whether a pod is one of the cluster DNS's own, whose answers go to every pod, enrolled or not.
    pub fn serves_cluster_dns(&self, pod: &Pod) -> bool {
        let is_labelled = pod.name.namespace() == "kube-system"
            && pod.labels.get("k8s-app").is_some_and(|app| app == "kube-dns");
        let names = CLUSTER_DNS.map(Name::from);
        let mut endpoints =
            names.iter().flat_map(|name| self.slices_of(name)).flat_map(|slice| &slice.endpoints);
        is_labelled || endpoints.any(|endpoint| pod.addresses.contains(&endpoint.address))
    }

    /// The backends of one ClusterIP and port, in address order, for a caller on `node`.
    ///
    /// With no node, nothing is narrowed by locality.
    pub fn backends(
        &self,
        service: &Service,
        cluster_ip: IpAddr,
        port: &ServicePort,
        node: Option<&str>,
    ) -> Vec<Backend> {
        let mut all: Vec<Candidate<'_>> = Vec::new();
        for slice in self.slices_of(&service.name) {
            let target =
                slice.ports.iter().find(|p| p.name == port.name && p.protocol == port.protocol);
            let Some(target) = target else { continue };
            let same_family = |e: &&SliceEndpoint| e.address.is_ipv4() == cluster_ip.is_ipv4();
            all.extend(slice.endpoints.iter().filter(same_family).map(|e| (e, target.number)));
        }
        if let Some(node) = node.filter(|_| service.node_local) {
            all.retain(|(endpoint, _)| endpoint.place.node == node);
        }
        let any_ready = all.iter().any(|(endpoint, _)| endpoint.ready);
        all.retain(|(endpoint, _)| if any_ready { endpoint.ready } else { endpoint.draining });
        if let Some(node) = node.filter(|_| any_ready && !service.node_local) {
            let zone = self.node(node).map_or("", |node| &node.zone);
            if !narrow(&mut all, node, |hints| &hints.nodes) {
                narrow(&mut all, zone, |hints| &hints.zones);
            }
        }
        let mut backends: Vec<_> = all
            .into_iter()
            .map(|(e, port)| Backend { address: SocketAddr::new(e.address, port), uid: e.uid })
            .collect();
        backends.sort_unstable();
        backends.dedup_by_key(|backend| backend.address);
        backends
    }
}

/// Keeps the endpoints hinted for `place`, if every one has such hints and some name it.
fn narrow(all: &mut Vec<Candidate<'_>>, place: &str, pick: fn(&Hints) -> &[SmolStr]) -> bool {
    let hinted = |(e, _): &Candidate<'_>| !pick(&e.place.hints).is_empty();
    let here = |(e, _): &Candidate<'_>| pick(&e.place.hints).iter().any(|p| p == place);
    let usable = all.iter().all(hinted) && all.iter().any(here);
    if usable {
        all.retain(here);
    }
    usable
}
