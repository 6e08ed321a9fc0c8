//! The base table's rules that send a pod's lookups to the destination service while no agent captures them.
//!
//! They translate, and a resolver that keeps its port would keep one NAT entry alive for ever. So UDP lookups are
//! tracked in a conntrack zone of their own. Only these rules put a packet in that zone, so an entry counts for
//! nothing once they have gone, and an entry from before them cannot take a lookup past them.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use super::{
    common::{accept_non_syn, lookup},
    pod_network::PodNetwork,
};
use crate::{
    marks::{LOOPBACK_MARK, UPSTREAM_MARK},
    nft::{
        ruleset::Ruleset,
        table::{Action, Chain, Hook, Match, Rule, TCP, UDP},
    },
};

const RELAY_ZONE: u16 = 0x4001;
/// After an agent's capture and the pod's own raw chains, and before conntrack.
const ZONE_PRIORITY: i32 = -299;
/// After an agent's capture, and before the base table's refusal.
const RELAY_PRIORITY: i32 = -116;

impl PodNetwork {
    /// Adds the rules to a base table that refuses lookups.
    pub(super) fn relay_lookups(
        &self,
        ruleset: &mut Ruleset,
        relays: &BTreeMap<IpAddr, [SocketAddr; 2]>,
    ) {
        let served = [UPSTREAM_MARK, LOOPBACK_MARK]
            .map(|mark| Rule(vec![Match::Mark(mark)], Action::Accept));
        let mut separate =
            [&[Rule(vec![Match::Protocol(TCP)], Action::Accept)], &served[..]].concat();
        let mut translate = [&[accept_non_syn()], &served[..]].concat();
        for (&nameserver, &[udp, tcp]) in relays {
            let asks = |protocol| [lookup(protocol), vec![Match::To(nameserver.into())]].concat();
            separate.push(Rule(asks(UDP), Action::Zone(RELAY_ZONE)));
            translate.extend([
                Rule(asks(UDP), Action::Translate(udp)),
                Rule(asks(TCP), Action::Translate(tcp)),
            ]);
            ruleset.lead("lookups", &asks(UDP), &[], Action::Accept);
        }
        let for_guests = Chain::new(
            "separate_lookups_guests",
            Hook::FilterPrerouting,
            ZONE_PRIORITY,
            separate.clone(),
        );
        self.add_for_guests(ruleset, for_guests);
        ruleset.table.chains.extend([
            Chain::new("separate_lookups", Hook::FilterOutput, ZONE_PRIORITY, separate),
            Chain::new("relay_lookups", Hook::NatOutput, RELAY_PRIORITY, translate),
        ]);
    }
}
