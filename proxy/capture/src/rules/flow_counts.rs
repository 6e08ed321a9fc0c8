//! Has the kernel count the flows of a pod that never meet the agent, and copy out its DNS answers.
//!
//! The counting is in NAT chains, which see only a flow's first packet. These rules change no flow.

use super::{
    common::{FIRST_NAT, LIVE_TABLES, accept_non_syn, owned_table},
    inbound::NOT_PLAINTEXT,
};
use crate::{
    marks::{AGENT_PRIORITY, KERNEL_PATH, UPSTREAM_MARK},
    nft::{
        ruleset::{CountedBy, Extension, Ruleset},
        table::{Action, DNS_PORT, Hook, Match, Rule, TCP, UDP},
    },
};

/// Each names a chain, and the set that it fills.
pub(crate) const OUTBOUND: &str = "outbound";
pub(crate) const INBOUND: &str = "inbound";
/// The set of the callers that the pod's own NAT sends on, to another port or to a guest.
pub(crate) const TRANSLATED: &str = "translated";

/// The most keys in [`OUTBOUND`] or [`INBOUND`], for each family. A hash table for that many takes 16 KiB.
pub(crate) const MAX_COUNTERS: u32 = 768;
/// All that matters of [`TRANSLATED`] is whether it is empty.
const MAX_TRANSLATED: u32 = 24;

/// After the pod's own firewall, so that a response which it drops names nothing.
const AFTER_FILTERS: i32 = 200;

pub(crate) fn table_name(id: u16) -> String {
    format!("{LIVE_TABLES}counts_{id}")
}

/// The table, which the kernel removes when the agent dies. With no `answer_log`, no DNS answer is copied.
/// `uplink` is the index of the pod's link to its node.
pub(crate) fn ruleset(id: u16, uplink: Option<u32>, answer_log: Option<u16>) -> Ruleset {
    let mut ruleset = Ruleset::from(owned_table(table_name(id)));
    ruleset.counters = vec![
        (OUTBOUND.into(), MAX_COUNTERS),
        (INBOUND.into(), MAX_COUNTERS),
        (TRANSLATED.into(), MAX_TRANSLATED),
    ];
    let count_translated = |ruleset: &mut Ruleset, chain| {
        let Some(uplink) = uplink else { return };
        let count = Extension::Count(TRANSLATED.into(), CountedBy::Source);
        let counted = [Extension::ArrivedBy(uplink), Extension::Translated, count];
        ruleset.lead(chain, &[Match::Opening], &counted, Action::Accept);
        // For when the set is full.
        ruleset.lead(chain, &[Match::Opening], &counted[..2], Action::Accept);
    };

    // By postrouting, a flow that the agent takes is on loopback, and an excluded address has become its alias.
    ruleset.add_chain(OUTBOUND, Hook::NatPostrouting, FIRST_NAT);
    let Rule(mid_stream, _) = accept_non_syn();
    let lookup = vec![Match::Port(DNS_PORT)];
    for passed in [vec![Match::Local], vec![Match::Mark(UPSTREAM_MARK)], mid_stream, lookup] {
        ruleset.lead(OUTBOUND, &passed, &[], Action::Accept);
    }
    ruleset.lead(OUTBOUND, &[], &[Extension::Priority(AGENT_PRIORITY)], Action::Accept);
    // The kernel path counts its own flows.
    ruleset.lead(OUTBOUND, &[], &[Extension::FlowMarkIs(KERNEL_PATH)], Action::Accept);
    count_translated(&mut ruleset, OUTBOUND);
    let count = [Extension::Count(OUTBOUND.into(), CountedBy::Destination)];
    for protocol in [TCP, UDP] {
        ruleset.lead(OUTBOUND, &[Match::Protocol(protocol)], &count, Action::Accept);
    }

    // NAT at input comes after the plaintext filters, so a caller that they refuse is not counted.
    ruleset.add_chain(INBOUND, Hook::FilterInput, FIRST_NAT);
    ruleset.nat_input.push(INBOUND.into());
    for passed in NOT_PLAINTEXT {
        ruleset.lead(INBOUND, &[passed], &[], Action::Accept);
    }
    count_translated(&mut ruleset, INBOUND);
    let count = [Extension::Count(INBOUND.into(), CountedBy::Source)];
    ruleset.lead(INBOUND, &[Match::Opening], &count, Action::Accept);

    if let Some(group) = answer_log {
        ruleset.add_chain("answers", Hook::FilterInput, AFTER_FILTERS);
        ruleset.lead("answers", &[], &[Extension::DnsAnswer], Action::Log(group));
    }
    ruleset
}
