//! Other components that masquerade pods' traffic. They are named, and left alone.
//!
//! This is one section of [`crate::report`].

use serde_json::Value;

use crate::{
    context::Context,
    finding::{Finding, Level},
    json::{each, text, words},
};

pub(crate) fn findings(Context { inventory, config, .. }: &Context<'_>) -> Vec<Finding> {
    let sets = inventory.all("DaemonSet").filter(|(name, set)| {
        name.local().contains("ip-masq-agent")
            || each(set, "/spec/template/spec/containers").any(masquerades)
    });
    let mut others: Vec<_> = sets.map(|(name, _)| format!("DaemonSet {name}")).collect();
    let pools = inventory.all("IPPool").filter(|(_, pool)| pool["spec"]["natOutgoing"] == true);
    others.extend(pools.map(|(name, _)| format!("Calico's IPPool {name}")));
    let cilium = inventory
        .config_map("cilium-config")
        .filter(|map| text(map, "/enable-ipv4-masquerade") == "true");
    others.extend(cilium.map(|_| "Cilium".to_owned()));
    if others.is_empty() {
        return Vec::new();
    }
    let others = others.join(" and ");
    vec![match config.settings.masquerade {
        None => Finding::new(Level::Ok, "masquerade", format!("masquerade is left to {others}")),
        Some(_) => Finding::new(
            Level::Warn,
            "masquerade",
            format!(
                "rhumb masquerades, but so does {others}, whose rules run first and are left alone"
            ),
        )
        .fix("turn one of the two off"),
    }]
}

fn masquerades(container: &Value) -> bool {
    let leaves_it = |variable: &Value| {
        text(variable, "/name") == "AWS_VPC_K8S_CNI_EXTERNALSNAT"
            && text(variable, "/value") == "true"
    };
    text(container, "/image").contains("ip-masq-agent")
        // Flannel's flag.
        || words(container).any(|word| matches!(word, "--ip-masq" | "--ip-masq=true"))
        || (text(container, "/name") == "aws-node" && !each(container, "/env").any(leaves_it))
}
