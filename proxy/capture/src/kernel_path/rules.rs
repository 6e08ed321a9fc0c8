//! The kernel path's table in a pod.
//!
//! A connection that it does not translate meets the live table's redirect next, and so goes to the proxy.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use super::{
    flows::{CONNECTING, HAS_OTHER_ENDPOINTS, LONG, REPEAT_LOGGED, SAMPLED, WRITE},
    log::Logged,
};
use crate::{
    marks::{AGENT_PRIORITY, Bits, KERNEL_PATH, UPSTREAM_MARK},
    nft::{
        ruleset::{CountedBy, Extension, Extension::*, Ruleset, tcp_flag},
        table::{Action, Hook, Match, Port, TCP, Table},
    },
    rules::{
        common::{Aliases, LIVE_TABLES, owned_table, replace_prefix},
        pod_network::{PodNetwork, SIGNATURE_OPTIONS},
    },
};

// The sets that count. Each has the name of the chain that fills it.
pub(super) const OPENED: &str = "opened";
pub(super) const SENT: &str = "sent";
pub(super) const RECEIVED: &str = "received";
/// The set that limits each endpoint's samples.
const SAMPLES: &str = "samples";
/// The set of the ports that have just been refused, whose calls go to the proxy.
const REFUSED: &str = "refused";
/// The set of every endpoint in the table.
const ENDPOINTS: &str = "endpoints";

/// A sample ends with no time at the caller's write of this number, since some protocols never answer.
const MAX_SAMPLED_WRITES: u32 = 8;
const SAMPLES_PER_ENDPOINT_PER_SECOND: u32 = 10;
const SAMPLES_PER_SECOND: u32 = 200;
/// The agent has heard of a refusal long before this ends.
const REFUSED_MILLISECONDS: u64 = 1500;
const MAX_REFUSED_PORTS: u32 = 48;
const FAILURES_LOGGED_PER_SECOND: u32 = 500;
/// A flow is logged as long once its caller has sent this many packets, until the agent marks it so.
const LONG_FLOW_PACKETS: u64 = 64;
const LONG_FLOWS_LOGGED_PER_SECOND: u32 = 100;
/// The mark of a flow that the rules follow.
const FOLLOWED: Bits = Bits { mask: KERNEL_PATH.mask | LONG, value: KERNEL_PATH.value };

/// Just before the live table's chain for Service aliases.
const ALIAS_PRIORITY: i32 = -111;
/// After the pod's own NAT, and just before the live table's redirects.
const CLUSTER_IP_PRIORITY: i32 = 99;
/// Where a packet has its endpoint's address: at output after NAT, and at input before it.
const FOLLOW_PRIORITY: i32 = 50;

/// What the kernel balances in one pod.
#[derive(Clone, Debug, Default)]
pub struct KernelPathRules {
    /// As [`crate::LiveRules::id`].
    pub id: u16,
    /// The group of its [`super::log::KernelLog`].
    pub log: u16,
    /// The alias ranges.
    pub aliases: Vec<Aliases>,
    /// Whether a rule may rewrite a packet. See [`crate::can_set_window`].
    pub can_rewrite: bool,
    /// The pod's own addresses.
    pub sources: Vec<IpAddr>,
    /// How each ClusterIP and port is shared out.
    pub ports: BTreeMap<SocketAddr, Vec<Share>>,
}

/// One endpoint's part of a port's new connections.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    /// The endpoint.
    pub endpoint: SocketAddr,
    /// Against those of the port's other endpoints.
    pub weight: f32,
    /// Whether this part goes to the proxy instead, which chooses an endpoint itself.
    pub is_proxied: bool,
}

impl KernelPathRules {
    /// The name of the table with this id.
    pub fn name(id: u16) -> String {
        format!("{LIVE_TABLES}kernel_path_{id}")
    }

    /// A ClusterIP, and its Service alias if it has one.
    fn ways_to_dial(&self, cluster_ip: IpAddr) -> impl Iterator<Item = IpAddr> {
        let range = self.aliases.iter().find(|range| range.real.contains(&cluster_ip));
        [cluster_ip].into_iter().chain(range.map(|range| replace_prefix(cluster_ip, range.service)))
    }
}

impl PodNetwork {
    /// The table, which the kernel removes when the agent dies. A change of its ports keeps its counters.
    pub fn kernel_path(&self, rules: &KernelPathRules) -> Ruleset {
        let endpoints = rules.ports.values().flatten().map(|share| Port {
            address: share.endpoint.ip(),
            protocol: TCP,
            port: share.endpoint.port(),
        });
        let mut ruleset = Ruleset::from(Table {
            ports: vec![(ENDPOINTS.into(), Arc::new(endpoints.collect()))],
            ..owned_table(KernelPathRules::name(rules.id))
        });
        ruleset.flow_sets = [OPENED, SENT, RECEIVED, SAMPLES].map(String::from).into();
        ruleset.counters = vec![(REFUSED.into(), MAX_REFUSED_PORTS)];
        self.take_calls(&mut ruleset, rules);
        draw_endpoints(&mut ruleset, rules);
        follow_output(&mut ruleset, rules.log);
        follow_input(&mut ruleset, rules);
        ruleset
    }

    /// Picks out the calls that the proxy would take, less those that it might carry differently.
    fn take_calls(&self, ruleset: &mut Ruleset, rules: &KernelPathRules) {
        ruleset.add_chain("aliases", Hook::NatOutput, ALIAS_PRIORITY);
        for range in &rules.aliases {
            ruleset.lead("aliases", &[Match::To(range.service)], &[go_to("calls")], Action::Accept);
        }
        ruleset.add_chain("cluster_ips", Hook::NatOutput, CLUSTER_IP_PRIORITY);
        ruleset.lead("cluster_ips", &[], &[go_to("calls")], Action::Accept);

        let mut calls = ruleset.regular_chain("calls");
        calls.accept(&[Also(Match::Mark(UPSTREAM_MARK))]);
        calls.accept(&[Priority(AGENT_PRIORITY)]);
        if let Some(uplink) = self.uplink {
            calls.accept(&[NotLeavingBy(uplink)]);
        }
        for option in SIGNATURE_OPTIONS {
            calls.accept(&[Also(Match::Opening), TcpOption(option)]);
        }
        calls.accept(&[Also(Match::ToPort(REFUSED.into()))]);
        for &source in &rules.sources {
            // A flow that has a mark already has it from the pod's own rules, which would miss it.
            let is_new_call = [Match::Opening, Match::FlowMark(0)].map(Also);
            calls.accept(&[&is_new_call[..], &[From(source.into()), go_to("ports")]].concat());
        }
    }
}

/// Adds a chain for each port, and the chain that leads to those.
fn draw_endpoints(ruleset: &mut Ruleset, rules: &KernelPathRules) {
    ruleset.regular_chain("ports");
    for (address, shares) in &rules.ports {
        let name = format!("port_{}_{}", address.ip(), address.port()).replace(':', "-");
        for dialled in rules.ways_to_dial(address.ip()) {
            let is_dialled = [Match::Port(address.port()), Match::To(dialled.into())].map(Also);
            ruleset.regular_chain("ports").accept(&[&is_dialled[..], &[go_to(&name)]].concat());
        }

        let has_others = if shares.len() > 1 { HAS_OTHER_ENDPOINTS } else { 0 };
        let mark = SetFlowMark(KERNEL_PATH.value | CONNECTING | has_others);
        let mut chain = ruleset.regular_chain(&name);
        for (share, chance) in shares.iter().zip(chances(shares)).filter(|(_, p)| *p > 0.0) {
            let mut steps = Vec::from_iter((chance < 1.0).then_some(Chance(chance)));
            if share.is_proxied {
                chain.accept(&steps);
            } else {
                steps.push(mark.clone());
                chain.rule(&steps, Action::Translate(share.endpoint));
            }
        }
    }
}

/// Each share's chance to take a connection that those before it have not taken.
fn chances(shares: &[Share]) -> Vec<f32> {
    let mut left = 0.0;
    let mut chances = Vec::from_iter(shares.iter().rev().map(|share| {
        left += share.weight;
        if left > 0.0 { share.weight / left } else { 0.0 }
    }));
    chances.reverse();
    chances
}

fn follow_output(ruleset: &mut Ruleset, group: u16) {
    let log = |what: Logged| LogAs(group, what.prefix());
    ruleset.add_chain("output", Hook::FilterOutput, FOLLOW_PRIORITY);
    let is_syn_or_reset = HasTcpFlag(tcp_flag::SYN | tcp_flag::RST);
    ruleset.lead("output", &[], &[is_syn_or_reset, go_to("syn_or_reset")], Action::Accept);
    let follow = [FlowMarkIs(FOLLOWED), go_to(SENT)];
    ruleset.lead("output", &[], &follow, Action::Accept);

    let mut syn_or_reset = ruleset.regular_chain("syn_or_reset");
    // Conntrack does not translate a packet that it finds out of its window. The pod has no socket for that one, and
    // its reset would cut the connection.
    let is_stray = [HasTcpFlag(tcp_flag::RST), HasNoFlow, Also(Match::ToPort(ENDPOINTS.into()))];
    syn_or_reset.rule(&is_stray, Action::Drop);
    let takes_over = [FlowMarkIs(KERNEL_PATH), lacks(CONNECTING), Also(Match::Opening)];
    syn_or_reset.accept(&[&takes_over[..], &[go_to("taken_over")]].concat());
    syn_or_reset.accept(&follow);

    // A connection takes over the entry of one from the same port that its server has reset, and that one's endpoint.
    // If the endpoint has left, each SYN is dropped until the agent has deleted the entry.
    let mut taken_over = ruleset.regular_chain("taken_over");
    let state = !KERNEL_PATH.mask & !HAS_OTHER_ENDPOINTS;
    let start_again = SetFlowMarkBits(Bits { mask: state, value: CONNECTING });
    taken_over.accept(&[Also(Match::ToPort(ENDPOINTS.into())), start_again]);
    taken_over.go_on(&[AtMostPerSecond(FAILURES_LOGGED_PER_SECOND), log(Logged::StaleSyn)]);
    taken_over.rule(&[], Action::Drop);

    let mut sent = ruleset.regular_chain(SENT);
    // A pod that calls itself sends the replies too, and by input those have lost their endpoint's address.
    sent.accept(&[IsReply(true), go_to(RECEIVED)]);
    sent.go_on(&[Also(Match::Protocol(TCP)), Count(SENT.into(), CountedBy::Sent)]);
    sent.accept(&[
        lacks(CONNECTING | SAMPLED),
        CallerHasSent(LONG_FLOW_PACKETS),
        AtMostPerSecond(LONG_FLOWS_LOGGED_PER_SECOND),
        log(Logged::Long),
    ]);
    sent.accept(&[lacks(CONNECTING | SAMPLED)]);
    // Each repeat is logged, since the log may have lost the last, or the endpoint may have left since.
    for (earlier, what) in
        [(lacks(REPEAT_LOGGED), Logged::RepeatedSyn), (has(REPEAT_LOGGED), Logged::LaterSyn)]
    {
        sent.accept(&[
            has(CONNECTING),
            earlier,
            Confirmed,
            HasTcpFlag(tcp_flag::SYN),
            AtMostPerSecond(FAILURES_LOGGED_PER_SECOND),
            set(REPEAT_LOGGED),
            log(what),
        ]);
    }
    sent.accept(&[
        has(CONNECTING),
        Also(Match::Opening),
        lacks(SAMPLED | REPEAT_LOGGED),
        AtMostPerEndpoint(SAMPLES.into(), SAMPLES_PER_ENDPOINT_PER_SECOND),
        AtMostPerSecond(SAMPLES_PER_SECOND),
        set(SAMPLED),
        log(Logged::Syn),
    ]);
    sent.accept(&[lacks(SAMPLED)]);
    for earlier in 0..MAX_SAMPLED_WRITES {
        let writes =
            |count: u32| Bits { mask: (MAX_SAMPLED_WRITES - 1) * WRITE, value: count * WRITE };
        let (step, what) = match earlier + 1 {
            MAX_SAMPLED_WRITES => (clear(SAMPLED), Logged::Unanswered),
            count => (SetFlowMarkBits(writes(count)), Logged::ClientSent),
        };
        sent.accept(&[HasTcpFlag(tcp_flag::PSH), FlowMarkIs(writes(earlier)), step, log(what)]);
    }
    sent.accept(&[HasTcpFlag(tcp_flag::RST), clear(SAMPLED), log(Logged::ClientReset)]);
    sent.accept(&[HasTcpFlag(tcp_flag::FIN), log(Logged::ClientEnded)]);
}

fn follow_input(ruleset: &mut Ruleset, rules: &KernelPathRules) {
    let log = |what: Logged| LogAs(rules.log, what.prefix());
    ruleset.add_chain("input", Hook::FilterInput, FOLLOW_PRIORITY);
    ruleset.lead(
        "input",
        &[],
        &[FlowMarkIs(FOLLOWED), NotFromLoopback, go_to(RECEIVED)],
        Action::Accept,
    );

    let mut received = ruleset.regular_chain(RECEIVED);
    received.go_on(&[Also(Match::Protocol(TCP)), Count(RECEIVED.into(), CountedBy::Received)]);
    received.accept(&[lacks(CONNECTING | SAMPLED)]);
    received.accept(&[has(CONNECTING), go_to("connecting")]);
    for (flags, what) in
        [(tcp_flag::PSH, Logged::ServerSent), (tcp_flag::FIN | tcp_flag::RST, Logged::ServerEnded)]
    {
        received.accept(&[HasTcpFlag(flags), clear(SAMPLED), log(what)]);
    }

    let mut connecting = ruleset.regular_chain("connecting");
    connecting.accept(&[HasTcpFlag(tcp_flag::SYN), clear(CONNECTING), go_to(OPENED)]);
    connecting.accept(&[HasTcpFlag(tcp_flag::RST), go_to("refusal")]);
    connecting.accept(&[Also(Match::Protocol(TCP))]);
    // What is left is an ICMP error about the SYN.
    connecting.accept(&[go_to("refusal")]);

    let mut refusal = ruleset.regular_chain("refusal");
    refusal.accept(&[AtMostPerSecond(FAILURES_LOGGED_PER_SECOND), go_to("log_refusal")]);
    refusal.accept(&[go_to(REFUSED)]);

    let mut log_refusal = ruleset.regular_chain("log_refusal");
    for port in rules.ports.keys() {
        for dialled in rules.ways_to_dial(port.ip()) {
            log_refusal.go_on(&[
                Also(Match::OriginallyTo(dialled.into())),
                OriginalPorts(port.port()..=port.port()),
                LogAs(rules.log, Logged::Refused.prefix_with(*port)),
            ]);
        }
    }
    log_refusal.accept(&[go_to(REFUSED)]);

    let mut refused = ruleset.regular_chain(REFUSED);
    refused.accept(&[lacks(HAS_OTHER_ENDPOINTS)]);
    refused.go_on(&[RememberDialled(REFUSED.into(), REFUSED_MILLISECONDS)]);
    // Linux takes a wrong acknowledgement of its SYN for a stray from an older connection. It ignores the reset, and
    // sends the SYN again after two ticks of its clock. If it hears nothing, that takes a second.
    if rules.can_rewrite {
        refused.accept(&[Also(Match::Protocol(TCP)), ClearAcknowledgement]);
    }
    refused.rule(&[], Action::Drop);

    // A connection is either sampled, and then counted by whoever reads the log, or counted here.
    let mut opened = ruleset.regular_chain(OPENED);
    opened.accept(&[has(SAMPLED), log(Logged::Connected)]);
    opened.accept(&[Count(OPENED.into(), CountedBy::Received)]);
}

fn go_to(chain: &str) -> Extension {
    GoTo(chain.into())
}

fn has(bits: u32) -> Extension {
    FlowMarkIs(Bits { mask: bits, value: bits })
}

fn lacks(bits: u32) -> Extension {
    FlowMarkIs(Bits { mask: bits, value: 0 })
}

fn set(bits: u32) -> Extension {
    SetFlowMarkBits(Bits { mask: bits, value: bits })
}

fn clear(bits: u32) -> Extension {
    SetFlowMarkBits(Bits { mask: bits, value: 0 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_in_turn_give_each_endpoint_its_weight() {
        let weights = [1.0, 0.0, 2.0, 1.0, 0.0];
        let endpoint = "10.1.0.1:80".parse().unwrap();
        let shares = weights.map(|weight| Share { endpoint, weight, is_proxied: false });
        assert_eq!(chances(&shares), [0.25, 0.0, 2.0 / 3.0, 1.0, 0.0]);
    }
}
