//! What every part of the check works from. [`crate::report`] builds it once.

use rhumb_destination_core::Config;
use rhumb_policy::IpSet;

use crate::{data_plane::ProxyMode, inventory::Inventory};

/// What every part of the check works from.
pub(crate) struct Context<'a> {
    pub(crate) inventory: &'a Inventory,
    pub(crate) config: Config,
    pub(crate) mode: Option<ProxyMode>,
    pub(crate) has_linkerd: bool,
    pub(crate) service_ranges: IpSet,
    /// What each policy of `config` excludes.
    pub(crate) excluded: Vec<IpSet>,
}
