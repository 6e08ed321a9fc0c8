//! From the snapshot to the kernel rules wanted. Pure, and tested against the classifier.
//!
//! A [`Planner`] returns descriptions of tables. The reconciler decides when to write them, and
//! `rhumb-capture` does the writing.

pub(crate) mod declared;
pub(crate) mod ports;

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
    sync::Arc,
};

use ipnet::IpNet;
use rhumb_capture::{
    Aliases, BaseRules, Cloaked, DataPlane, KubeProxyMode, LiveRules, NodeRules, PodGroup,
    nft::{Port, Ports, TCP},
};
use rhumb_dataplane::PodPolicies;
use rhumb_destination::{Config, Name, PodPolicy, PolicySet, Service, Snapshot};
use rhumb_policy::IpSet;

use self::{
    declared::DeclaredPorts,
    ports::{ServicePorts, kernel_port},
};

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
    /// Whether its ClusterIPs are replaced inside `connect()`, so that only DNS answers can steer it.
    pub(crate) has_socket_balancer: bool,
    /// Whether it is only observed. It then gets DNS capture, and no rule that moves a flow.
    pub(crate) observed: bool,
    /// The first and last port of each range that it leaves to kube-proxy.
    skipped: Vec<(u16, u16)>,
}

/// Which flows to the Service range the node refuses to forward, unless they are cloaked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Refused {
    Nothing,
    /// Those to a Service port that has no endpoints.
    EmptyPorts,
    Everything,
}

impl From<DataPlane> for Refused {
    fn from(data_plane: DataPlane) -> Self {
        match data_plane.kube_proxy {
            Some(KubeProxyMode::Iptables) => Self::EmptyPorts,
            Some(KubeProxyMode::Ipvs) => Self::Nothing,
            None if data_plane.has_cilium => Self::Nothing,
            // kube-proxy may be yet to start.
            Some(KubeProxyMode::Nftables) | None => Self::Everything,
        }
    }
}

/// All that the rules are made from.
pub(crate) struct Planner<'a> {
    pub(crate) snapshot: &'a Snapshot,
    pub(crate) config: &'a Config,
    pub(crate) ports: &'a ServicePorts,
    pub(crate) declared: &'a DeclaredPorts,
    pub(crate) policies: &'a PodPolicies,
}

/// The plans that have been made from one [`Planner`], less what is each pod's own. They are kept by the address of
/// the policy that they were made from, and by whether the pod has another mesh.
#[derive(Default)]
pub(crate) struct CommonPlans(BTreeMap<(*const PodPolicy, bool), (Arc<PodPolicy>, PodPlan)>);

impl Planner<'_> {
    /// Pods that have the same policy share the work, and the memory of their plans, through `common`.
    pub(crate) fn pod(&self, name: &Name, common: &mut CommonPlans) -> PodPlan {
        let Self { snapshot, config, policies, .. } = self;
        let merged = || PolicySet::of(config, snapshot, Some(name)).merge(config).into();
        let policy = policies.get(name).cloned().unwrap_or_else(merged);
        let has_other_mesh = snapshot.has_other_mesh(name);
        let (_, plan) =
            common.0.entry((Arc::as_ptr(&policy), has_other_mesh)).or_insert_with(|| {
                let plan = self.for_policy(&policy);
                (policy, if has_other_mesh { self.beside_other_mesh(plan) } else { plan })
            });
        let is_dns = self.is_dns(name);
        let has_socket_balancer = snapshot.has_socket_balancer(name);
        let aliases_services = has_socket_balancer && !has_other_mesh && !config.aliases.is_empty();
        PodPlan {
            has_socket_balancer,
            has_overlap_rule: plan.has_overlap_rule && !is_dns,
            captures_dns: (plan.captures_dns || aliases_services) && !is_dns,
            skipped: snapshot
                .skipped_ports(name)
                .ranges()
                .map(RangeInclusive::into_inner)
                .collect(),
            ..plan.clone()
        }
    }

    fn for_policy(&self, policy: &PodPolicy) -> PodPlan {
        let Self { snapshot, config, .. } = self;
        let aliased: IpSet = config.aliases.iter().map(|range| range.real).collect();
        // A pod's address outranks a ClusterIP, should the two ranges overlap.
        let pods = aliased.ranges().flat_map(|range| snapshot.pods_in(range));
        let pods: IpSet = pods.map(|(address, _)| IpNet::from(address)).collect();
        let stranded = policy.excluded.without(&aliased);
        let stranded = stranded.ranges().flat_map(|range| snapshot.services_in(range));
        let refused = stranded.flat_map(|(address, service): (_, &Arc<Service>)| {
            service.ports.iter().map(move |port| kernel_port(address, port))
        });
        let refused = refused
            .chain(self.ports.taken.iter().copied().filter(|port| !aliased.contains(port.address)));
        PodPlan {
            has_overlap_rule: policy.has_overlap_rule,
            captures_dns: policy.has_overlap_rule || config.settings.locality_domain.is_some(),
            bypass: if pods.is_empty() {
                policy.bypass.clone()
            } else {
                policy.bypass.union(&pods)
            },
            keep_address: policy.keep_address.clone(),
            cloak: policy.cloak.clone(),
            refused: Arc::new(refused.collect()),
            ..PodPlan::default()
        }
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

    /// All that [`Self::base`] reads beside the plan.
    pub(crate) fn base_inputs(&self) -> (Vec<Aliases>, Ports) {
        (self.aliases(), self.ports.pinned.clone())
    }

    /// `neighbours` are this agent's pods that accept mTLS. None if the pod does not speak it.
    pub(crate) fn live(
        &self,
        plan: &PodPlan,
        id: u16,
        listeners: &[SocketAddr],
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

    /// Whether the pod's live table sends this ClusterIP and port to the agent.
    pub(crate) fn balances(&self, plan: &PodPlan, address: SocketAddr) -> bool {
        let port = Port { address: address.ip(), protocol: TCP, port: address.port() };
        let is_skipped =
            plan.skipped.iter().any(|&(first, last)| (first..=last).contains(&port.port));
        !plan.sidecar && !plan.observed && !is_skipped && self.ports.balanced.contains(&port)
    }

    /// Whether the pod's rules might translate a call to this address. A flow can be translated only once.
    pub(crate) fn may_translate(&self, address: IpAddr) -> bool {
        let ranges = self.config.aliases.iter();
        ranges
            .flat_map(|range| [range.real, range.external, range.service])
            .any(|range| range.contains(&address))
    }

    /// The node's rules, given each pod's addresses, its plan, and what its own table now bypasses.
    pub(crate) fn node<'p>(
        &self,
        pods: impl Iterator<Item = (&'p [IpAddr], &'p PodPlan, &'p IpSet)>,
        refused: Refused,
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
            cloak: cloak.ranges().filter(|_| refused != Refused::Nothing).collect(),
        });
        let cloaked = match refused {
            Refused::EmptyPorts => Cloaked::Only(self.ports.empty.clone()),
            Refused::Everything | Refused::Nothing => Cloaked::All,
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
    pub(crate) fn lacks_cloak(&self, plan: &PodPlan, refused: Refused) -> bool {
        let bare = plan.bypass.without(&plan.cloak);
        match refused {
            Refused::Nothing => false,
            Refused::EmptyPorts => {
                !bare.is_empty() && self.ports.empty.iter().any(|port| bare.contains(port.address))
            }
            Refused::Everything => {
                !bare.is_empty() || (plan.has_overlap_rule && plan.cloak.is_empty())
            }
        }
    }

    pub(crate) fn aliases(&self) -> Vec<Aliases> {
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

#[cfg(test)]
mod tests;
