//! What every part of the check works from. [`crate::report`] builds it once.

use std::net::IpAddr;

use rhumb_destination_core::{Config, OutboundPolicy};
use rhumb_policy::IpSet;

use crate::{cilium::Cilium, data_plane::ProxyMode, inventory::Inventory};

/// What every part of the check works from.
pub(crate) struct Context<'a> {
    pub(crate) inventory: &'a Inventory,
    pub(crate) config: Config,
    pub(crate) mode: Option<ProxyMode>,
    pub(crate) cilium: Cilium,
    pub(crate) has_linkerd: bool,
    pub(crate) service_ranges: IpSet,
    /// What each policy of `config` excludes.
    pub(crate) excluded: Vec<IpSet>,
}

impl Context<'_> {
    /// The hosts that a policy has pods reach by alias. A name can lead to any address of the Service range.
    pub(crate) fn aliased_by(&self, policy: &OutboundPolicy) -> IpSet {
        match policy.spec.external_domains.is_empty() {
            true => policy.spec.excluded().intersection(&self.service_ranges),
            false => self.service_ranges.clone(),
        }
    }

    /// The hosts that pods reach by alias, under the policies in force and one more.
    pub(crate) fn aliased_with(&self, suggested: &OutboundPolicy) -> IpSet {
        IpSet::union_of(self.policies_with(suggested).map(|policy| self.aliased_by(policy)))
    }

    /// The policies in force, and one more.
    pub(crate) fn policies_with<'a>(
        &'a self,
        suggested: &'a OutboundPolicy,
    ) -> impl Iterator<Item = &'a OutboundPolicy> {
        self.config.policies.iter().map(|policy| &**policy).chain([suggested])
    }

    /// The policies in force that turn the cloak on for every pod.
    pub(crate) fn cloaking(&self) -> impl Iterator<Item = &OutboundPolicy> {
        let policies = self.config.policies.iter().map(|policy| &**policy);
        policies.filter(|policy| policy.spec.cloak && policy.spec.selects_all())
    }

    /// Whether every pod's calls to a host at this address are cloaked.
    pub(crate) fn cloaks(&self, address: IpAddr) -> bool {
        self.config.settings.cloak || self.cloaking().any(|policy| policy.spec.reaches(address))
    }
}
