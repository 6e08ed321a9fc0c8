//! Finds out what a pod has done to its own network that rhumb's rules cannot make up for.
//!
//! The agent looks when it enrols a pod, and every two seconds from then on, since an init container sets
//! up its firewall only after the pod's rules are in. What it finds goes into the pod's status.

use std::fs;

use ipnet::IpNet;

use crate::{
    error::Error,
    legacy_iptables,
    netlink::route::link_index,
    netns::Netns,
    nft::{nftables::Nftables, pod_firewall::Obstacles},
};

/// The links by which Kata, and KubeVirt's bridge binding, hand a pod's packets to a virtual machine.
const VM_LINKS: [&str; 2] = ["tap0_kata", "eth0-nic"];

/// What was last seen of one pod's own network.
#[derive(Default)]
pub struct OwnNetwork {
    /// Whether its traffic is a virtual machine's or gVisor's, and passes none of the pod's netfilter.
    pub is_sandboxed: bool,
    obstacles: Obstacles,
    /// The generation of its nftables at which `obstacles` were read.
    generation: Option<u32>,
    legacy_drops: Vec<String>,
    has_legacy_nat: bool,
}

impl OwnNetwork {
    /// Looks again. `nftables` are the pod's.
    pub fn refresh(
        &mut self,
        pod: &Netns,
        host_netns: &Netns,
        nftables: &Nftables,
        has_addresses: bool,
    ) -> Result<(), Error> {
        let generation = nftables.generation().map_err(Error::Read)?;
        if generation != self.generation {
            self.obstacles = nftables.obstacles().map_err(Error::Read)?;
            self.generation = generation;
        }
        pod.run_in(host_netns, || {
            self.legacy_drops = legacy_iptables::default_drops();
            self.has_legacy_nat = legacy_iptables::has_nat_table();
            // gVisor takes the pod's addresses for itself, and reads the link through a packet socket.
            let reads_link = || {
                fs::read_to_string("/proc/thread-self/net/packet")
                    .is_ok_and(|all| all.lines().count() > 1)
            };
            self.is_sandboxed = VM_LINKS.iter().any(|name| link_index(name).is_some())
                || (!has_addresses && reads_link());
        })
    }

    /// Whether its own NAT may send its callers on.
    pub fn may_forward_callers(&self) -> bool {
        self.obstacles.has_prerouting_chain || self.has_legacy_nat
    }

    /// Whether its own rules may stop a flow that rhumb has translated.
    pub fn has_obstacles(&self) -> bool {
        self.warning(std::iter::empty()).is_some()
    }

    /// What the pod's owner has to change, if anything. `aliases` are the ranges that stand for outside hosts.
    pub fn warning(&self, aliases: impl Iterator<Item = IpNet>) -> Option<String> {
        let Obstacles { default_drops, untracking, .. } = &self.obstacles;
        if let Some(chain) = untracking.first() {
            return Some(format!(
                "its own chain `{chain}` turns conntrack off, so Service aliases and mTLS cannot work; limit that \
                 notrack rule to the traffic that needs it"
            ));
        }
        let chains: Vec<_> = default_drops
            .iter()
            .chain(&self.legacy_drops)
            .take(4)
            .map(|chain| format!("`{chain}`"))
            .collect();
        (!chains.is_empty()).then(|| {
            format!(
                "its own firewall drops by default in {}, and may block Services, aliases and mTLS; allow `ct status dnat` \
                 (iptables: `--ctstate DNAT`, with the comment rhumb), the interface lo, the marks 0x1000 to 0x4000, and \
                 traffic to 127.0.0.1{}",
                chains.join(" and "),
                aliases.map(|range| format!(", {range}")).collect::<String>(),
            )
        })
    }
}
