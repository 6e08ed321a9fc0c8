//! What every part of the check works from. [`crate::report`] builds it once.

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
}
