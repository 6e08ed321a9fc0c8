//! From the snapshot to the kernel rules wanted. Pure, and tested against the classifier.
//!
//! A [`Planner`] returns descriptions of tables. The reconciler decides when to write them, and
//! `rhumb-capture` does the writing.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    ops::RangeInclusive,
    sync::Arc,
};

use ipnet::IpNet;
use rhumb_capture::{
    Aliases, BaseRules, Cloaked, LiveRules, NodeRules, PodGroup,
    nft::{Port, Ports, TCP, UDP},
};
use rhumb_destination::{
    Config, Disposition, HandledBy, Name, Protocol, Service, ServicePort, Snapshot,
};
use rhumb_policy::IpSet;

/// Every Service port, sorted by what happens to it. Kept up to date one Service at a time.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct ServicePorts {
    balanced: Ports,
    passed: Ports,
    pinned: Ports,
    /// The ports that kube-proxy has no endpoints for.
    empty: Ports,
    /// The ports of ClusterIPs that a pod has too.
    taken: Ports,
    /// The pods that are announced as accepting mTLS.
    peers: Ports,
}

/// What one pod's policy comes to, inside the Service ranges.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PodPlan {
    pub(crate) bypass: IpSet,
    keep_address: IpSet,
    pub(crate) cloak: IpSet,
    refused: Ports,
    /// The ports that `bypass` does not apply to, if those are not just the cluster's own.
    pinned: Option<Ports>,
    /// Whether an answer that the agent has not seen could lead to the wrong host.
    pub(crate) has_overlap_rule: bool,
    pub(crate) captures_dns: bool,
    /// Whether its traffic is another mesh's. It then gets only DNS and the external alias.
    pub(crate) sidecar: bool,
    /// Whether it is only observed. It then gets DNS capture, and no rule that moves a flow.
    pub(crate) observed: bool,
    /// The first and last port of each range that it leaves to kube-proxy.
    skipped: Vec<(u16, u16)>,
}

/// All that the rules are made from.
pub(crate) struct Planner<'a> {
    pub(crate) snapshot: &'a Snapshot,
    pub(crate) config: &'a Config,
    pub(crate) ports: &'a ServicePorts,
}

impl ServicePorts {
    /// Notes whether a pod's address is called with mTLS, and says whether that is news.
    pub(crate) fn set_peer(&mut self, address: IpAddr, is_peer: bool) -> bool {
        let host = Port::host(address);
        if self.peers.contains(&host) == is_peer {
            return false;
        }
        let peers = Arc::make_mut(&mut self.peers);
        if is_peer {
            peers.insert(host);
        } else {
            peers.remove(&host);
        }
        true
    }

    /// Brings a ClusterIP's ports up to date, and says whether any set changed.
    pub(crate) fn refresh(&mut self, snapshot: &Snapshot, address: IpAddr, node: &str) -> bool {
        let mut wanted: [BTreeSet<Port>; 5] = Default::default();
        let service = snapshot.service_at(address);
        for (service, port) in
            service.iter().flat_map(|s| s.ports.iter().map(move |port| (s, port)))
        {
            let balanced =
                snapshot.path_to(service, address, port, Some(node)) == Disposition::Balanced;
            let served =
                balanced || !snapshot.backends(service, address, port, Some(node)).is_empty();
            let proxied = service.steward != HandledBy::OtherProxy;
            let belongs_in = [
                balanced,
                !balanced,
                service.steward == HandledBy::Cluster,
                proxied && !served,
                snapshot.pod_at(address).is_some(),
            ];
            for (set, _) in wanted.iter_mut().zip(belongs_in).filter(|(_, belongs)| *belongs) {
                set.insert(kernel_port(address, port));
            }
        }
        let span = Port { address, protocol: 0, port: 0 }..=Port {
            address,
            protocol: u8::MAX,
            port: u16::MAX,
        };
        let Self { balanced, passed, pinned, empty, taken, .. } = self;
        let mut changed = false;
        for (set, wanted) in [balanced, passed, pinned, empty, taken].into_iter().zip(wanted) {
            if !set.range(span.clone()).eq(&wanted) {
                let set = Arc::make_mut(set);
                set.extract_if(span.clone(), |_| true).for_each(drop);
                set.extend(wanted);
                changed = true;
            }
        }
        changed
    }
}

impl Planner<'_> {
    pub(crate) fn pod(&self, name: &Name) -> PodPlan {
        let Self { snapshot, config, .. } = self;
        let aliased: IpSet = config.aliases.iter().map(|range| range.real).collect();
        let everywhere = |on: bool| if on { aliased.clone() } else { IpSet::default() };
        let mut keep_address = everywhere(config.settings.keep_pod_address);
        let mut cloak = everywhere(config.settings.cloak);
        // A pod's address outranks a ClusterIP, should the two ranges overlap.
        let pods = aliased.ranges().flat_map(|range| snapshot.pods_in(range));
        let mut excluded: IpSet = pods.map(|(address, _)| IpNet::from(address)).collect();
        let mut has_overlap_rule = false;
        for policy in config.policies_for(snapshot, Some(name)) {
            let addresses = policy.spec.excluded();
            // A name can lead to any address of the range.
            let reach = if policy.spec.external_domains.is_empty() {
                addresses.intersection(&aliased)
            } else {
                aliased.clone()
            };
            has_overlap_rule |= !reach.is_empty();
            for (set, on) in
                [(&mut keep_address, policy.spec.keep_pod_address), (&mut cloak, policy.spec.cloak)]
            {
                if on {
                    *set = set.union(&reach);
                }
            }
            excluded = excluded.union(&addresses);
        }
        let stranded = excluded.without(&aliased);
        let stranded = stranded.ranges().flat_map(|range| snapshot.services_in(range));
        let refused = stranded.flat_map(|(address, service): (_, &Arc<Service>)| {
            service.ports.iter().map(move |port| kernel_port(address, port))
        });
        let refused = refused
            .chain(self.ports.taken.iter().copied().filter(|port| !aliased.contains(port.address)));
        let is_dns = self.is_dns(name);
        let plan = PodPlan {
            has_overlap_rule: has_overlap_rule && !is_dns,
            captures_dns: (has_overlap_rule || config.settings.locality_domain.is_some())
                && !is_dns,
            sidecar: false,
            pinned: None,
            observed: false,
            skipped: snapshot
                .skipped_ports(name)
                .ranges()
                .map(RangeInclusive::into_inner)
                .collect(),
            bypass: excluded.intersection(&aliased),
            keep_address,
            cloak,
            refused: Arc::new(refused.collect()),
        };
        if snapshot.has_other_mesh(name) { self.beside_other_mesh(plan) } else { plan }
    }

    /// Narrows a plan for a pod whose other mesh sends each Service port to its Service, and carries the rest.
    /// Only the other ports of an excluded ClusterIP go past it, since it would fail those.
    fn beside_other_mesh(&self, plan: PodPlan) -> PodPlan {
        let shadowed = plan.bypass.ranges().flat_map(|range| self.snapshot.services_in(range));
        let shadowed: Vec<_> =
            shadowed.filter(|(address, _)| self.snapshot.pod_at(*address).is_none()).collect();
        let ports = shadowed.iter().flat_map(|(address, service)| {
            service.ports.iter().map(|port| kernel_port(*address, port))
        });
        let alias = |port: Port| {
            Some(Port {
                address: self.config.aliases_of(port.address)?.service_alias(port.address),
                ..port
            })
        };
        PodPlan {
            sidecar: true,
            bypass: shadowed.iter().map(|(address, _)| IpNet::from(*address)).collect(),
            // A call by Service alias would go round the other mesh.
            refused: Arc::new(ports.clone().filter_map(alias).collect()),
            pinned: Some(Arc::new(ports.collect())),
            ..plan
        }
    }

    pub(crate) fn observed_pod(&self, name: &Name) -> PodPlan {
        let sidecar = self.snapshot.has_other_mesh(name);
        PodPlan { observed: true, sidecar, ..PodPlan::default() }
    }

    /// Whether the pod serves the cluster's DNS, whose own lookups are never captured.
    pub(crate) fn is_dns(&self, name: &Name) -> bool {
        self.snapshot.pod(name).is_some_and(|pod| self.snapshot.serves_cluster_dns(pod))
    }

    pub(crate) fn base(&self, plan: &PodPlan, node: u64) -> BaseRules {
        if plan.observed {
            return BaseRules { node, ..BaseRules::default() };
        }
        BaseRules {
            node,
            aliases: self.aliases(),
            pinned: plan.pinned.as_ref().unwrap_or(&self.ports.pinned).clone(),
            bypass: plan.bypass.ranges().collect(),
            refused: plan.refused.clone(),
            refuse_lookups: false,
        }
    }

    /// `neighbours` are this agent's pods that accept mTLS. None if the pod does not speak it.
    pub(crate) fn live(
        &self,
        plan: &PodPlan,
        id: u16,
        listeners: &[std::net::SocketAddr],
        neighbours: Option<&Ports>,
    ) -> LiveRules {
        if plan.sidecar || plan.observed {
            return LiveRules { id, ..LiveRules::default() };
        }
        LiveRules {
            id,
            aliases: self.aliases(),
            balanced: self.ports.balanced.clone(),
            passed: self.ports.passed.clone(),
            skipped: plan.skipped.iter().map(|&(first, last)| first..=last).collect(),
            peers: neighbours
                .iter()
                .flat_map(|&own| [own.clone(), self.ports.peers.clone()])
                .collect(),
            listeners: listeners.into(),
        }
    }

    /// The node's rules, given each pod's addresses, its plan, and what its own table now bypasses.
    pub(crate) fn node<'p>(
        &self,
        pods: impl Iterator<Item = (&'p [IpAddr], &'p PodPlan, &'p IpSet)>,
        iptables: bool,
    ) -> NodeRules {
        let mut groups: BTreeMap<_, Vec<IpNet>> = BTreeMap::new();
        for (addresses, plan, bypassed) in pods {
            let key = (plan.bypass.intersection(bypassed), &plan.keep_address, &plan.cloak);
            groups.entry(key).or_default().extend(addresses.iter().copied().map(IpNet::from));
        }
        let groups = groups.into_iter().map(|((guarded, keep_address, cloak), pods)| PodGroup {
            pods: IpSet::from_iter(pods).ranges().collect(),
            guarded: guarded.ranges().collect(),
            keep_address: keep_address.ranges().collect(),
            cloak: cloak.ranges().collect(),
        });
        let cloaked = match iptables {
            true => Cloaked::Only(self.ports.empty.clone()),
            false => Cloaked::All,
        };
        NodeRules {
            aliases: self.aliases(),
            groups: groups.collect(),
            cloaked,
            gated: Vec::new(),
            sets_window: false,
        }
    }

    /// Whether kube-proxy would refuse some of what this plan sends past it uncloaked.
    pub(crate) fn lacks_cloak(&self, plan: &PodPlan, iptables: bool) -> bool {
        let bare = plan.bypass.without(&plan.cloak);
        if !iptables && plan.has_overlap_rule && plan.cloak.is_empty() {
            return true;
        }
        !bare.is_empty()
            && (!iptables || self.ports.empty.iter().any(|port| bare.contains(port.address)))
    }

    fn aliases(&self) -> Vec<Aliases> {
        let ranges = self.config.aliases.iter();
        ranges
            .map(|range| Aliases {
                real: range.real,
                external: range.external,
                service: range.service,
            })
            .collect()
    }
}

fn kernel_port(address: IpAddr, port: &ServicePort) -> Port {
    Port { address, protocol: protocol_number(port.protocol), port: port.number }
}

fn protocol_number(protocol: Protocol) -> u8 {
    match protocol {
        Protocol::Tcp => TCP,
        Protocol::Udp => UDP,
        Protocol::Sctp => 132,
    }
}

#[cfg(test)]
mod tests;
