//! Who holds an address of the Service range, other than an ordinary Service.
//!
//! The inventory records this, so that `check` and `reserve` both know what is reserved already.

use std::net::IpAddr;

use serde_json::Value;

use crate::json::text;

/// Marks what `reserve` printed, so that one selector lists or frees it all.
pub(crate) const LABEL: &str = "rhumb.dev/reserved";

/// Who has an address, other than an ordinary Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Holder {
    Reservation,
    Placeholder,
    Foreign,
}

/// The addresses that an object holds for something other than an ordinary Service.
pub(crate) fn holder(kind: &str, object: &Value) -> Option<(IpAddr, Holder)> {
    let is_ours = object["metadata"]["labels"].get(LABEL).is_some();
    let (address, holder) = match kind {
        "Service" if is_ours => ("/spec/clusterIP", Holder::Placeholder),
        "IPAddress" if is_ours => ("/metadata/name", Holder::Reservation),
        "IPAddress" if text(object, "/spec/parentRef/resource") != "services" => {
            ("/metadata/name", Holder::Foreign)
        }
        _ => return None,
    };
    Some((text(object, address).parse().ok()?, holder))
}
