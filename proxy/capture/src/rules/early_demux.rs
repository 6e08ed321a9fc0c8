//! Keeps a kernel before 6.7 from giving one mTLS connection's packets to another's socket.
//!
//! A caller may use one source port for two ports of a pod. Both connections are redirected to one listener, so NAT
//! gives the second another source port, at input. But the kernel has picked a socket just after prerouting, by the
//! port that the two still share, and an old one does not look again. So these rules show it port 0, which no socket has.

use std::fs;

use super::inbound::ACCEPTED_MARK;
use crate::nft::{
    ruleset::{Extension, Ruleset},
    table::{Action, Chain, Hook, Match, TCP},
};

/// The first release that looks again.
const FIXED_IN: [u32; 2] = [6, 7];
/// After NAT, and after any other chain that a pod usually has at prerouting.
const BEFORE_DEMUX: i32 = 300;
/// Ahead of every other chain at input.
const AFTER_DEMUX: i32 = -400;

/// Whether the running kernel needs [`hide_source_ports`].
pub fn picks_sockets_too_early() -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let numbers = release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok());
    numbers.lt(FIXED_IN)
}

/// Adds the rules to a pod's inbound table. They need [`crate::can_set_window`].
pub fn hide_source_ports(inbound: &mut Ruleset) {
    let (hide, restore) = ("hide_source_port", "restore_source_port");
    inbound.table.chains.extend([
        Chain::new(hide, Hook::FilterPrerouting, BEFORE_DEMUX, Vec::new()),
        Chain::new(restore, Hook::FilterInput, AFTER_DEMUX, Vec::new()),
    ]);
    let accepted = [Match::FlowMark(ACCEPTED_MARK), Match::Protocol(TCP)];
    let translated =
        [Extension::SourceTranslated, Extension::IsReply(false), Extension::ClearSourcePort];
    inbound.lead(hide, &accepted, &translated, Action::Accept);
    // Whether a SYN's port will be translated is not known yet.
    let opening = [Match::Opening, Match::FlowMark(ACCEPTED_MARK)];
    inbound.lead(hide, &opening, &[Extension::ClearSourcePort], Action::Accept);
    inbound.lead(restore, &accepted, &[Extension::RestoreSourcePort], Action::Accept);
}
