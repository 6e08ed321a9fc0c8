//! Reads the values of Linkerd's chart, from the ConfigMap in which it keeps them.

use serde_json::Value;

use crate::{inventory::Inventory, json::text};

/// Values of Linkerd's chart that apply to every pod, each with its default.
pub(crate) const VALUES: [(&str, &str); 3] = [
    ("proxy.defaultInboundPolicy", "all-unauthenticated"),
    ("proxy.opaquePorts", "25,587,3306,4444,5432,6379,9300,11211"),
    ("proxyInit.ignoreOutboundPorts", "4567,4568"),
];

/// A value of Linkerd's chart, if it is known and is not one of the defaults above.
pub(crate) fn changed_value(inventory: &Inventory, key: &str) -> Option<String> {
    let values: Value =
        serde_saphyr::from_str(text(inventory.config_map("linkerd-config")?, "/values")).ok()?;
    let value = text(&values, &format!("/{}", key.replace('.', "/")));
    (!value.is_empty() && !VALUES.contains(&(key, value))).then(|| value.into())
}
