//! Fits the inbound tables around a pod's own NAT, which may send a caller to another port or to a guest.
//!
//! Each method takes a plain table of [`super::inbound`] or [`super::log`], and adds the rules for such callers.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use super::{
    inbound::{
        DELIVERY_ZONE, InboundRules, MARKED, NOT_PLAINTEXT, REFUSED_WINDOW, TRANSLATED_MARK,
        accepting_table, plaintext, set,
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
const BEFORE_NAT: i32 = -105;
const AFTER_NAT: i32 = -90;

impl PodNetwork {
    /// The inbound table. A caller whom the pod's own NAT sends on is judged by the port that it dialled too.
    pub fn inbound(&self, rules: InboundRules) -> Ruleset {
        let filters: Vec<_> =
            rules.gates.iter().filter(|filter| filter.enforced).cloned().collect();
        let mut ruleset = self.ruleset(rules.table());
        let translated = self.translated_from_outside();

        // Such a flow meets no later NAT chain, and so not the one that refuses mTLS when no agent takes it.
        let chain = "refuse_unserved_translated";
        add_filter_chain(&mut ruleset, chain, Hook::FilterPrerouting, AFTER_NAT + 2);
        for mark in MARKED {
            ruleset.lead(chain, &[Match::Opening, mark], &translated, Action::Refuse);
        }
        if filters.is_empty() {
            return ruleset;
        }
        for (chain, hook) in
            [("gate_guests", Hook::FilterForward), ("gate_translated", Hook::FilterInput)]
        {
            add_filter_chain(&mut ruleset, chain, hook, -9);
            let masqueraded = [Match::Opening, Match::Window(REFUSED_WINDOW)];
            ruleset.lead(chain, &masqueraded, &translated, Action::Refuse);
            for filter in &filters {
                let there =
                    [&translated[..], &[Extension::OriginalPorts(filter.ports.clone())]].concat();
                let allowed = Match::FromSet(set(&mut ruleset.table, &filter.allowed));
                ruleset.lead(chain, &[Match::Opening, allowed], &there, Action::Accept);
                ruleset.lead(chain, &[Match::Opening], &there, Action::Refuse);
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
        ruleset.lead("gate_dialled", &[Match::MidStream], &[], Action::Accept);
        ruleset.table.chains.push(Chain::new(
            "gate_dialled",
            Hook::FilterPrerouting,
            BEFORE_NAT,
            rules,
        ));

        // The plain chain comes after the NAT, and must pass whoever has been logged already.
        for passed in [Match::MidStream, Match::FirstAndUntranslated] {
            ruleset.lead("gate", &[passed], &[], Action::Accept);
        }
        ruleset.lead("gate", &[Match::Opening, Match::Window(REFUSED_WINDOW)], &[], Action::Accept);
        for filter in &filters {
            let allowed = set(&mut ruleset.table, &filter.allowed);
            let forbidden =
                [Extension::OriginalPorts(filter.ports.clone()), Extension::NotFromSet(allowed)];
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
        add_filter_chain(&mut ruleset, chain, Hook::FilterPrerouting, AFTER_NAT);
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

/// Adds a chain whose later rules see only the SYNs that no agent has taken.
fn add_filter_chain(ruleset: &mut Ruleset, name: &str, hook: Hook, priority: i32) {
    ruleset.add_chain(name, hook, priority);
    ruleset.run_only_for(name, &[], &[Extension::HasTcpFlag(tcp_flag::SYN)]);
    for passed in NOT_PLAINTEXT {
        ruleset.lead(name, &[passed], &[], Action::Accept);
    }
}
