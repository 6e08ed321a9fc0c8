//! Which CiliumCIDRGroups an egress rule uses.

use rhumb_destination_core::Name;
use rhumb_policy::Selector;
use serde::Deserialize;
use serde_json::Value;

use crate::{inventory::Inventory, json::each};

pub(super) const KIND: &str = "CiliumCIDRGroup";
/// The JSON pointer of a group's ranges.
pub(super) const CIDRS: &str = "/spec/externalCIDRs";

/// For each of a rule's references, by name or by label, the groups that were found.
pub(super) fn references<'a>(
    inventory: &'a Inventory,
    rule: &Value,
) -> Vec<Vec<(&'a Name, &'a Value)>> {
    let groups_of = |item: &Value| {
        let groups = inventory.all(KIND);
        if let Some(wanted) = item["cidrGroupRef"].as_str() {
            return Some(groups.filter(|(name, _)| name.local() == wanted).collect());
        }
        let selector = Selector::deserialize(item.get("cidrGroupSelector")?).ok()?;
        let selected = groups
            .filter(|(_, group)| selector.matches(|key| group["metadata"]["labels"][key].as_str()));
        Some(selected.collect())
    };
    each(rule, "/toCIDRSet").filter_map(groups_of).collect()
}
