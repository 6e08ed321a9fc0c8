//! The tables that decide what reaches a pod: mTLS goes to the agent, and plaintext meets a filter.
//!
//! A sending agent marks its SYN. The receiving pod translates only marked SYNs to its agent, which
//! connects on to the application from the client's own address and port. The mark only steers:
//! the certificate authenticates.

use std::{net::SocketAddr, ops::RangeInclusive};

use super::common::{LIVE_TABLES, accept_non_syn, owned_table};
use crate::{
    marks::{DELIVERY_MARK, LOOPBACK_MARK},
    nft::{
        nftables::Nftables,
        table::{Action, Chain, Hook, Match, Ranges, Rule, Table},
    },
};

/// The table that outlives the agent.
pub const INBOUND_TABLE: &str = "rhumb_inbound";
/// Another, for a pod that has been called with mTLS.
pub const DELIVERY_TABLE: &str = "rhumb_delivery";

/// The chain of the plaintext filters.
pub(super) const GATE_CHAIN: &str = "gate";
pub(super) const GATE_PRIORITY: i32 = -10;

/// The DSCP of a SYN that opens mTLS. It is from the pool for local use.
pub const MTLS_DSCP: u8 = 0x17;
/// Its window too, since some networks clear DSCP. A prime, so no multiple of a segment size.
const MTLS_WINDOW: u16 = 64_237;
/// The window of a SYN that the node has masqueraded, and that the pod is to refuse. Also a prime.
pub(crate) const REFUSED_WINDOW: u16 = 64_231;
pub(crate) const MARKED: [Match; 2] = [Match::Dscp(MTLS_DSCP), Match::Window(MTLS_WINDOW)];

/// Their flows have the addresses and ports of the clients' own, and so need a conntrack zone.
pub(crate) const DELIVERY_ZONE: u16 = 0x4000;
/// Marks the flows that an agent has taken.
pub(crate) const ACCEPTED_MARK: u32 = 0x5000;
/// Marks those that it has taken after the pod's own NAT translated them.
pub(crate) const TRANSLATED_MARK: u32 = 0x6000;
/// What a plaintext filter lets by: all but SYNs, the pod's own, and those that are on their way to an agent.
pub(crate) const NOT_PLAINTEXT: [Match; 4] = [
    Match::MidStream,
    Match::FromLoopback,
    Match::FlowMark(ACCEPTED_MARK),
    Match::Mark(LOOPBACK_MARK),
];

/// What plaintext callers meet on a range of TCP ports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlaintextFilter {
    /// The ports.
    pub ports: RangeInclusive<u16>,
    /// The sources that are let in.
    pub allowed: Ranges,
    /// Whether the others are refused. If not, they are only logged.
    pub enforced: bool,
}

/// What must stay true of a pod's inbound connections while no agent runs.
#[derive(Clone, Debug, Default)]
pub struct InboundRules {
    /// The plaintext filters. Other ports are open.
    pub gates: Vec<PlaintextFilter>,
}

/// Whether the kernel lets a rule set a SYN's window. In a user namespace, recent ones do not.
pub fn can_set_window(nftables: &Nftables) -> bool {
    nftables.accepts(&[Chain::new("window", Hook::FilterForward, 0, vec![set_window()])])
}

impl InboundRules {
    /// The table.
    pub fn table(self) -> Table {
        let mut table =
            Table { name: INBOUND_TABLE.into(), comment: "rhumb".into(), ..Table::default() };
        // Later than a live table. The application would get a TLS handshake.
        table.chains =
            vec![Chain::new("refuse_unserved", Hook::NatPrerouting, 105, marked(Action::Refuse))];
        if self.gates.iter().any(|filter| filter.enforced) {
            let enforced = self.gates.iter().filter(|filter| filter.enforced);
            let rules = plaintext(&mut table, enforced, Action::Refuse);
            table.chains.push(Chain::new(GATE_CHAIN, Hook::FilterInput, GATE_PRIORITY, rules));
        }
        table
    }
}

/// The table that deliveries need. It sees every packet that the pod sends, so a pod gets it only
/// when it is first called with mTLS. It outlives the agent, whose last resets need it too.
pub fn delivery_table() -> Table {
    let zone = Rule(vec![Match::Mark(DELIVERY_MARK)], Action::Zone(DELIVERY_ZONE));
    // The application's replies are addressed to the client, but are for the agent.
    let divert = Rule(vec![Match::ReplyInZone(DELIVERY_ZONE)], Action::Mark(LOOPBACK_MARK));
    let chains = vec![
        Chain::new("separate", Hook::FilterOutput, -300, vec![zone]),
        Chain::new("divert", Hook::RouteOutput, -150, vec![divert]),
    ];
    Table { name: DELIVERY_TABLE.into(), comment: "rhumb".into(), chains, ..Table::default() }
}

/// The table that gives mTLS to the agent's listeners, and goes when it does.
pub fn accepting_table(listeners: &[SocketAddr]) -> Table {
    let rules = listeners.iter().flat_map(|to| marked(Action::Take(*to, ACCEPTED_MARK))).collect();
    Table {
        // After the pod's own NAT, so that a caller with mTLS goes where any other would.
        chains: vec![Chain::new("take", Hook::NatPrerouting, 100, rules)],
        ..owned_table(format!(
            "{LIVE_TABLES}mtls_{}",
            listeners.first().map_or(0, SocketAddr::port)
        ))
    }
}

/// The rules that do `otherwise` to each plaintext SYN that its filter does not allow.
pub(crate) fn plaintext<'a>(
    table: &mut Table,
    gates: impl Iterator<Item = &'a PlaintextFilter>,
    otherwise: Action,
) -> Vec<Rule> {
    let mut rules: Vec<_> = NOT_PLAINTEXT.map(|pass| Rule(vec![pass], Action::Accept)).into();
    rules.push(Rule(vec![Match::Opening, Match::Window(REFUSED_WINDOW)], otherwise.clone()));
    rules.extend(filter_rules(table, &[], gates, &otherwise));
    rules
}

/// The node's rules for a pod's plaintext filters. A pod lets its node in, for the kubelet's probes, so the
/// node must stop what it would forward under its own address: a NodePort's clients, say.
///
/// No rule can refuse a packet this late. If `asks_pod`, the node marks it for the pod to refuse and log.
/// Otherwise it drops it.
pub(crate) fn masqueraded(
    table: &mut Table,
    pods: &[(Ranges, Vec<PlaintextFilter>)],
    asks_pod: bool,
) -> Vec<Rule> {
    let otherwise = if asks_pod { Action::SetWindow(REFUSED_WINDOW) } else { Action::Drop };
    let mut rules = vec![accept_non_syn()];
    for (addresses, gates) in pods {
        let pod = [Match::ForwardedAndMasqueraded, Match::ToSet(set(table, addresses))];
        rules.extend(filter_rules(table, &pod, gates.iter().filter(|g| g.enforced), &otherwise));
    }
    // The pod deals with these: it takes them for mTLS, or refuses them.
    rules.splice(1..1, MARKED.map(|mark| Rule(vec![Match::Opening, mark], Action::Accept)));
    rules
}

fn filter_rules<'a>(
    table: &mut Table,
    when: &[Match],
    gates: impl Iterator<Item = &'a PlaintextFilter>,
    otherwise: &Action,
) -> Vec<Rule> {
    let rules = gates.flat_map(|filter| {
        let there = [&[Match::Opening, Match::Ports(filter.ports.clone())], when].concat();
        let allowed = [there.clone(), vec![Match::FromSet(set(table, &filter.allowed))]].concat();
        [Rule(allowed, Action::Accept), Rule(there, otherwise.clone())]
    });
    rules.collect()
}

/// The name of the table's set of these ranges, which is added if need be.
pub(crate) fn set(table: &mut Table, ranges: &Ranges) -> String {
    if let Some((name, _)) = table.ranges.iter().find(|(_, known)| known == ranges) {
        return name.clone();
    }
    let name = format!("gate{}", table.ranges.len());
    table.ranges.push((name.clone(), ranges.clone()));
    name
}

/// A marked SYN for this pod itself, and not one that it forwards.
fn marked(action: Action) -> Vec<Rule> {
    MARKED.map(|mark| Rule(vec![Match::Opening, mark, Match::Local], action.clone())).into()
}

/// The node's rule that gives a marked SYN its second mark.
pub(crate) fn set_window() -> Rule {
    Rule(vec![Match::Opening, Match::Dscp(MTLS_DSCP)], Action::SetWindow(MTLS_WINDOW))
}
