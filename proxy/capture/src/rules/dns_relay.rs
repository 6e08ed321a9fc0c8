//! The base table's rules that send a pod's lookups to the destination service while no agent captures them.
//!
//! They translate, and a resolver that keeps its port would keep one NAT entry alive for ever. So UDP lookups are
//! tracked in a conntrack zone of their own. Only these rules put a packet in that zone, so an entry counts for
//! nothing once they have gone, and an entry from before them cannot take a lookup past them.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use super::common::{accept_non_syn, lookup};
use crate::{
    marks::{LOOPBACK_MARK, UPSTREAM_MARK},
    nft::table::{Action, Chain, Hook, Match, Rule, TCP, UDP},
};

const RELAY_ZONE: u16 = 0x4001;
/// After an agent's capture, and before the base table's refusal.
const RELAY_PRIORITY: i32 = -116;

/// For some nameservers, where their lookups go over UDP, and over TCP.
pub(super) type Relays = BTreeMap<IpAddr, [SocketAddr; 2]>;

/// The rules that put UDP lookups in the zone. They belong after an agent's capture, and before conntrack.
pub(super) fn separation(relays: &Relays) -> Vec<Rule> {
    relays
        .keys()
        .map(|&nameserver| Rule(unserved(UDP, nameserver), Action::Zone(RELAY_ZONE)))
        .collect()
}

/// The chain that sends lookups on.
pub(super) fn translation(relays: &Relays) -> Chain {
    let mut rules = vec![accept_non_syn()];
    for (&nameserver, &[udp, tcp]) in relays {
        rules.push(Rule(unserved(UDP, nameserver), Action::Translate(udp)));
        rules.push(Rule(unserved(TCP, nameserver), Action::Translate(tcp)));
    }
    Chain::new("relay_lookups", Hook::NatOutput, RELAY_PRIORITY, rules)
}

/// A lookup that is neither captured nor the agent's own.
fn unserved(protocol: u8, nameserver: IpAddr) -> Vec<Match> {
    let unmarked = [UPSTREAM_MARK, LOOPBACK_MARK].map(Match::NotMark);
    [&lookup(protocol)[..], &[Match::To(nameserver.into())], &unmarked].concat()
}
