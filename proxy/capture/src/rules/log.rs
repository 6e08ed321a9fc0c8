//! Has the kernel tell the agent of flows that never reach it.
//!
//! Observe mode, `rhumb tap` and the plaintext filters' reports all rely on it. These rules change no
//! flow.

use super::{
    common::{LIVE_TABLES, accept_non_syn, owned_table},
    inbound::{PlaintextFilter, plaintext},
};
use crate::{
    marks::UPSTREAM_MARK,
    nft::table::{Action, Chain, Hook, Match, Rule, Table},
};

/// What to log in a pod.
#[derive(Clone, Debug, Default)]
pub struct LogRules {
    /// A port that this agent holds in the pod. It numbers the table and the log.
    pub id: u16,
    /// The plaintext that these do not allow is logged.
    pub gates: Vec<PlaintextFilter>,
    /// Whether the first packet of each outbound flow is, as the application sent it.
    pub outbound: bool,
}

impl LogRules {
    /// The table, which the kernel removes when the agent dies.
    pub fn table(self) -> Table {
        let mut table = owned_table(format!("{LIVE_TABLES}log_{}", self.id));
        if !self.gates.is_empty() {
            let rules = plaintext(&mut table, self.gates.iter(), Action::Log(self.id));
            table.chains.push(Chain::new("gate", Hook::FilterInput, -11, rules));
        }
        if self.outbound {
            let first =
                vec![Match::FirstAndUntranslated, Match::NotMark(UPSTREAM_MARK), Match::NotLocal];
            let rules = vec![accept_non_syn(), Rule(first, Action::Log(self.id))];
            // After conntrack, and before NAT.
            table.chains.push(Chain::new("outbound", Hook::FilterOutput, -140, rules));
        }
        table
    }
}
