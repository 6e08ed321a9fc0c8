//! Recognises the nodes on which rhumb's rules cannot do their job.
//!
//! It asks the kernel what carries Services on the node. The agent reports the answer in its status.

use std::fmt;

use crate::{netlink::route::link_index, nft::nftables::Nftables};

/// A way of carrying Services that rhumb does not work with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unsupported {
    /// Every ClusterIP is an address of the node, so nothing can be routed past it.
    Ipvs,
    /// A ClusterIP is replaced inside `connect()`, before any rule sees it.
    CiliumSocketBalancing,
}

impl Unsupported {
    /// Looks at the calling thread's namespace, whose nftables are `node`.
    pub fn detect(node: &Nftables) -> Option<Self> {
        let has_kube_proxy = || {
            // Legacy iptables cannot be read here, but it does list its tables.
            let legacy = std::fs::read_to_string("/proc/thread-self/net/ip_tables_names");
            node.has_chain("nat", "KUBE-SERVICES")
                || node.has_chain("kube-proxy", "services")
                || legacy.is_ok_and(|names| names.contains("nat"))
        };
        if link_index("kube-ipvs0").is_some() {
            Some(Self::Ipvs)
        } else {
            (link_index("cilium_host").is_some() && !has_kube_proxy())
                .then_some(Self::CiliumSocketBalancing)
        }
    }
}

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ipvs => {
                "kube-proxy is in IPVS mode, which rhumb cannot get past; excluded addresses inside the \
                 Service range are refused"
            }
            Self::CiliumSocketBalancing => {
                "Cilium replaces kube-proxy here, and its socket balancing takes ClusterIPs before rhumb \
                 sees them; neither exclusions nor balancing can be relied on"
            }
        })
    }
}
