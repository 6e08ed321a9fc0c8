//! `rhumb convert`: rhumb's equivalents of the Linkerd resources that it does not read.
//!
//! [`profiles`] makes HTTPRoutes, and [`servers`] makes AuthorizationPolicies. What has no equivalent is named in a
//! note. An authorization that cannot be expressed is left out, so the result never lets in a caller that Linkerd
//! would refuse, except where a note says so.

mod callers;
mod conversion;
mod profile_rule;
mod profiles;
mod servers;
mod shares;
mod trial;

pub use conversion::Conversion;

use crate::{inventory::Inventory, linkerd_values::changed_value};

/// The kinds that are converted, or that only other resources refer to.
const CONVERTED: [&str; 8] = [
    "ServiceProfile",
    "TrafficSplit",
    "HTTPRoute",
    "Server",
    "AuthorizationPolicy",
    "ServerAuthorization",
    "MeshTLSAuthentication",
    "NetworkAuthentication",
];

/// Converts all that a cluster has.
pub fn convert(inventory: &Inventory) -> Conversion {
    let mut conversion = Conversion::default();
    profiles::convert(inventory, &mut conversion);
    trial::check_routes(&inventory.snapshot, &mut conversion);
    servers::convert(inventory, &mut conversion);
    let annotated = inventory.linkerd.annotations.get("config.linkerd.io/default-inbound-policy");
    let chart = changed_value(inventory, "proxy.defaultInboundPolicy")
        .map(|_| "Linkerd's chart".to_owned());
    for user in annotated.into_iter().flatten().chain(&chart) {
        conversion.notes.insert(format!(
            "{user}: its default inbound policy is not converted, so ports with no Server are open"
        ));
    }
    for (kind, name) in inventory.linkerd.objects.keys() {
        if !CONVERTED.contains(&kind.as_str()) {
            conversion.note(kind, name, "it has no equivalent");
        }
    }
    for (what, why) in &inventory.missed {
        conversion
            .notes
            .insert(format!("{what} could not be read, so the result may be incomplete: {why}"));
    }
    conversion
}
