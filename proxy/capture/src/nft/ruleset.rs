//! A [`Table`] with rules that need more than [`super::Match`] can say.
//!
//! `Match` and `Action` are released, and a program may match on every variant, so they cannot grow.
//! Further conditions and actions are [`Extension`]s, which only this crate can name.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    ops::RangeInclusive,
    os::fd::OwnedFd,
    sync::Arc,
};

use ipnet::IpNet;

use super::table::{Action, Chain, Hook, Lookup, Match, Rule, Table};
use crate::marks::Bits;

/// The set of a namespace's own addresses. A table that has it needs no `fib` for [`Match::Local`].
pub(crate) const LOCAL_SET: &str = "local";

/// What [`super::Nftables`] writes: a table, and the rules that go at the head of its chains.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ruleset {
    pub(crate) table: Table,
    /// Each has the name of its chain. They keep their order.
    pub(crate) leading: Vec<(String, ExtendedRule)>,
    /// The rules that stay in a chain when [`Self::run_only_for`] moves the others out, each with its name.
    pub(crate) entries: Vec<(String, ExtendedRule)>,
    /// The chains with no hook, by name. A change to these alone rewrites no other chain, and no set.
    pub(crate) regular_chains: BTreeMap<String, Vec<ExtendedRule>>,
    pub(crate) programs: Programs,
    /// A condition for each rule that hands a packet to the agent.
    pub(crate) while_alive: Option<Program>,
    /// The sets that rules fill with any other keys than those of `flow_sets`, each with the most keys that it holds.
    pub(crate) counters: Vec<(String, u32)>,
    /// The sets that rules fill with the keys of [`CountedBy::Sent`].
    pub(crate) flow_sets: Vec<String>,
    /// The [`super::Hook::FilterInput`] chains that are made NAT chains, and so see only a flow's first packet.
    pub(crate) nat_input: Vec<String>,
    /// What [`Extension::CountAs`] adds to. Unlike a set, such a counter keeps its value when the table is rewritten.
    pub(crate) named_counters: BTreeSet<String>,
}

/// The bits of a TCP header's flags.
pub(crate) mod tcp_flag {
    pub(crate) const FIN: u8 = 0x01;
    pub(crate) const SYN: u8 = 0x02;
    pub(crate) const RST: u8 = 0x04;
    pub(crate) const PSH: u8 = 0x08;
    pub(crate) const ACK: u8 = 0x10;
}

/// The key by which packets are counted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CountedBy {
    /// The destination, the protocol and the destination port.
    Destination,
    /// The source, the hop limit and the destination port.
    Source,
    /// For a [flow set](Ruleset::flow_sets): where its flow was dialled to, its destination, and its TCP header's length.
    Sent,
    /// The same, with its source in place of its destination.
    Received,
}

/// Adds rules to a chain that has no hook.
pub(crate) struct RegularChain<'a>(&'a mut Vec<ExtendedRule>);

/// The BPF programs that answer lookups in sets which the table does not hold itself, by the set's name.
pub(crate) type Programs = BTreeMap<(String, Lookup), Program>;

/// A BPF program that has been loaded.
#[derive(Clone, Debug)]
pub(crate) struct Program(pub(crate) Arc<OwnedFd>);

/// A rule, with extensions that run after its own conditions.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ExtendedRule {
    pub(crate) rule: Rule,
    pub(crate) extensions: Vec<Extension>,
}

/// A condition on a packet, or something that is done to it. An interface is given by its index.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Extension {
    /// It came in on this interface.
    ArrivedBy(u32),
    /// It came in on any but the loopback interface.
    NotFromLoopback,
    /// It came in on an interface that is not Ethernet: loopback, or a VPN's tunnel.
    NotFromEthernet,
    /// It is being sent, and not by this interface.
    NotLeavingBy(u32),
    /// Its source is in this network.
    From(IpNet),
    /// It is a reply in its flow, or is not.
    IsReply(bool),
    /// Its source is not in this set of ranges.
    NotFromSet(String),
    /// Its socket has this `SO_PRIORITY`.
    Priority(u32),
    /// It has this TCP option.
    TcpOption(u8),
    /// It is from this port.
    SourcePort(u16),
    /// No rule has hidden it from conntrack, or one has.
    IsTracked(bool),
    /// Its flow's destination has been translated.
    Translated,
    /// Its flow's source has been translated.
    SourceTranslated,
    /// Its flow was for one of these ports before any translation.
    OriginalPorts(RangeInclusive<u16>),
    /// Always holds, and gives its flow this mark.
    SetFlowMark(u32),
    /// Always holds, and gives the packet this mark.
    SetMark(u32),
    /// Always holds, and does to its source what [`Action::Disguise`] does to a destination.
    DisguiseSource(IpNet),
    /// It is an ICMP error that says that a packet was too big. That packet's source, as it quotes it, is moved into this
    /// network.
    DisguiseQuotedSource(IpNet),
    /// Always holds, and sets its TCP source port to 0, unknown to conntrack.
    ClearSourcePort,
    /// Its TCP source port is 0, and is set to the one that its flow began with.
    RestoreSourcePort,
    /// Always holds while the set has room, and counts the packet there.
    Count(String, CountedBy),
    /// It is a DNS response over UDP that has an answer.
    DnsAnswer,
    /// It came in on an interface whose name starts so, or did not.
    ArrivedByName(String, bool),
    /// It is routed to an interface whose name starts so.
    LeavingByName(String),
    /// It is routed to another next hop than this.
    NextHopIsNot(IpAddr),
    /// An earlier packet of its flow has got through.
    Confirmed,
    /// Conntrack finds it invalid, or a rule has hidden it from conntrack.
    HasNoFlow,
    /// This holds too. It is for a condition that should come after a cheaper one.
    Also(Match),
    /// It is not [established](Match::Established).
    NotEstablished,
    /// A program has sent it, and not the kernel itself.
    FromProgram,
    /// Its source is in this set of ports, as a [host](super::Port::host).
    FromHost(String),
    /// Its mark has these bits.
    MarkIs(Bits),
    /// Its flow's has.
    FlowMarkIs(Bits),
    /// Always holds, and sets these bits of its mark.
    SetMarkBits(Bits),
    /// Likewise for its flow's.
    SetFlowMarkBits(Bits),
    /// Always holds, and gives it those bits of its flow's mark that are in this mask, and no other.
    MarkFromFlow(u32),
    /// It is TCP, and has any of these [flags](tcp_flag).
    HasTcpFlag(u8),
    /// Its flow's caller has sent at least this many packets. A rule with this has conntrack count every new flow.
    CallerHasSent(u64),
    /// Holds at random, with this probability.
    Chance(f32),
    /// Holds at most this often.
    AtMostPerSecond(u32),
    /// Likewise, for each key of [`CountedBy::Sent`] in this flow set.
    AtMostPerEndpoint(String, u32),
    /// Always holds, and sends the packet to this log, with this prefix.
    LogAs(u16, String),
    /// Holds while the set has room, and keeps there for so many milliseconds the TCP port that its flow was dialled to.
    RememberDialled(String, u64),
    /// Always holds, and sets its TCP acknowledgement number to 0.
    ClearAcknowledgement,
    /// Goes on to the next rule, in place of the rule's action.
    GoOn,
    /// Always holds, and lowers a SYN's maximum segment size to what its routes carry.
    ClampSegmentSize,
    /// Always holds, and hides it from conntrack.
    Untrack,
    /// Always holds, and adds to this named counter.
    CountAs(String),
    /// Translates its flow's source to this address, which ends the chain.
    TranslateSource(IpAddr),
    /// Goes on in this other chain, and does not come back.
    GoTo(String),
}

impl Ruleset {
    /// Adds a chain that has only the rules which [`Self::lead`] gives it.
    pub(crate) fn add_chain(&mut self, name: &str, hook: Hook, priority: i32) {
        self.table.chains.push(Chain::new(name, hook, priority, Vec::new()));
    }

    /// The chain of this name that has no hook. It is added if need be.
    pub(crate) fn regular_chain(&mut self, name: &str) -> RegularChain<'_> {
        RegularChain(self.regular_chains.entry(name.into()).or_default())
    }

    /// Adds a named counter, and returns what adds to it.
    pub(crate) fn counter(&mut self, name: String) -> Extension {
        self.named_counters.insert(name.clone());
        Extension::CountAs(name)
    }

    /// Has a chain's rules run only for the packets that meet all of these conditions, or those of another call.
    ///
    /// It is for a chain that every packet meets and few concern. The rules move to [a chain of their own](rules_chain), and
    /// the other packets just run off the end of this one, which is quicker than a rule that accepts them.
    pub(crate) fn run_only_for(&mut self, chain: &str, when: &[Match], extensions: &[Extension]) {
        self.add_entry(chain, when, &[extensions, &[Extension::GoTo(rules_chain(chain))]].concat());
    }

    /// Adds a rule for the packets that [`Self::run_only_for`] has not sent on. It accepts them.
    pub(crate) fn add_entry(&mut self, chain: &str, when: &[Match], extensions: &[Extension]) {
        let rule = Rule(when.into(), Action::Accept);
        self.entries.push((chain.into(), ExtendedRule { rule, extensions: extensions.into() }));
    }

    /// Adds a rule to a chain, ahead of the table's own rules.
    pub(crate) fn lead(
        &mut self,
        chain: &str,
        when: &[Match],
        extensions: &[Extension],
        action: Action,
    ) {
        let rule = ExtendedRule { rule: Rule(when.into(), action), extensions: extensions.into() };
        self.leading.push((chain.into(), rule));
    }
}

/// Where the kernel holds the rules of a chain that [runs only for](Ruleset::run_only_for) some packets.
pub(crate) fn rules_chain(chain: &str) -> String {
    format!("{chain}_rules")
}

impl From<Table> for Ruleset {
    fn from(table: Table) -> Self {
        Self { table, ..Self::default() }
    }
}

impl RegularChain<'_> {
    pub(crate) fn rule(&mut self, steps: &[Extension], action: Action) {
        self.0.push(ExtendedRule { rule: Rule(Vec::new(), action), extensions: steps.into() });
    }

    /// Adds a rule that ends the chain, unless its last step leads to another.
    pub(crate) fn accept(&mut self, steps: &[Extension]) {
        self.rule(steps, Action::Accept);
    }

    /// Adds a rule after which the next one runs, whatever this one finds.
    pub(crate) fn go_on(&mut self, steps: &[Extension]) {
        self.accept(&[steps, &[Extension::GoOn]].concat());
    }
}

impl PartialEq for Program {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
