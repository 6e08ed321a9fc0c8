//! Asks the kernel what carries Services on the node. The node's rules depend on the answer.

use crate::{legacy_iptables, netlink::route::link_index, nft::nftables::Nftables};

/// What carries Services and pods' packets on a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DataPlane {
    /// None if the node has none of kube-proxy's rules.
    pub kube_proxy: Option<KubeProxyMode>,
    /// Whether Cilium runs here, beside kube-proxy or in its place.
    pub has_cilium: bool,
}

/// One of kube-proxy's modes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KubeProxyMode {
    /// It refuses what is sent on to a Service port that has no endpoints.
    Iptables,
    /// It refuses or drops whatever is sent on to the Service range.
    Nftables,
    /// Each ClusterIP is an address of the node.
    Ipvs,
}

impl DataPlane {
    /// Looks at the calling thread's namespace, whose nftables are `node`.
    pub fn detect(node: &Nftables) -> Self {
        // IPVS mode has a chain of that name too.
        let has_iptables_chain = || {
            node.has_chain("nat", KUBE_SERVICES) || legacy_iptables::has_nat_chain(KUBE_SERVICES)
        };
        let kube_proxy = if node.has_chain("kube-proxy", "services") {
            Some(KubeProxyMode::Nftables)
        } else if link_index("kube-ipvs0").is_some() {
            Some(KubeProxyMode::Ipvs)
        } else {
            has_iptables_chain().then_some(KubeProxyMode::Iptables)
        };
        Self { kube_proxy, has_cilium: link_index("cilium_host").is_some() }
    }
}

const KUBE_SERVICES: &str = "KUBE-SERVICES";
