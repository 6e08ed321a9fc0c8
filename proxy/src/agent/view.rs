//! The agent's copy of the cluster, and what it derives from it. A change costs what it touches.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use rhumb_destination::{
    Change, Config, HandledBy, Name, Object, Pod, Protocol, Service, Settings, Snapshot,
};
use tokio::sync::watch;

use crate::{
    balance::Routes,
    metrics::Metrics,
    mtls::Peers,
    plan::{Planner, ServicePorts},
};

/// The cluster and the policy in force.
#[derive(Default)]
pub(crate) struct Known {
    pub(crate) snapshot: Snapshot,
    pub(crate) config: Config,
}

pub(super) struct View {
    /// Workers read it for each lookup, and can wait for it to change.
    pub(super) known: watch::Sender<Known>,
    ports: ServicePorts,
    node: String,
    /// The pods on this node.
    local: BTreeSet<Name>,
    routes: Arc<Routes>,
    pub(super) peers: Arc<Peers>,
    /// What the operator has been told, so that each thing is said once.
    warnings: BTreeSet<String>,
}

/// What a batch of changes touched.
#[derive(Default)]
struct Touched {
    cluster_ips: BTreeSet<IpAddr>,
    /// Services whose slices changed.
    services: BTreeSet<Name>,
    /// Namespaces where an annotation may have changed what a port speaks.
    namespaces: BTreeSet<String>,
    /// The addresses of pods, which may have started or stopped accepting mTLS.
    peers: BTreeSet<IpAddr>,
    /// Whether the mode of any number of those may have changed.
    modes: bool,
    config: bool,
    rules: bool,
}

impl View {
    pub(super) fn new(node: &str, routes: Arc<Routes>) -> Self {
        Self {
            known: watch::Sender::default(),
            ports: ServicePorts::default(),
            node: node.into(),
            local: BTreeSet::new(),
            routes,
            peers: Arc::default(),
            warnings: BTreeSet::new(),
        }
    }

    pub(super) fn local_pods<'a>(
        &'a self,
        snapshot: &'a Snapshot,
    ) -> impl Iterator<Item = &'a Pod> {
        self.local.iter().filter_map(|name| snapshot.pod(name)).map(|pod| &**pod)
    }

    pub(super) fn planner<'a>(&'a self, Known { snapshot, config }: &'a Known) -> Planner<'a> {
        Planner { snapshot, config, ports: &self.ports }
    }

    /// Applies changes, routes included, and says whether kernel rules may have to follow.
    pub(super) fn apply(
        &mut self,
        settings: &Settings,
        changes: Vec<Change>,
        is_local: impl Fn(&Name) -> bool,
    ) -> bool {
        let mut rules = false;
        self.known
            .clone()
            .send_modify(|known| rules = self.absorb(known, settings, changes, is_local));
        rules
    }

    fn absorb(
        &mut self,
        known: &mut Known,
        settings: &Settings,
        changes: Vec<Change>,
        is_local: impl Fn(&Name) -> bool,
    ) -> bool {
        let config = *settings != known.config.settings;
        let mut touched = Touched { config, modes: config, ..Touched::default() };
        let zone = |known: &Known| known.snapshot.node(&self.node).map(|node| node.zone.clone());
        let old_zone = zone(known);
        let mut old_services = Vec::new();
        for change in changes {
            if let Change::Put(new) = &change {
                self.note(known, new, &mut touched, &is_local);
            }
            let new =
                if let Change::Put(Object::Pod(pod)) = &change { Some(pod.clone()) } else { None };
            if let Some(old) = known.snapshot.apply(change) {
                self.note(known, &old, &mut touched, &is_local);
                match old {
                    Object::Service(service) => old_services.push(service),
                    Object::Pod(pod) => _ = self.local.remove(&pod.name),
                    _ => {}
                }
            }
            self.local.extend(new.filter(|pod| pod.node == self.node).map(|pod| pod.name.clone()));
        }
        if touched.config {
            known.config = Config::resolve(settings, &known.snapshot);
            self.routes.set_aliases(&known.config.aliases);
        }
        if !touched.namespaces.is_empty() {
            let names = known.snapshot.services().map(|service| &service.name);
            touched.services.extend(
                names.filter(|name| touched.namespaces.contains(name.namespace())).cloned(),
            );
        }
        let services: Vec<_> = match zone(known) == old_zone {
            true => {
                touched.services.iter().filter_map(|name| known.snapshot.service(name)).collect()
            }
            false => known.snapshot.services().collect(),
        };
        touched.cluster_ips.extend(services.iter().flat_map(|service| &service.cluster_ips));
        self.refresh_peers(known, &mut touched);
        old_services.iter().for_each(|old| self.remove_routes(known, old));
        for address in touched.cluster_ips {
            self.put_routes(known, address);
            touched.rules |= self.ports.refresh(&known.snapshot, address, &self.node);
        }
        touched.rules || touched.config
    }

    fn refresh_peers(&mut self, Known { snapshot, config }: &Known, touched: &mut Touched) {
        if touched.modes {
            touched.peers.extend(self.peers.announced.iter().map(|peer| *peer.key()));
            touched.peers.extend(snapshot.mtls_peers(&config.settings).map(|(address, _)| address));
        }
        for &address in &touched.peers {
            let identity = snapshot.mtls_identity_at(&config.settings, address);
            match identity {
                Some(identity) => drop(self.peers.announced.insert(address, identity.clone())),
                None => drop(self.peers.announced.remove(&address)),
            }
            touched.rules |= self.ports.set_peer(address, identity.is_some());
        }
    }

    /// Logs what is newly wrong or shadowed, and sets the gauges.
    pub(super) fn report(&mut self, more: impl Iterator<Item = String>, metrics: &Metrics) {
        let Known { snapshot, config } = &*self.known.borrow();
        let mut warnings: BTreeSet<_> =
            config.problems.iter().map(ToString::to_string).chain(more).collect();
        let mut shadowed = BTreeSet::new();
        for policy in &config.policies {
            for (address, service) in snapshot.shadowed_by(policy) {
                let (origin, name) = (policy.origin(), &service.name);
                shadowed.insert(name);
                warnings.insert(match config.aliases_of(address) {
                    Some(range) => format!(
                        "{origin} shadows Service {name}: {address} now leads out of the cluster, and its name to {}",
                        range.service_alias(address)
                    ),
                    None => format!(
                        "{origin} covers Service {name} at {address}, which is in no Service range that has \
                         aliases; its ports are refused until --service-cidr includes it"
                    ),
                });
            }
        }
        for range in &config.service_ranges {
            if let Some((address, pod)) =
                snapshot.pods_in(range.network()..=range.broadcast()).next()
            {
                let name = &pod.name;
                warnings.insert(format!("pod {name} has {address}, inside the Service range {range}; overlapping pod ranges are not supported"));
            }
        }
        metrics.services.set(snapshot.services().len() as i64);
        metrics.shadowed_services.set(shadowed.len() as i64);
        warnings.difference(&self.warnings).for_each(|warning| tracing::warn!("{warning}"));
        self.warnings = warnings;
    }

    fn note(
        &self,
        known: &Known,
        object: &Object,
        touched: &mut Touched,
        is_local: impl Fn(&Name) -> bool,
    ) {
        let in_service_range =
            |a: &IpAddr| known.config.service_ranges.iter().any(|range| range.contains(a));
        let prefixes = &known.config.settings.alias_prefixes;
        let clashes =
            |a: &IpAddr| prefixes.external.iter().chain(&prefixes.service).any(|p| p.contains(a));
        match object {
            Object::Service(service) => {
                touched.cluster_ips.extend(&service.cluster_ips);
                touched.config |= service.cluster_ips.iter().any(clashes);
            }
            Object::Slice(slice) => drop(touched.services.insert(slice.service.clone())),
            Object::Pod(pod) => {
                touched.cluster_ips.extend(
                    pod.addresses.iter().filter(|a| known.snapshot.service_at(**a).is_some()),
                );
                // One that is not announced can take an address from one that is, or give it back.
                touched.peers.extend(&pod.addresses);
                if pod.annotations.opaque_ports.is_some() {
                    touched.namespaces.insert(pod.name.namespace().into());
                }
                touched.config |= pod.addresses.iter().any(clashes);
                touched.rules |= is_local(&pod.name)
                    || pod.node == self.node
                    || pod.addresses.iter().any(in_service_range);
            }
            Object::Namespace(namespace) => {
                touched.rules = true;
                touched.modes |= namespace.annotations.mtls.is_some();
                if namespace.annotations.opaque_ports.is_some() {
                    touched.namespaces.insert(namespace.name.to_string());
                }
            }
            Object::Authorization(_) => touched.rules = true,
            Object::Node(_) | Object::ServiceCidr(_) | Object::Policy(_) => touched.config = true,
        }
    }

    /// Removes the routes of an old version of a Service that nothing has now.
    fn remove_routes(&self, known: &Known, old: &Service) {
        for &address in &old.cluster_ips {
            let now = known
                .snapshot
                .service_at(address)
                .filter(|service| service.steward == HandledBy::Mesh);
            for port in old
                .ports
                .iter()
                .filter(|port| now.is_none_or(|s| s.port(port.number, Protocol::Tcp).is_none()))
            {
                self.routes.remove(SocketAddr::new(address, port.number));
            }
        }
    }

    fn put_routes(&self, known: &Known, address: IpAddr) {
        let Some(service) =
            known.snapshot.service_at(address).filter(|s| s.steward == HandledBy::Mesh)
        else {
            return;
        };
        for port in service.ports.iter().filter(|port| port.protocol == Protocol::Tcp) {
            let backends = known.snapshot.backends(service, address, port, Some(&self.node));
            self.routes.put(
                SocketAddr::new(address, port.number),
                &service.name,
                (known.snapshot.app_protocol(service, port, &backends), service.affinity),
                &backends,
            );
        }
    }
}
