//! The egress table, and its rules for the node's own pods. [`super::gateway`] has those for a gateway.
//!
//! A path is chosen after kube-proxy's NAT, so a call to a Service is known by its endpoint, and an alias by the real
//! address. The packet then crosses the node's filters with the pod's and the host's addresses, before any tunnel.

use super::{
    chains::{
        ENCAPSULATE, FORWARD, IN_CLUSTER, IN_CLUSTER_PODS, INPUT, NODES, RECEIVE, SEND, SOURCE_NAT,
        STEER, STEER_OWN, flow_has, flow_is, from_tunnel, in_cluster, into_tunnel, tunnel_port,
    },
    gateway,
    mark::{self, MarkKind, OWN_BITS},
    plan::{EGRESS_TABLE, EgressRules, PolicyRules, TUNNEL_PORT, TUNNELS},
};
use crate::{
    nft::{
        ruleset::{Extension, Ruleset, tcp_flag},
        table::{Action, Match, Table},
    },
    rules::common::{EVERYTHING, everything_like},
};

/// The packets that are routed by their flow's mark: by its kind, and whether they are replies.
const ROUTED: [(MarkKind, bool); 3] =
    [(MarkKind::Tunnel, false), (MarkKind::Served, true), (MarkKind::NextHop, false)];
const UNMARK: Extension = Extension::SetMarkBits(mark::NONE);

impl EgressRules {
    /// The table. `has_earlier_flows` says that flows of policies which are not among these may still be open.
    pub fn ruleset(&self, has_earlier_flows: bool) -> Ruleset {
        let ports = vec![(NODES.into(), self.nodes.clone())];
        let table =
            Table { name: EGRESS_TABLE.into(), comment: "rhumb".into(), ports, ..Table::default() };
        let mut ruleset = Ruleset::from(table);
        [FORWARD, SEND].iter().for_each(|chain| chain.add_to(&mut ruleset));
        if self.policies.is_empty() && !has_earlier_flows {
            guard_tunnel_port(&mut ruleset);
            // A tunnel is made before the rules that use it are written.
            ruleset.lead(FORWARD.0, &[], &[from_tunnel()], Action::Drop);
            return ruleset;
        }
        ruleset.table.ranges.push((IN_CLUSTER.into(), self.in_cluster.clone()));
        ruleset.table.ports.push((IN_CLUSTER_PODS.into(), self.in_cluster_pods.clone()));
        for chain in [RECEIVE, STEER, STEER_OWN, ENCAPSULATE, INPUT, SOURCE_NAT] {
            chain.add_to(&mut ruleset);
        }
        // The order of these calls is that of the rules in each chain.
        self.carry_open_flows(&mut ruleset, has_earlier_flows);
        self.carry_tunnels(&mut ruleset);
        gateway::serve(self, &mut ruleset, has_earlier_flows);
        guard_tunnel_port(&mut ruleset);
        self.choose_paths(&mut ruleset);
        self.stop_unrouted(&mut ruleset);
        self.drop_untranslatable(&mut ruleset);
        self.translate_sources(&mut ruleset);
        release_local_flows(&mut ruleset);
        ruleset
    }

    /// Gives each packet its flow's mark for the route lookup, and takes it off again. This holds for the flows of a
    /// policy that has gone too.
    fn carry_open_flows(&self, ruleset: &mut Ruleset, has_earlier_flows: bool) {
        let outer = [Extension::IsTracked(false), Extension::ArrivedByName(TUNNELS.into(), false)];
        ruleset.lead(STEER.0, &[Match::Port(TUNNEL_PORT)], &outer, Action::Accept);
        for (kind, is_reply) in
            ROUTED.into_iter().filter(|(kind, _)| has_earlier_flows || self.has_flows_of(*kind))
        {
            let marked =
                [Extension::IsReply(is_reply), flow_is(kind), Extension::MarkFromFlow(OWN_BITS)];
            ruleset.lead(STEER.0, &[], &marked, Action::Accept);
            // The node's own packets in such a flow are ICMP errors, and a gateway's answers to probes.
            ruleset.lead(STEER_OWN.0, &[], &marked, Action::Accept);
        }
        gateway::admit_open_flows(self, ruleset);
        ruleset.lead(STEER.0, &[], &[Extension::IsReply(true)], Action::Accept);
        // The node would answer such a packet with a reset, from its own address and by its usual route.
        ruleset.lead(STEER.0, &[], &[Extension::HasNoFlow, from_tunnel()], Action::Drop);
        for chain in [STEER, INPUT] {
            ruleset.lead(chain.0, &[], &[Extension::HasNoFlow], Action::Accept);
        }

        let is_answered = [Extension::MarkIs(mark::NONE), Extension::Also(Match::Established)];
        ruleset.lead(FORWARD.0, &[], &is_answered, Action::Accept);
        if self.can_rewrite {
            // Path MTU discovery works too, but only if the company's firewalls let its ICMP through.
            let steps = [
                Extension::HasTcpFlag(tcp_flag::SYN),
                into_tunnel(),
                Extension::ClampSegmentSize,
                UNMARK,
            ];
            ruleset.lead(FORWARD.0, &[], &steps, Action::Accept);
        }
        // Only a mark routes a packet there.
        ruleset.lead(FORWARD.0, &[], &[into_tunnel(), UNMARK], Action::Accept);
    }

    fn has_flows_of(&self, kind: MarkKind) -> bool {
        let mut paths = self.policies.iter().flat_map(|policy| &policy.paths);
        paths.any(|path| path.mark.is(kind))
            || (kind == MarkKind::Served && self.served().next().is_some())
    }

    /// Keeps the tunnels' own packets out of conntrack and NAT, and lets only the nodes' in.
    fn carry_tunnels(&self, ruleset: &mut Ruleset) {
        if let Some(&local) = self.own.first() {
            let to_tunnel = [&tunnel_port()[..], &[Match::To(local.into())]].concat();
            ruleset.lead(
                RECEIVE.0,
                &to_tunnel,
                &[Extension::FromHost(NODES.into()), Extension::Untrack],
                Action::Accept,
            );
        }
        ruleset.run_only_for(INPUT.0, &[], &[Extension::IsTracked(true)]);
        ruleset.lead(INPUT.0, &tunnel_port(), &[], Action::Drop);

        // In IPVS mode this chain also refuses calls, whose packets have no mark.
        if !self.is_ipvs {
            ruleset.run_only_for(ENCAPSULATE.0, &[], &[Extension::MarkIs(mark::ANY)]);
        }
        // A packet's mark is also that of the tunnel's packet around it, which must not be routed into the tunnel.
        // Another program's mark can look like ours. A probe has no marked flow, and only a probe is known here by its link.
        for is_ours in [Extension::FlowMarkIs(mark::ANY), into_tunnel()] {
            let entering = [
                Extension::MarkIs(mark::ANY),
                is_ours,
                Extension::SetMark(MarkKind::Encapsulated.bits().value),
            ];
            ruleset.lead(ENCAPSULATE.0, &[], &entering, Action::Accept);
        }
    }

    fn choose_paths(&self, ruleset: &mut Ruleset) {
        let mut chains = vec![STEER.0];
        if self.is_ipvs {
            // IPVS sends a pod's call on to a Service's endpoint as if it were the node's own.
            chains.push(STEER_OWN.0);
            ruleset.lead(STEER_OWN.0, &[], &[Extension::Confirmed], Action::Accept);
        }
        for chain in &chains {
            for exempt in in_cluster() {
                ruleset.lead(chain, &[exempt], &[], Action::Accept);
            }
        }
        for (group, pods) in self.pods.iter().enumerate() {
            ruleset.table.ranges.push((pods_set(group), pods.addresses.clone()));
            for (number, hosts) in &pods.hosts {
                ruleset.table.ranges.push((hosts_set(group, *number), hosts.clone()));
                let call =
                    [Match::FromSet(pods_set(group)), Match::ToSet(hosts_set(group, *number))];
                for policy in self.policies.iter().filter(|policy| policy.number == *number) {
                    chains.iter().for_each(|chain| choose_path(ruleset, chain, &call, policy));
                }
            }
        }
    }

    /// Refuses a call that has no way out, and drops a packet that has not been routed as its mark says. Someone may have
    /// deleted a link or a routing rule, and the packet would then leave with the wrong address.
    fn stop_unrouted(&self, ruleset: &mut Ruleset) {
        for policy in &self.policies {
            for path in policy.paths.iter().filter(|path| path.mark.is(MarkKind::NextHop)) {
                let astray =
                    [Extension::MarkIs(path.mark.bits()), Extension::NextHopIsNot(path.address)];
                ruleset.lead(
                    FORWARD.0,
                    &[Match::To(everything_like(path.address))],
                    &astray,
                    Action::Drop,
                );
            }
            let refused = policy.mark(MarkKind::Refused);
            let counted = [flow_has(refused), ruleset.counter(refused.counter())];
            ruleset.lead(FORWARD.0, &[], &counted, Action::Refuse);
            if self.is_ipvs {
                ruleset.lead(ENCAPSULATE.0, &[], &counted, Action::Refuse);
            }
        }
        ruleset.lead(
            FORWARD.0,
            &[],
            &[Extension::MarkIs(MarkKind::NextHop.bits()), flow_is(MarkKind::NextHop), UNMARK],
            Action::Accept,
        );
        for (kind, is_reply) in ROUTED {
            ruleset.lead(
                FORWARD.0,
                &[],
                &[flow_is(kind), Extension::IsReply(is_reply)],
                Action::Drop,
            );
        }
        // The table can change between two chains of one packet.
        ruleset.lead(FORWARD.0, &[], &[flow_is(MarkKind::Refused)], Action::Drop);
    }

    /// NAT passes over a packet that conntrack cannot place, such as a late one of a flow that it has forgotten.
    fn drop_untranslatable(&self, ruleset: &mut Ruleset) {
        let without_flow = |more: &[Match]| {
            Vec::from_iter(
                [Extension::HasNoFlow].into_iter().chain(more.iter().cloned().map(Extension::Also)),
            )
        };
        for exempt in in_cluster() {
            ruleset.lead(FORWARD.0, &[], &without_flow(&[exempt]), Action::Accept);
        }
        for (group, pods) in self.pods.iter().enumerate() {
            for (number, _) in &pods.hosts {
                let call =
                    [Match::FromSet(pods_set(group)), Match::ToSet(hosts_set(group, *number))];
                ruleset.lead(FORWARD.0, &[], &without_flow(&call), Action::Drop);
            }
        }
    }

    /// NAT sees only a flow's first packet, and only once the filters have passed it, so flows are counted here.
    fn translate_sources(&self, ruleset: &mut Ruleset) {
        for path in self.policies.iter().flat_map(|policy| &policy.paths) {
            let source = match path.mark {
                mark if mark.is(MarkKind::Tunnel) => self.own_like(path.address),
                mark if mark.is(MarkKind::Local) => Some(path.address),
                _ => None,
            };
            let mut steps = vec![flow_has(path.mark), ruleset.counter(path.mark.counter())];
            steps.extend(source.map(Extension::TranslateSource));
            ruleset.lead(
                SOURCE_NAT.0,
                &[Match::To(everything_like(path.address))],
                &steps,
                Action::Accept,
            );
        }
        // These are the agent's probes, which no masquerade may have.
        for &own in &self.own {
            let steps = [into_tunnel(), Extension::TranslateSource(own)];
            ruleset.lead(SOURCE_NAT.0, &[Match::To(everything_like(own))], &steps, Action::Accept);
        }
        // The table has changed since this packet was marked, and a later chain would masquerade it.
        for kind in [MarkKind::Served, MarkKind::Local] {
            ruleset.lead(SOURCE_NAT.0, &[], &[flow_is(kind)], Action::Drop);
        }
    }
}

/// Gives a new flow one of the policy's chosen paths at random, or marks it to be refused.
fn choose_path(ruleset: &mut Ruleset, chain: &str, call: &[Match], policy: &PolicyRules) {
    for family in EVERYTHING {
        let chosen = Vec::from_iter(
            policy.paths.iter().filter(|path| path.is_chosen && family.contains(&path.address)),
        );
        for (index, path) in chosen.iter().enumerate() {
            let draw = [Match::To(family), Match::OneIn((chosen.len() - index) as u32)];
            let mut steps = vec![Extension::SetFlowMarkBits(path.mark.bits())];
            steps.extend(
                (!path.mark.is(MarkKind::Local)).then(|| Extension::SetMarkBits(path.mark.bits())),
            );
            ruleset.lead(chain, &[call, &draw].concat(), &steps, Action::Accept);
        }
    }
    let refused = Extension::SetFlowMarkBits(policy.mark(MarkKind::Refused).bits());
    ruleset.lead(chain, call, &[refused], Action::Accept);
}

/// A gateway trusts what comes from a node's address. So no node lets a pod that it would masquerade, or a program of its
/// own, send to a tunnel. Every node has these rules, whether or not it has a tunnel.
fn guard_tunnel_port(ruleset: &mut Ruleset) {
    let to_node = [&tunnel_port()[..], &[Match::ToHost(NODES.into())]].concat();
    ruleset.lead(FORWARD.0, &to_node, &[], Action::Drop);
    ruleset.run_only_for(SEND.0, &[Match::Port(TUNNEL_PORT)], &[Extension::FromProgram]);
    // The tunnel's packet around a program's own, such as a probe, counts as that program's.
    let encapsulated = Extension::MarkIs(MarkKind::Encapsulated.bits());
    ruleset.lead(SEND.0, &tunnel_port(), &[encapsulated], Action::Untrack(0));
    ruleset.lead(SEND.0, &to_node, &[], Action::Drop);
    // It has the marks of the packet inside it too, which the node's filters must not judge it by.
    ruleset.add_entry(SEND.0, &tunnel_port(), &[Extension::SetMark(0), Extension::Untrack]);
}

/// A new flow for one of the node's own addresses is not steered. That includes one for a ClusterIP in IPVS mode, which
/// may get a mark again once it has an endpoint, and must then keep it.
fn release_local_flows(ruleset: &mut Ruleset) {
    let steered = [Extension::FlowMarkIs(mark::ANY), Extension::IsReply(false)];
    for release in [Extension::Confirmed, Extension::SetFlowMarkBits(mark::NONE)] {
        ruleset.lead(INPUT.0, &[], &[&steered[..], &[release, UNMARK]].concat(), Action::Accept);
    }
}

fn pods_set(group: usize) -> String {
    format!("pods{group}")
}

fn hosts_set(group: usize, policy: u32) -> String {
    format!("hosts{group}_{policy:x}")
}
