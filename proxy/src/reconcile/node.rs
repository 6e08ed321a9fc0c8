//! The node's own nftables: the table that takes aliases past kube-proxy, and masquerade.
//!
//! In each pass the reconciler writes masquerade first, and the other table both before and after the
//! pods' rules.

use std::{collections::BTreeSet, net::IpAddr};

use rhumb_capture::{
    Error, KubeProxyMode, MASQUERADE_TABLE, Netns, NodeRules, PlaintextFilter, masquerade_table,
    nft::{Nftables, Ranges},
};
use rhumb_destination::Inbound;
use rhumb_policy::IpSet;

use super::platform::Platform;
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
        Ok(Self { platform: Platform::probe(&nftables, host_netns)?, nftables })
    }

    /// While this is set, the node's tables are left to another agent.
    pub(crate) fn set_standby(&mut self, is_standby: bool) {
        self.nftables.set_standby(is_standby);
    }

    /// Looks at the platform again, and says whether it has changed.
    pub(crate) fn refresh_platform(&mut self, host_netns: &Netns) -> bool {
        self.platform.refresh(&self.nftables, host_netns)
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
        let Platform { data_plane, can_rewrite, .. } = self.platform;
        let is_ipvs = data_plane.kube_proxy == Some(KubeProxyMode::Ipvs);
        // An alias would lead to the Service. With no pods, the node refuses every alias.
        let aliased = if self.platform.is_stuck_behind_ipvs() { &[] } else { pods };
        let aliased = aliased.iter().map(|pod| (&pod.addresses[..], pod.plan, pod.bypassed));
        let rules = NodeRules {
            gated: pods.iter().filter_map(NodePod::filters).collect(),
            sets_window: can_rewrite,
            ..planner.node(aliased, data_plane.into())
        };
        self.nftables.apply_ruleset(rules.ruleset(is_ipvs && can_rewrite, are_filters_current))
    }

    /// Why kube-proxy will refuse some of what these plans exclude, if it will.
    pub(crate) fn cloak_warning<'a>(
        &self,
        planner: &Planner<'_>,
        plans: impl Iterator<Item = &'a PodPlan>,
    ) -> Option<&'static str> {
        let distinct: BTreeSet<_> = plans.collect();
        let lacks_cloak =
            distinct.iter().any(|plan| planner.lacks_cloak(plan, self.platform.data_plane.into()));
        lacks_cloak.then_some(if self.platform.can_rewrite { NEEDS_CLOAK } else { CANNOT_CLOAK })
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
