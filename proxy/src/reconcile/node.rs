//! The node's own nftables: the table that takes aliases past kube-proxy, and masquerade.
//!
//! In each pass the reconciler writes masquerade first, and the other table both before and after the
//! pods' rules.

use std::{collections::BTreeSet, net::IpAddr};

use rhumb_capture::{
    Error, MASQUERADE_TABLE, Netns, NodeRules, PlaintextFilter, Unsupported, can_cloak,
    can_set_window, kube_proxy_uses_iptables, masquerade_table,
    nft::{Nftables, Ranges},
};
use rhumb_destination::Inbound;
use rhumb_policy::IpSet;

use crate::{
    plan::{Planner, PodPlan},
    pod::inbound::plaintext_filters,
};

const NEEDS_CLOAK: &str = "kube-proxy refuses some calls to hosts outside the cluster: those to \
    the address of a Service with no endpoints, and in \
    nftables mode all those to the Service range. Set `cloak` (--cloak) to get them through. \
    The risk: NetworkPolicy and other firewall rules on the node then cannot match \
    those calls by the host's real address";

const CANNOT_CLOAK: &str = "kube-proxy will refuse some excluded addresses, and the cloak cannot work \
    here: this kernel lets no rule rewrite a packet in a user namespace";

pub(crate) struct NodeFirewall {
    nftables: Nftables,
    pub(crate) platform: Platform,
    /// Whether the kernel lets a rule rewrite a packet's destination.
    pub(crate) can_cloak: bool,
    /// Whether the kernel lets a rule set a SYN's window, which is the second mark of mTLS.
    can_set_window: bool,
}

/// What the rules depend on, and can change while the agent runs.
#[derive(PartialEq)]
pub(crate) struct Platform {
    /// The addresses of the node's interfaces.
    pub(crate) addresses: Vec<IpAddr>,
    /// A way of carrying Services that rhumb cannot work with, if the node has one.
    pub(crate) unsupported: Option<Unsupported>,
    kube_proxy_uses_iptables: bool,
}

/// What the node's table needs to know of one pod.
pub(crate) struct NodePod<'a> {
    pub(crate) addresses: Vec<IpAddr>,
    pub(crate) plan: &'a PodPlan,
    /// The addresses that the pod's own table sends as aliases now.
    pub(crate) bypassed: &'a IpSet,
    /// The inbound rules that are in force in the pod. None for a pod that has left the mesh.
    pub(crate) inbound: Option<Inbound>,
}

impl NodeFirewall {
    /// No table is written yet.
    pub(crate) fn open(host_netns: &Netns) -> Result<Self, Error> {
        let nftables = Nftables::open()?;
        let platform = Platform::read(&nftables, host_netns.addresses(host_netns)?);
        Ok(Self {
            platform,
            can_cloak: can_cloak(&nftables),
            can_set_window: can_set_window(&nftables),
            nftables,
        })
    }

    /// While this is set, the node's tables are left to another agent.
    pub(crate) fn set_standby(&mut self, is_standby: bool) {
        self.nftables.set_standby(is_standby);
    }

    /// Looks at the platform again, and says whether it has changed.
    pub(crate) fn refresh_platform(&mut self, host_netns: &Netns) -> bool {
        let addresses =
            host_netns.addresses(host_netns).unwrap_or_else(|_| self.platform.addresses.clone());
        let platform = Platform::read(&self.nftables, addresses);
        let has_changed = platform != self.platform;
        self.platform = platform;
        has_changed
    }

    /// Puts back the tables that someone has changed, and returns their names.
    pub(crate) fn repair(&mut self) -> Result<Vec<String>, Error> {
        self.nftables.repair()
    }

    /// Writes the masquerade table, or removes it if masquerade is off and `is_leader`.
    pub(crate) fn apply_masquerade(
        &mut self,
        planner: &Planner<'_>,
        is_leader: bool,
    ) -> Result<(), Error> {
        let Some(masquerade) = &planner.config.settings.masquerade else {
            if is_leader && self.nftables.tables()?.contains_key(MASQUERADE_TABLE) {
                self.nftables.remove(MASQUERADE_TABLE)?;
            }
            return Ok(());
        };
        // Until a good configuration has been read, whatever rules the node has stay.
        let Some(cidrs) = &masquerade.destinations else { return Ok(()) };
        let destinations: IpSet = cidrs.iter().map(|cidr| **cidr).collect();
        self.nftables.apply(masquerade_table(destinations.ranges().collect()))
    }

    /// `are_filters_current` says that no pod still has an earlier agent's plaintext filters.
    pub(crate) fn apply(
        &mut self,
        planner: &Planner<'_>,
        pods: &[NodePod<'_>],
        are_filters_current: bool,
    ) -> Result<(), Error> {
        // Under IPVS an alias would lead to the Service. With no pods, the node refuses every alias.
        let aliased = if self.platform.unsupported == Some(Unsupported::Ipvs) { &[] } else { pods };
        let aliased = aliased.iter().map(|pod| (&pod.addresses[..], pod.plan, pod.bypassed));
        let rules = NodeRules {
            gated: pods.iter().filter_map(NodePod::filters).collect(),
            sets_window: self.can_set_window,
            ..planner.node(aliased, self.platform.kube_proxy_uses_iptables)
        };
        self.nftables.apply(if are_filters_current {
            rules.table_with_refusals()
        } else {
            rules.table()
        })
    }

    /// Why kube-proxy will refuse some of what these plans exclude, if it will.
    pub(crate) fn cloak_warning<'a>(
        &self,
        planner: &Planner<'_>,
        plans: impl Iterator<Item = &'a PodPlan>,
    ) -> Option<&'static str> {
        let distinct: BTreeSet<_> = plans.collect();
        let lacks_cloak = distinct
            .iter()
            .any(|plan| planner.lacks_cloak(plan, self.platform.kube_proxy_uses_iptables));
        lacks_cloak.then_some(if self.can_cloak { NEEDS_CLOAK } else { CANNOT_CLOAK })
    }
}

impl Platform {
    fn read(nftables: &Nftables, addresses: Vec<IpAddr>) -> Self {
        Self {
            addresses,
            unsupported: Unsupported::detect(nftables),
            kube_proxy_uses_iptables: kube_proxy_uses_iptables(nftables),
        }
    }
}

impl NodePod<'_> {
    /// The pod's addresses and its plaintext filters, if it enforces any.
    ///
    /// A pod lets its node's addresses in, for the kubelet's probes. So the node must filter the clients
    /// that it would forward under its own address, and that exemption is left out here.
    fn filters(&self) -> Option<(Ranges, Vec<PlaintextFilter>)> {
        let filters =
            plaintext_filters(&Inbound { node_addresses: Vec::new(), ..self.inbound.clone()? });
        let addresses = self.addresses.iter().map(|&address| address..=address).collect();
        filters.iter().any(|filter| filter.enforced).then_some((addresses, filters))
    }
}
