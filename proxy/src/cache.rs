//! The agent's copy of the cluster, and what it derives from it. A change costs what it touches.
//!
//! The control loop gives it each update. It publishes the new balancers to the workers, and lends a
//! [`Planner`] to the reconciler.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use rhumb_dataplane::{
    ClusterState, PeerMap, Peers, PortOptions, Publisher, ServiceTable, Subscriber,
};
use rhumb_destination::{
    AppProtocol, Change, Config, EndpointSlice, HandledBy, Membership, Name, Object, Pod, Protocol,
    Service, Settings, Uid,
};

use rhumb_policy::PortSet;

use crate::{
    metrics::Metrics,
    plan::{
        Planner,
        declared::DeclaredPorts,
        ports::{ServicePorts, SetEdit},
    },
    policies::PolicyCache,
};

pub(crate) struct ClusterCache {
    /// The control loop's own copy. Workers read the clone of it that was last published.
    pub(crate) state: ClusterState,
    published: Publisher<ClusterState>,
    ports: ServicePorts,
    declared: DeclaredPorts,
    /// The Service ports that are kept off the kernel path, whatever their annotations.
    pub(crate) proxied_ports: PortSet,
    /// The ClusterIPs and pod addresses that the last update touched.
    pub(crate) changed: BTreeSet<IpAddr>,
    policies: PolicyCache,
    node: String,
    /// The pods that are this node's whatever the snapshot says.
    named: BTreeSet<Name>,
    /// The pods on this node.
    local: BTreeSet<Name>,
    services: Arc<ServiceTable>,
    pub(crate) peers: Arc<Peers>,
    /// The pods that are announced as accepting mTLS.
    announced: PeerMap,
    /// The Service of each endpoint outside the pod network, by its address and EndpointSlice. If another
    /// Service is given that address, this one is left to kube-proxy.
    outside_endpoints: BTreeMap<(IpAddr, Name), Name>,
    /// What has been logged, so that each thing is said once.
    warnings: BTreeSet<String>,
    /// Whether an AuthorizationPolicy calls for a pass even if its namespace has no pod on this node.
    pub(crate) follows_every_policy: bool,
}

/// What a batch of changes touched.
#[derive(Default)]
struct Touched {
    cluster_ips: BTreeSet<IpAddr>,
    /// Services whose slices changed.
    services: BTreeSet<Name>,
    /// Namespaces where an annotation may have changed what a port speaks.
    namespaces: BTreeSet<String>,
    /// Namespaces whose mTLS mode may have changed.
    modes_in: BTreeSet<String>,
    /// The addresses of pods, which may have started or stopped accepting mTLS.
    peers: BTreeSet<IpAddr>,
    /// Whether the mTLS mode of any number of pods may have changed.
    modes: bool,
    /// Whether the policy in force has to be worked out again.
    config: bool,
    /// Whether any table may have to change. The shared sets are edited without that.
    rules: bool,
}

impl ClusterCache {
    pub(crate) fn new(node: &str, named: BTreeSet<Name>, services: Arc<ServiceTable>) -> Self {
        let mut state = ClusterState::default();
        state.snapshot.set_socket_balancer(node, false);
        Self {
            state,
            published: Publisher::default(),
            announced: PeerMap::default(),
            ports: ServicePorts::default(),
            declared: DeclaredPorts::default(),
            proxied_ports: PortSet::default(),
            changed: BTreeSet::new(),
            policies: PolicyCache::default(),
            node: node.into(),
            named,
            local: BTreeSet::new(),
            services,
            peers: Arc::default(),
            outside_endpoints: BTreeMap::new(),
            warnings: BTreeSet::new(),
            follows_every_policy: false,
        }
    }

    pub(crate) fn subscribe(&self) -> Subscriber<ClusterState> {
        self.published.subscribe()
    }

    pub(crate) fn local_pods(&self) -> impl Iterator<Item = &Pod> {
        self.local.iter().filter_map(|name| self.state.snapshot.pod(name)).map(|pod| &**pod)
    }

    /// How many addresses in the cluster are called with mTLS.
    pub(crate) fn announced(&self) -> usize {
        self.announced.len()
    }

    pub(crate) fn planner(&self) -> Planner<'_> {
        let ClusterState { snapshot, config, policies } = &self.state;
        Planner { snapshot, config, ports: &self.ports, declared: &self.declared, policies }
    }

    /// The edits that the shared sets need for the changes since the last call.
    pub(crate) fn take_set_edits(&mut self) -> Vec<SetEdit> {
        self.ports.take_edits()
    }

    pub(crate) fn has_socket_balancer(&self) -> bool {
        self.state.snapshot.own_node_has_socket_balancer()
    }

    /// Records whether a socket balancer covers the node's pods, and returns whether that has changed.
    pub(crate) fn set_socket_balancer(&mut self, has_one: bool) -> bool {
        let has_changed = self.state.snapshot.set_socket_balancer(&self.node, has_one);
        if has_changed {
            self.published.publish(self.state.clone());
        }
        has_changed
    }

    /// Applies changes and publishes the result to the workers. Returns whether any table may have to follow.
    pub(crate) fn apply(&mut self, settings: &Settings, changes: Vec<Change>) -> bool {
        let config = *settings != self.state.config.settings;
        let mut touched = Touched { config, modes: config, ..Touched::default() };
        let (old_zone, lacked_slices) = (self.zone(), self.state.snapshot.missing_slices());
        let mut old_services = Vec::new();
        let mut new_slices = BTreeMap::new();
        for change in changes {
            if let Change::Put(new) = &change {
                self.note(new, &mut touched);
            }
            let new =
                if let Change::Put(Object::Pod(pod)) = &change { Some(pod.clone()) } else { None };
            let slice = if let Change::Put(Object::Slice(slice)) = &change {
                Some(slice.clone())
            } else {
                None
            };
            if let Some(old) = self.state.snapshot.apply(change) {
                self.note(&old, &mut touched);
                match old {
                    Object::Service(service) => old_services.push(service),
                    Object::Pod(pod) => {
                        self.local.remove(&pod.name);
                    }
                    Object::Slice(slice) => {
                        for endpoint in &slice.endpoints {
                            self.outside_endpoints.remove(&(endpoint.address, slice.name.clone()));
                        }
                        new_slices.remove(&slice.name);
                    }
                    _ => {}
                }
            }
            new_slices.extend(slice.map(|slice| (slice.name.clone(), slice)));
            self.local.extend(new.filter(|pod| pod.node == self.node).map(|pod| pod.name.clone()));
        }
        if touched.config {
            self.state.config = Config::resolve(settings, &self.state.snapshot).into();
            self.services.set_aliases(&self.state.config.aliases);
        }
        if touched.config || touched.rules {
            let ClusterState { snapshot, config, policies } = &mut self.state;
            *policies =
                self.policies.refresh(config, snapshot, self.local.union(&self.named)).into();
        }
        for namespace in &touched.namespaces {
            let services = self.state.snapshot.services_of(namespace);
            touched.services.extend(services.map(|service| service.name.clone()));
        }
        // Only now is the Service range known.
        for slice in new_slices.values() {
            self.note_outside_endpoints(slice);
        }
        for &address in &touched.cluster_ips {
            let from = self.outside_endpoints.range((address, Name::default())..);
            let slices = from.take_while(|((other, _), _)| *other == address);
            touched.services.extend(slices.map(|(_, service)| service.clone()));
        }
        // Topology hints depend on the zone, so a new zone can change any Service's endpoints.
        let changed_services: Vec<_> = match self.zone() == old_zone {
            true => touched
                .services
                .iter()
                .filter_map(|name| self.state.snapshot.service(name))
                .collect(),
            false => self.state.snapshot.services().collect(),
        };
        touched
            .cluster_ips
            .extend(changed_services.iter().flat_map(|service| &service.cluster_ips));
        self.refresh_peers(&mut touched);
        old_services.iter().for_each(|old| self.remove_balancers(old));
        for &address in &touched.cluster_ips {
            self.put_balancers(address);
            let changed = self.ports.refresh(&self.state.snapshot, address, &self.node);
            touched.rules |= changed.base
                || (changed.any && self.policies.excludes(address))
                || (changed.empty && self.policies.has_cloak());
        }
        self.changed = &touched.cluster_ips | &touched.peers;
        self.published.publish(self.state.clone());
        touched.rules || touched.config || self.state.snapshot.missing_slices() != lacked_slices
    }

    fn note_outside_endpoints(&mut self, slice: &EndpointSlice) {
        // A pod on its node's network may have an address in the Service range too.
        let ranges = &self.state.config.service_ranges;
        let outside = slice.endpoints.iter().filter(|endpoint| {
            endpoint.uid == Uid::from("")
                || ranges.iter().any(|range| range.contains(&endpoint.address))
        });
        for endpoint in outside {
            self.outside_endpoints
                .insert((endpoint.address, slice.name.clone()), slice.service.clone());
        }
    }

    fn refresh_peers(&mut self, touched: &mut Touched) {
        let ClusterState { snapshot, config, .. } = &self.state;
        if touched.modes {
            touched.peers.extend(self.announced.keys());
            touched.peers.extend(snapshot.mtls_peers(&config.settings).map(|(address, _)| address));
        }
        let pods = touched.modes_in.iter().flat_map(|namespace| snapshot.pods_of(namespace));
        touched.peers.extend(pods.flat_map(|pod| &pod.addresses));
        for &address in &touched.peers {
            let identity = snapshot.mtls_identity_at(&config.settings, address);
            match identity {
                Some(identity) => self.announced.insert(address, identity.clone()),
                None => self.announced.remove(&address),
            };
            self.ports.set_peer(address, identity.is_some());
        }
        self.peers.set_announced(self.announced.clone());
    }

    /// Logs what is newly wrong or shadowed, and counts the shadowed Services.
    pub(crate) fn report(&mut self, more: impl Iterator<Item = String>, metrics: &Metrics) {
        let ClusterState { snapshot, config, .. } = &self.state;
        let mut warnings: BTreeSet<_> =
            config.problems.iter().map(ToString::to_string).chain(more).collect();
        warnings.extend(snapshot.missing_slices().map(String::from));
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
        metrics.shadowed_services.set(shadowed.len() as i64);
        warnings.difference(&self.warnings).for_each(|warning| tracing::warn!("{warning}"));
        self.warnings = warnings;
    }

    fn has_pod_in(&self, namespace: &str) -> bool {
        self.local.iter().chain(&self.named).any(|pod| pod.namespace() == namespace)
    }

    fn zone(&self) -> Option<String> {
        self.state.snapshot.node(&self.node).map(|node| node.zone.to_string())
    }

    /// Records what depends on an object. It is called for both the old and the new version.
    fn note(&self, object: &Object, touched: &mut Touched) {
        let in_service_range =
            |a: &IpAddr| self.state.config.service_ranges.iter().any(|range| range.contains(a));
        touched.config |= self.state.config.depends_on(object);
        touched.rules |= self.state.snapshot.egress_depends_on(&self.state.config.settings, object);
        match object {
            Object::Service(service) => touched.cluster_ips.extend(&service.cluster_ips),
            Object::Slice(slice) => {
                touched.services.insert(slice.service.clone());
                // The cluster DNS's endpoints decide whose lookups are captured.
                let service = self.state.snapshot.service(&slice.service);
                touched.rules |=
                    service.is_some_and(|service| service.steward == HandledBy::Cluster);
            }
            Object::Pod(pod) => {
                touched.cluster_ips.extend(
                    pod.addresses.iter().filter(|a| self.state.snapshot.service_at(**a).is_some()),
                );
                // One that is not announced can take an address from one that is, or give it back.
                touched.peers.extend(&pod.addresses);
                if pod.annotations.opaque_ports.is_some() {
                    touched.namespaces.insert(pod.name.namespace().into());
                }
                touched.rules |= self.named.contains(&pod.name)
                    || pod.node == self.node
                    || pod.addresses.iter().any(in_service_range);
            }
            Object::Namespace(namespace) => {
                // The CNI plugin has a list of the labelled ones, whether or not they have a pod here.
                let is_labelled =
                    namespace.membership(&self.state.config.settings) != Membership::Out;
                touched.rules |= is_labelled || self.has_pod_in(namespace.name.as_str());
                if namespace.annotations.mtls.is_some() {
                    touched.modes_in.insert(namespace.name.to_string());
                }
                if namespace.annotations.opaque_ports.is_some()
                    || namespace.annotations.proxied_ports().is_some()
                {
                    touched.namespaces.insert(namespace.name.to_string());
                }
            }
            Object::Authorization(policy) => {
                touched.rules |=
                    self.has_pod_in(policy.name.namespace()) || self.follows_every_policy
            }
            Object::Node(node) => touched.rules |= node.name.as_str() == self.node,
            Object::ServiceCidr(_) | Object::Policy(_) => {}
        }
    }

    /// Removes the balancers of an old version of a Service that nothing has now.
    fn remove_balancers(&self, old: &Service) {
        for &address in &old.cluster_ips {
            let now = self
                .state
                .snapshot
                .service_at(address)
                .filter(|service| service.steward == HandledBy::Mesh);
            for port in old
                .ports
                .iter()
                .filter(|port| now.is_none_or(|s| s.port(port.number, Protocol::Tcp).is_none()))
            {
                self.services.remove(SocketAddr::new(address, port.number));
            }
        }
    }

    fn put_balancers(&mut self, address: IpAddr) {
        self.declared.forget(address);
        let Some(service) =
            self.state.snapshot.service_at(address).filter(|s| s.steward == HandledBy::Mesh)
        else {
            return;
        };
        for port in service.ports.iter().filter(|port| port.protocol == Protocol::Tcp) {
            let mut backends =
                self.state.snapshot.backends(service, address, port, Some(&self.node));
            // Connections that are open already must not dial these either.
            backends.retain(|backend| !self.state.snapshot.is_contested(backend));
            let options = PortOptions {
                app: self.state.snapshot.app_protocol(service, port, &backends),
                affinity: service.affinity,
                is_proxied: self.proxied_ports.contains(port.number)
                    || self.state.snapshot.is_kept_in_proxy(service, port.number),
            };
            let address = SocketAddr::new(address, port.number);
            self.services.put(address, &service.name, options, &backends);
            self.services.put_routes(address, service, port);
            if options.app == AppProtocol::Opaque && !options.is_proxied {
                self.declared.insert(address, service.name.namespace());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rhumb_destination::{Node, OutboundPolicy};
    use rhumb_fixtures::objects::deployment;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_change_elsewhere_needs_no_pass_and_leaves_each_pods_policy_where_it_is() {
        let pod = Name::from("shop/test");
        let mut cache = ClusterCache::new("here", [pod.clone()].into(), Arc::default());
        let settings =
            Settings { service_cidrs: vec!["10.0.0.0/16".parse().unwrap()], ..Settings::default() };
        let mut put = |objects: Vec<Object>| {
            let needs_pass = cache.apply(&settings, objects.into_iter().map(Change::Put).collect());
            (needs_pass, cache.take_set_edits().len(), Arc::as_ptr(&cache.state.policies[&pod]))
        };
        let policy = |name: &str, spec| {
            let spec = serde_json::from_value(spec).unwrap();
            vec![Object::Policy(Arc::new(OutboundPolicy { name: name.into(), spec }))]
        };
        let node = |name: &str| {
            vec![Object::Node(Arc::new(Node { name: name.into(), ..Node::default() }))]
        };
        let (.., merged) = put(policy("all", json!({"exclude": [{"cidr": "10.0.1.9"}]})));
        assert_eq!(put(deployment(1)), (false, 2, merged));
        assert_eq!(put(node("there")), (false, 0, merged));

        assert_eq!(put(deployment(9)), (true, 2, merged), "it is shadowed");
        assert_eq!(put(node("here")), (true, 0, merged));
        let others = json!({"exclude": [{"cidr": "10.0.2.0/24"}], "podSelector": {"matchLabels": {"a": "b"}}});
        assert_eq!(put(policy("others", others)), (true, 0, merged));
    }
}
