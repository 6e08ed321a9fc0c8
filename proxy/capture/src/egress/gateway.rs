//! A gateway's part of the egress table: what comes out of a tunnel, and who may leave with its address.
//!
//! A flow crosses the tunnel with the host's real address, even if a Service has that too. Its own node's filters must see
//! that address, and conntrack cannot translate it back to the alias after them. So it is the gateway that keeps such a
//! flow from its own kube-proxy.

use std::net::IpAddr;

use super::{
    chains::{
        FORWARD, INPUT, KEEP_DESTINATION, LEAVE, NODES, SOURCE_NAT, STEER, flow_has, flow_is,
        from_tunnel, in_cluster,
    },
    mark::{self, MarkKind},
    plan::{EgressRules, PolicyRules, tunnel_name},
};
use crate::{
    nft::{
        ruleset::{Extension, Ruleset},
        table::{Action, Match},
    },
    rules::{
        common::{Aliases, EVERYTHING, everything_like},
        ipvs,
    },
};

/// Adds the rules. A node that has stopped being a gateway keeps those that carry its open flows.
pub(super) fn serve(rules: &EgressRules, ruleset: &mut Ruleset, has_earlier_flows: bool) {
    if has_earlier_flows || rules.served().next().is_some() {
        LEAVE.add_to(ruleset);
        ruleset.run_only_for(LEAVE.0, &[Match::New], &[]);
        pass_kube_proxy(rules, ruleset);
    }
    admit(rules, ruleset);
    answer_probes(rules, ruleset);
    for (policy, served) in rules.served() {
        ruleset.table.ranges.push((hosts_set(policy), served.hosts.clone()));
        let mark = policy.mark(MarkKind::Served);
        for &source in &served.sources {
            let steps = [
                flow_has(mark),
                ruleset.counter(mark.counter()),
                Extension::TranslateSource(source),
            ];
            ruleset.lead(
                SOURCE_NAT.0,
                &[Match::To(everything_like(source))],
                &steps,
                Action::Accept,
            );
        }
    }
    guard_sources(rules, ruleset);
}

/// Lets in the packets of the flows that [`admit`] has marked.
pub(super) fn admit_open_flows(rules: &EgressRules, ruleset: &mut Ruleset) {
    for (policy, _) in rules.served() {
        let served = [flow_has(policy.mark(MarkKind::Served)), by_own_tunnel(policy)];
        ruleset.lead(STEER.0, &[], &served, Action::Accept);
    }
}

/// Decides on all but the replies that come out of a tunnel. What is not served is dropped and not refused, since
/// this node may be only a moment behind the caller's in hearing of a policy, and a SYN is sent again.
fn admit(rules: &EgressRules, ruleset: &mut Ruleset) {
    for (policy, _) in rules.served() {
        // Another policy's flow had the same ports a moment ago, and has that policy's source address.
        ruleset.lead(
            STEER.0,
            &[],
            &[flow_is(MarkKind::Served), by_own_tunnel(policy)],
            Action::Drop,
        );
    }
    ruleset.lead(STEER.0, &[], &[flow_is(MarkKind::Served), from_tunnel()], Action::Accept);
    // A served flow's packets may come only by a tunnel, or any host could add its own to them.
    ruleset.lead(STEER.0, &[], &[flow_is(MarkKind::Served)], Action::Drop);
    let admitted = |policy: &PolicyRules| {
        [by_own_tunnel(policy), Extension::SetFlowMarkBits(policy.mark(MarkKind::Served).bits())]
    };
    // A probe may have begun before these rules were written.
    for (policy, _) in rules.served() {
        for &own in &rules.own {
            ruleset.lead(STEER.0, &probe(own), &admitted(policy), Action::Accept);
        }
    }
    ruleset.lead(STEER.0, &[], &[Extension::Confirmed, from_tunnel()], Action::Drop);
    // This is what leaves a flow from before the policy as it was.
    ruleset.lead(STEER.0, &[], &[Extension::Confirmed], Action::Accept);

    for exempt in in_cluster() {
        ruleset.lead(STEER.0, &[exempt], &[from_tunnel()], Action::Drop);
    }
    for (policy, served) in rules.served() {
        for &source in &served.sources {
            let call = [Match::To(everything_like(source)), Match::ToSet(hosts_set(policy))];
            let steps = [&[Extension::FromHost(NODES.into())], &admitted(policy)[..]].concat();
            ruleset.lead(STEER.0, &call, &steps, Action::Accept);
        }
    }
    ruleset.lead(STEER.0, &[], &[from_tunnel()], Action::Drop);
}

/// The kernel answers the probes, so a gateway whose agent is down still counts as alive. Nothing else may come out of a
/// tunnel for the gateway itself.
fn answer_probes(rules: &EgressRules, ruleset: &mut Ruleset) {
    for (policy, served) in rules.served() {
        for own in served.sources.iter().filter_map(|source| rules.own_like(*source)) {
            ruleset.lead(
                INPUT.0,
                &probe(own),
                &[flow_has(policy.mark(MarkKind::Served))],
                Action::Accept,
            );
        }
    }
    ruleset.lead(
        INPUT.0,
        &[],
        &[flow_is(MarkKind::Served), Extension::IsReply(false)],
        Action::Drop,
    );
}

fn pass_kube_proxy(rules: &EgressRules, ruleset: &mut Ruleset) {
    KEEP_DESTINATION.add_to(ruleset);
    // A flow that is translated to where it is going anyway meets no later NAT chain.
    for family in EVERYTHING {
        ruleset.lead(KEEP_DESTINATION.0, &[], &[from_tunnel()], Action::MoveTo(family));
    }
    if !rules.can_rewrite {
        return;
    }
    if rules.is_ipvs {
        return ipvs::show_aliases(ruleset, &rules.aliases, |_| {
            (Vec::new(), vec![flow_is(MarkKind::Served)])
        });
    }
    // This is the cloak. It hides nothing from NetworkPolicy here, which has judged the flow on the pod's own node.
    let call = [flow_is(MarkKind::Served), Extension::IsReply(false)];
    for &Aliases { real, external, .. } in &rules.aliases {
        ruleset.lead(FORWARD.0, &[Match::New, Match::To(real)], &call, Action::Disguise(external));
        ruleset.lead(LEAVE.0, &[Match::New, Match::To(external)], &call, Action::Disguise(real));
    }
}

/// Drops the flows that would reach a policy's hosts from its source address, and that no policy has sent there. NAT has
/// run by now, and no rule at this hook can refuse.
fn guard_sources(rules: &EgressRules, ruleset: &mut Ruleset) {
    if rules.served().next().is_none() {
        return;
    }
    ruleset.lead(LEAVE.0, &[], &[Extension::FlowMarkIs(mark::ANY)], Action::Accept);
    for exempt in in_cluster() {
        ruleset.lead(LEAVE.0, &[Match::New, exempt], &[], Action::Accept);
    }
    for (policy, served) in rules.served() {
        for &source in &served.sources {
            // The node needs its own address for its own calls, such as the kubelet's to a registry.
            let caller = if rules.own.contains(&source) {
                Match::ForwardedAndMasqueraded
            } else {
                Match::NotLocal
            };
            let steps = [
                Extension::From(source.into()),
                ruleset.counter(policy.mark(MarkKind::Borrowed).counter()),
            ];
            ruleset.lead(
                LEAVE.0,
                &[Match::New, Match::ToSet(hosts_set(policy)), caller],
                &steps,
                Action::Drop,
            );
        }
    }
}

fn by_own_tunnel(policy: &PolicyRules) -> Extension {
    Extension::ArrivedByName(tunnel_name(policy.number), true)
}

fn hosts_set(policy: &PolicyRules) -> String {
    format!("served_{:x}", policy.number)
}

fn probe(own: IpAddr) -> [Match; 2] {
    let icmp = if own.is_ipv4() { libc::IPPROTO_ICMP } else { libc::IPPROTO_ICMPV6 };
    [Match::Protocol(icmp as u8), Match::To(own.into())]
}
