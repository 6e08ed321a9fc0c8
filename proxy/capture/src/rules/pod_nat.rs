//! Fits the inbound tables around a pod's own NAT, which may send a caller to another port or to a guest.
//!
//! Each method takes a plain table of [`super::inbound`] or [`super::log`], and adds the rules for such callers.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use super::{
    common::FIRST_NAT,
    inbound::{
        DELIVERY_ZONE, GATE_CHAIN, GATE_PRIORITY, InboundRules, MARKED, NOT_PLAINTEXT,
        PlaintextFilter, REFUSED_WINDOW, TRANSLATED_MARK, accepting_table, plaintext, set,
    },
    log::LogRules,
    pod_network::PodNetwork,
};
use crate::{
    marks::LOOPBACK_MARK,
    nft::{
        ruleset::{Extension, Ruleset, tcp_flag},
        table::{Action, Chain, Hook, Match, Rule},
    },
};

/// The kernel runs every NAT chain at prerouting as one step, at -100, whatever their own priorities.
const AFTER_NAT: i32 = -90;

impl PodNetwork {
    /// The inbound table. A caller whom the pod's own NAT sends on is judged by the port that it dialled too.
    pub fn inbound(&self, rules: InboundRules) -> Ruleset {
        let filters: Vec<_> =
            rules.gates.iter().filter(|filter| filter.enforced).cloned().collect();
        let mut ruleset = self.ruleset(rules.table());
        let translated = self.translated_from_outside();

        // Every packet that comes into the pod pays for each chain at input, so these rules go ahead of the filters' own.
        if filters.is_empty() {
            ruleset.add_chain(GATE_CHAIN, Hook::FilterInput, GATE_PRIORITY);
        }
        ruleset.add_chain("gate_guests", Hook::FilterForward, GATE_PRIORITY);
        for chain in [GATE_CHAIN, "gate_guests"] {
            pass_all_but_untaken_syns(&mut ruleset, chain);
            // Such a flow meets no later NAT chain, and so not the one that refuses mTLS when no agent takes it.
            for mark in MARKED {
                ruleset.lead(chain, &[Match::Opening, mark], &translated, Action::Refuse);
            }
            if !filters.is_empty() {
                let masqueraded = [Match::Opening, Match::Window(REFUSED_WINDOW)];
                ruleset.lead(chain, &masqueraded, &translated, Action::Refuse);
            }
            for filter in &filters {
                let forbidden =
                    [&translated[..], &forbidden_as_dialled(&mut ruleset, filter)].concat();
                ruleset.lead(chain, &[Match::Opening], &forbidden, Action::Refuse);
            }
        }
        ruleset
    }

    /// The log table. It logs a caller by the port that it dialled, or else by the one that it is sent on to.
    pub fn log(&self, rules: LogRules) -> Ruleset {
        let (filters, log) = (rules.gates.clone(), Action::Log(rules.id));
        let mut ruleset = self.ruleset(rules.table());
        if filters.is_empty() {
            return ruleset;
        }
        let passed = MARKED.into_iter().chain([Match::NotLocal]);
        let mut rules: Vec<_> =
            passed.map(|pass| Rule(vec![Match::Opening, pass], Action::Accept)).collect();
        rules.extend(plaintext(&mut ruleset.table, filters.iter(), log));
        // As a NAT chain, it sees only a flow's first packet.
        ruleset.table.chains.push(Chain::new(
            "gate_dialled",
            Hook::NatPrerouting,
            FIRST_NAT,
            rules,
        ));

        // The plain chain comes after the NAT, and must pass whoever has been logged already.
        ruleset.run_only_for(
            "gate",
            &[],
            &[Extension::HasTcpFlag(tcp_flag::SYN), Extension::Translated],
        );
        ruleset.lead("gate", &[Match::Opening, Match::Window(REFUSED_WINDOW)], &[], Action::Accept);
        for filter in &filters {
            let forbidden = forbidden_as_dialled(&mut ruleset, filter);
            ruleset.lead("gate", &[Match::Opening], &forbidden, Action::Accept);
        }
        ruleset
    }

    /// The table that gives mTLS to the agent's listeners. Each must have a transparent twin on loopback.
    ///
    /// A flow can be translated only once. So one that the pod's own NAT has taken is handed to the agent
    /// as it is, and the agent delivers it to wherever that NAT meant it to go.
    pub fn accepting(&self, listeners: &[SocketAddr]) -> Ruleset {
        let mut ruleset = self.ruleset(accepting_table(listeners));
        // It is all one chain, since every packet that comes into the pod pays for each.
        let chain = "take_translated";
        // What the pod sends to itself is routed already.
        ruleset.lead(chain, &[Match::FromLoopback], &[], Action::Accept);
        // What is addressed to a guest, and what the guest sends back to the caller, are both for the agent.
        let (taken, divert) = (Match::FlowMark(TRANSLATED_MARK), Action::Mark(LOOPBACK_MARK));
        let to_guest = [taken.clone(), Match::NotLocal];
        let to_agent = Match::ReplyInZone(DELIVERY_ZONE);
        let from_guest = [to_agent.clone(), Match::NotLocal];
        ruleset.lead(chain, &[&to_guest[..], &[Match::MidStream]].concat(), &[], divert.clone());
        ruleset.lead(chain, &from_guest, &[], divert.clone());
        ruleset.add_chain(chain, Hook::FilterPrerouting, AFTER_NAT);
        pass_all_but_untaken_syns(&mut ruleset, chain);
        for flow in [taken.clone(), to_agent] {
            ruleset.run_only_for(chain, &[flow], &[]);
        }

        // The packet's mark takes it past the plaintext filters. The flow's would do so with no agent too.
        let mark_packet = [Extension::SetMark(LOOPBACK_MARK)];
        let mark_flow = [Extension::SetFlowMark(TRANSLATED_MARK)];
        let take = [&self.translated_from_outside()[..], &mark_flow, &mark_packet].concat();
        let taken_before = [Match::Opening, taken];
        for listener in listeners {
            let to = match listener {
                SocketAddr::V4(_) => (Ipv4Addr::LOCALHOST, listener.port()).into(),
                SocketAddr::V6(_) => (Ipv6Addr::LOCALHOST, listener.port()).into(),
            };
            for mark in MARKED {
                ruleset.lead(chain, &[Match::Opening, mark], &take, Action::Deliver(to));
            }
            // A later SYN from the same port may inherit the flow, and must not reach the application with it.
            ruleset.lead(chain, &taken_before, &mark_packet, Action::Deliver(to));
        }
        // What is left of such a flow is ICMP, or a SYN that found no listener.
        ruleset.lead(chain, &to_guest, &[], divert);
        ruleset
    }

    fn translated_from_outside(&self) -> Vec<Extension> {
        self.uplink.map(Extension::ArrivedBy).into_iter().chain([Extension::Translated]).collect()
    }
}

/// The conditions that a filter forbids a caller on the port that it dialled.
fn forbidden_as_dialled(ruleset: &mut Ruleset, filter: &PlaintextFilter) -> [Extension; 2] {
    let allowed = set(&mut ruleset.table, &filter.allowed);
    [Extension::OriginalPorts(filter.ports.clone()), Extension::NotFromSet(allowed)]
}

/// Has a chain's later rules see only the SYNs that no agent has taken.
fn pass_all_but_untaken_syns(ruleset: &mut Ruleset, name: &str) {
    ruleset.run_only_for(name, &[], &[Extension::HasTcpFlag(tcp_flag::SYN)]);
    for passed in NOT_PLAINTEXT {
        ruleset.lead(name, &[passed], &[], Action::Accept);
    }
}
