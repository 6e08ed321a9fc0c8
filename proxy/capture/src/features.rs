//! Finds out which of the kernel features that rhumb uses are missing, and names them.
//!
//! The agent asks once, when it starts. Each probe has the kernel load whatever module it needs, and leaves nothing
//! behind.

use std::{
    fmt, io,
    net::{Ipv4Addr, SocketAddr},
};

use crate::{
    netlink::{conntrack, conntrack_timeouts, routing, sock_diag},
    nft::{
        nftables::Nftables,
        table::{Action, Chain, Hook, Match, Rule, TCP},
    },
};

/// Something that the kernel lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MissingFeature {
    name: &'static str,
    /// What does not work without it. None if no pod can be enrolled.
    loss: Option<&'static str>,
}

const ANY: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 1);

impl MissingFeature {
    /// Probes the calling thread's namespace, whose nftables are `node`.
    pub fn probe(node: &Nftables) -> Vec<Self> {
        let required = |name| Self { name, loss: None };
        if !node.accepts(&[]) {
            return vec![required(
                "nf_tables with owned inet tables (CONFIG_NF_TABLES_INET, in Linux 5.13 or later)",
            )];
        }
        if !node.accepts(&[chain(0, Hook::FilterForward, Vec::new(), Action::Accept)]) {
            return vec![required(
                "the right to add nftables rules on the node, which AKS's eBPF host routing withholds",
            )];
        }
        let expressions = expressions();
        let all: Vec<_> = expressions.iter().map(|(_, chain)| chain.clone()).collect();
        // One transaction does for a kernel that has them all.
        let suspects = if node.accepts(&all) { Vec::new() } else { expressions };
        let refused =
            suspects.into_iter().filter(|(_, chain)| !node.accepts(std::slice::from_ref(chain)));
        let failed = calls().into_iter().filter(|(_, result)| result.is_err());
        refused.map(|(feature, _)| feature).chain(failed.map(|(feature, _)| feature)).collect()
    }

    /// Whether no pod can be enrolled without it.
    pub fn is_required(self) -> bool {
        self.loss.is_none()
    }
}

/// Each feature of nftables, and a chain that needs it.
fn expressions() -> Vec<(MissingFeature, Chain)> {
    use Hook::{FilterOutput, FilterPrerouting, NatOutput, NatPostrouting};
    let tcp = || vec![Match::Protocol(TCP)];
    let unreported =
        Some("observe mode, `rhumb tap`, the kernel path and the log of refused callers");
    let all = [
        ("nft_ct (CONFIG_NFT_CT)", None, FilterOutput, vec![Match::New], Action::Accept),
        (
            "conntrack marks (CONFIG_NF_CONNTRACK_MARK)",
            None,
            FilterOutput,
            vec![Match::FlowMark(1)],
            Action::Accept,
        ),
        (
            "conntrack zones (CONFIG_NF_CONNTRACK_ZONES)",
            None,
            FilterOutput,
            Vec::new(),
            Action::Zone(0),
        ),
        ("nft_nat (CONFIG_NFT_NAT)", None, NatOutput, tcp(), Action::Translate(ANY)),
        ("nft_redir (CONFIG_NFT_REDIR)", None, NatOutput, tcp(), Action::Redirect(ANY)),
        ("nft_masq (CONFIG_NFT_MASQ)", None, NatPostrouting, Vec::new(), Action::Masquerade),
        (
            "nft_reject_inet (CONFIG_NFT_REJECT_INET)",
            None,
            FilterOutput,
            Vec::new(),
            Action::Refuse,
        ),
        ("nft_tproxy (CONFIG_NFT_TPROXY)", None, FilterPrerouting, tcp(), Action::Deliver(ANY)),
        (
            "nft_log, nft_limit or nfnetlink_log (CONFIG_NFT_LOG, CONFIG_NFT_LIMIT, CONFIG_NETFILTER_NETLINK_LOG)",
            unreported,
            FilterOutput,
            Vec::new(),
            Action::Log(0),
        ),
        (
            "nft_numgen (CONFIG_NFT_NUMGEN)",
            Some("the kernel path and egress gateways"),
            FilterOutput,
            vec![Match::OneIn(2)],
            Action::Accept,
        ),
    ];
    let probe = |(index, (name, loss, hook, when, action))| {
        (MissingFeature { name, loss }, chain(index, hook, when, action))
    };
    all.into_iter().enumerate().map(probe).collect()
}

/// Each other feature, and the result of a call that needs it.
fn calls() -> [(MissingFeature, io::Result<()>); 5] {
    let feature = |name, loss| MissingFeature { name, loss };
    let left_open = "closing plaintext connections that a new rule forbids";
    [
        (
            feature("policy routing (CONFIG_IP_MULTIPLE_TABLES)", None),
            routing::rules(Ipv4Addr::UNSPECIFIED.into()).map(drop),
        ),
        (
            feature(
                "nf_conntrack_netlink (CONFIG_NF_CT_NETLINK)",
                Some("the kernel path, and closing and forgetting connections when a rule changes"),
            ),
            conntrack::probe(),
        ),
        (
            feature(
                "nfnetlink_cttimeout (CONFIG_NF_CT_NETLINK_TIMEOUT)",
                Some(
                    "the kernel path, and excluded connections that are half closed for over a minute",
                ),
            ),
            conntrack_timeouts::half_closed_seconds().map(drop),
        ),
        (
            feature("tcp_diag (CONFIG_INET_DIAG)", Some("copying an application's socket options")),
            sock_diag::probe_listing(),
        ),
        (feature("CONFIG_INET_DIAG_DESTROY", Some(left_open)), sock_diag::probe_closing()),
    ]
}

/// A chain whose one rule is never reached by a packet, since it is deleted in the transaction that adds it.
fn chain(index: usize, hook: Hook, when: Vec<Match>, action: Action) -> Chain {
    Chain::new(&format!("probe{index}"), hook, 0, vec![Rule(when, action)])
}

impl fmt::Display for MissingFeature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)?;
        self.loss.map_or(Ok(()), |loss| write!(f, ", which is needed for {loss}"))
    }
}
