//! What Cilium's settings mean for rhumb.
//!
//! This is one section of [`crate::report`]. It reads the ConfigMap `cilium-config`, and so tells what was asked for.
//! Each agent finds out what is really in force on its node.

use rhumb_destination_core::{HandledBy, Protocol};
use serde_json::Value;

use crate::{
    data_plane,
    finding::{
        Finding,
        Level::{Fail, Warn},
    },
    inventory::Inventory,
    json::text,
};

/// The settings that matter.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cilium {
    /// Whether pods' ClusterIPs are replaced inside `connect()`.
    pub(crate) balances_pods_sockets: bool,
    /// Whether pods' packets skip the node's netfilter.
    pub(crate) has_bpf_host_routing: bool,
}

impl Cilium {
    /// All false where there is no Cilium, or its settings could not be read.
    pub(crate) fn of(inventory: &Inventory) -> Self {
        let is_on = |key| is_on(inventory, key);
        let replaces_kube_proxy = is_on("kube-proxy-replacement");
        // Cilium falls back to legacy routing by itself if it has to masquerade with iptables.
        let masquerades =
            ["enable-ipv4-masquerade", "enable-ipv6-masquerade"].into_iter().any(is_on);
        let needs_netfilter =
            (masquerades && !is_on("enable-bpf-masquerade")) || is_on("enable-ipsec");
        Self {
            balances_pods_sockets: (replaces_kube_proxy || is_on("bpf-lb-sock"))
                && !is_on("bpf-lb-sock-hostns-only"),
            has_bpf_host_routing: replaces_kube_proxy
                && !is_on("enable-host-legacy-routing")
                && !needs_netfilter,
        }
    }
}

fn settings(inventory: &Inventory) -> Option<&Value> {
    inventory.config_map("cilium-config")
}

/// Older releases spell one setting `strict`.
fn is_on(inventory: &Inventory, key: &str) -> bool {
    settings(inventory)
        .is_some_and(|map| matches!(text(map, &format!("/{key}")), "true" | "strict"))
}

/// Whether Cilium runs here and enforces NetworkPolicy.
pub(crate) fn enforces_policy(inventory: &Inventory) -> bool {
    match settings(inventory) {
        Some(map) => text(map, "/enable-policy") != "never",
        None => data_plane::cilium(inventory).next().is_some(),
    }
}

pub(crate) fn findings(inventory: &Inventory, cilium: Cilium) -> Vec<Finding> {
    let finding = |applies: bool, level, message: &str, fix: &str| {
        applies.then(|| Finding::new(level, "cilium", message).fix(fix))
    };
    let is_unread = settings(inventory).is_none() && data_plane::cilium(inventory).next().is_some();
    let found = [
        finding(
            is_unread,
            Warn,
            "Cilium runs here, and its settings could not be read",
            "ask for the right to get the ConfigMap cilium-config, or add it to the dump",
        ),
        finding(
            cilium.has_bpf_host_routing,
            Fail,
            "Cilium's BPF host routing is not supported: pods' calls skip the node's nftables, so they cannot \
             reach company hosts in the Service range",
            "set bpf.hostLegacyRouting=true in Cilium's chart; on AKS, turn eBPF host routing off",
        ),
        finding(
            is_on(inventory, "install-no-conntrack-iptables-rules"),
            Fail,
            "Cilium hides pods' calls from the node's conntrack, so they cannot reach company hosts in the Service range",
            "set installNoConntrackIptablesRules=false in Cilium's chart",
        ),
        finding(
            is_on(inventory, "cni-exclusive"),
            Fail,
            "Cilium takes other plugins out of the CNI configuration, so new pods would start before they are enrolled",
            "set cni.exclusive=false in Cilium's chart",
        ),
        finding(
            cilium.balances_pods_sockets,
            Warn,
            "Cilium's socket balancer covers pods, so rhumb steers them by name. A bare ClusterIP on one of its \
             Service's ports always reaches that Service, whatever is excluded, and Cilium picks the endpoint",
            "call hosts and Services by name, or set socketLB.hostNamespaceOnly=true in Cilium's chart",
        ),
        finding(
            cilium.balances_pods_sockets && has_dns_on_another_port(inventory),
            Fail,
            "the cluster DNS's pods do not listen on port 53, so under the socket balancer rhumb sees no lookup",
            "set socketLB.hostNamespaceOnly=true in Cilium's chart",
        ),
    ];
    found.into_iter().flatten().collect()
}

fn has_dns_on_another_port(Inventory { snapshot, .. }: &Inventory) -> bool {
    let own = snapshot.services().filter(|service| service.steward == HandledBy::Cluster);
    let mut backends = own.filter_map(|service| {
        let port = service.port(53, Protocol::Udp)?;
        Some(snapshot.backends(service, *service.cluster_ips.first()?, port, None))
    });
    backends.any(|backends| backends.iter().any(|backend| backend.address.port() != 53))
}
