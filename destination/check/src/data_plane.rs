//! How a cluster carries Services, as far as its API objects say.
//!
//! kube-proxy's mode decides which collisions break a call, so most other parts of the check ask for
//! it.

use std::fmt;

use rhumb_destination_core::Name;
use serde::Serialize;
use serde_json::Value;

use crate::{
    inventory::Inventory,
    json::{each, kube_proxy, text, words},
};

/// What turns a ClusterIP into an endpoint. Where nodes differ, the later one counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ProxyMode {
    /// kube-proxy's default.
    Iptables,
    /// kube-proxy, which here refuses or drops the whole Service range.
    Nftables,
    /// kube-proxy, with every ClusterIP as an address of the node.
    Ipvs,
    /// Cilium's kube-proxy replacement.
    Cilium,
}

/// The mode, or the last of them while nodes differ.
pub(crate) fn mode(inventory: &Inventory) -> Option<ProxyMode> {
    let replaces =
        inventory.config_map("cilium-config").map(|map| text(map, "/kube-proxy-replacement"));
    let has_none =
        inventory.has_all("DaemonSet", "daemonsets") && kube_proxies(inventory).next().is_none();
    if matches!(replaces, Some("true" | "strict"))
        || (replaces.is_none() && has_none && cilium(inventory).next().is_some())
    {
        return Some(ProxyMode::Cilium);
    }
    let configured = |names: Vec<Name>| {
        let maps = inventory.all("ConfigMap").filter(|(name, _)| names.contains(name));
        let files =
            maps.filter_map(|(_, map)| map["data"].as_object()).flat_map(|data| data.values());
        let mut documents =
            files.filter_map(|file| serde_saphyr::from_str::<Value>(file.as_str()?).ok());
        let found = documents.find(|file| text(file, "/kind") == "KubeProxyConfiguration")?;
        named(text(&found, "/mode"))
    };
    let running = kube_proxies(inventory).filter_map(|(name, spec, container)| {
        // With a configuration file, kube-proxy ignores the flag.
        match flag(container, "--config") {
            Some(_) => configured(mounted(name, spec).collect()),
            None => named(flag(container, "--proxy-mode").unwrap_or_default()),
        }
    });
    running.max().or_else(|| configured(vec![USUAL_MAP.into()]))
}

/// kubeadm's, which outlasts a kube-proxy that the user may not see.
const USUAL_MAP: &str = "kube-system/kube-proxy";

/// The ConfigMaps that [`mode`] needs.
pub(crate) fn config_maps(inventory: &Inventory) -> impl Iterator<Item = Name> {
    let own = kube_proxies(inventory).flat_map(|(name, spec, _)| mounted(name, spec));
    own.filter(|name| name.local().starts_with("kube-proxy"))
        .chain(cilium(inventory).map(|name| Name::new(name.namespace(), "cilium-config")))
}

/// Each DaemonSet or static pod of kube-proxy, with its pod's spec and its container.
fn kube_proxies(inventory: &Inventory) -> impl Iterator<Item = (&Name, &Value, &Value)> {
    let scheduled = inventory.scheduled_daemon_sets();
    let templates = scheduled.map(|(name, set)| (name, &set["spec"]["template"]["spec"]));
    let pods = inventory.all("Pod").map(|(name, pod)| (name, &pod["spec"]));
    templates.chain(pods).filter_map(|(name, spec)| Some((name, spec, kube_proxy(spec)?)))
}

/// GKE calls its Cilium `anetd`.
pub(crate) fn cilium(inventory: &Inventory) -> impl Iterator<Item = &Name> {
    inventory
        .all("DaemonSet")
        .map(|(name, _)| name)
        .filter(|name| matches!(name.local(), "cilium" | "anetd"))
}

fn mounted<'a>(owner: &'a Name, spec: &'a Value) -> impl Iterator<Item = Name> + 'a {
    let names = each(spec, "/volumes").map(|volume| text(volume, "/configMap/name"));
    names.filter(|name| Name::is_valid_part(name)).map(|name| Name::new(owner.namespace(), name))
}

/// The value of `--flag=VALUE` or `--flag VALUE`.
fn flag<'a>(container: &'a Value, flag: &str) -> Option<&'a str> {
    let mut parts = words(container).flat_map(|word| word.splitn(2, '='));
    parts.find(|part| *part == flag)?;
    Some(parts.next()?.trim_matches(['"', '\'']))
}

fn named(mode: &str) -> Option<ProxyMode> {
    match mode.to_ascii_lowercase().as_str() {
        "" | "iptables" => Some(ProxyMode::Iptables),
        "nftables" => Some(ProxyMode::Nftables),
        "ipvs" => Some(ProxyMode::Ipvs),
        _ => None,
    }
}

impl fmt::Display for ProxyMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Iptables => "kube-proxy in iptables mode",
            Self::Nftables => "kube-proxy in nftables mode",
            Self::Ipvs => "kube-proxy in IPVS mode",
            Self::Cilium => "Cilium in place of kube-proxy",
        })
    }
}
