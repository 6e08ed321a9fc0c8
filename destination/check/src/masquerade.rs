//! Other components that masquerade pods' traffic. They are named, and left alone.
//!
//! This is one section of [`crate::report`].

use rhumb_destination_core::masquerade::{Masquerade, is_config_key};
use rhumb_policy::IpSet;
use serde_json::Value;

use crate::{
    context::Context,
    finding::{Finding, Level},
    inventory::Inventory,
    json::{each, text, words},
};

/// The user's ConfigMap, and the one that AKS keeps as it wants it. ip-masq-agent merges the two.
pub(crate) const AKS_CONFIG_MAPS: [&str; 2] =
    ["kube-system/azure-ip-masq-agent-config", "kube-system/azure-ip-masq-agent-config-reconciled"];

pub(crate) fn has_aks_agent(inventory: &Inventory) -> bool {
    inventory.all("DaemonSet").any(|(name, _)| name.as_str() == "kube-system/azure-ip-masq-agent")
}

pub(crate) fn findings(context: &Context<'_>) -> Vec<Finding> {
    others(context).into_iter().chain(kept_in_vain(context)).collect()
}

/// The hosts that should see pods' own addresses, and that AKS's ip-masq-agent gives the node's.
fn kept_in_vain(context @ Context { inventory, config, .. }: &Context<'_>) -> Option<Finding> {
    has_aks_agent(inventory).then_some(())?;
    let maps =
        inventory.all("ConfigMap").filter(|(name, _)| AKS_CONFIG_MAPS.contains(&name.as_str()));
    let entries = maps.filter_map(|(_, map)| map["data"].as_object()).flatten();
    let files = entries
        .filter(|(key, _)| is_config_key(key))
        .map(|(key, file)| (key.into(), file.as_str().unwrap_or_default().into()));
    let masqueraded = Masquerade::default().after_reading(&Ok(files.collect())).destinations?;
    let keeping = config
        .policies
        .iter()
        .filter(|policy| policy.spec.keep_pod_address || config.settings.keep_pod_address);
    let kept = IpSet::union_of(keeping.map(|policy| context.aliased_by(policy)));
    Finding::new(
        Level::Warn,
        "masquerade",
        "despite keepPodAddress, AKS's ip-masq-agent gives these hosts the node's address",
    )
    .about(kept.intersection(&masqueraded.iter().map(|cidr| **cidr).collect()).cidrs())
    .fix(format!("add them to nonMasqueradeCIDRs in the ConfigMap {}", AKS_CONFIG_MAPS[0]))
    .if_any()
}

fn others(Context { inventory, config, .. }: &Context<'_>) -> Option<Finding> {
    let sets = inventory.scheduled_daemon_sets().filter(|(name, set)| {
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
        return None;
    }
    let others = others.join(" and ");
    let fix = match has_aks_agent(inventory) {
        true => format!(
            "AKS puts its own back if it is removed, so empty masquerade.configMaps, and list what is exempt in the ConfigMap {}",
            AKS_CONFIG_MAPS[0]
        ),
        false => "turn one of the two off".into(),
    };
    Some(match config.settings.masquerade {
        None => Finding::new(Level::Ok, "masquerade", format!("masquerade is left to {others}")),
        Some(_) => Finding::new(
            Level::Warn,
            "masquerade",
            format!(
                "rhumb masquerades, but so does {others}, whose rules run first and are left alone"
            ),
        )
        .fix(fix),
    })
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
