//! nftables tables as plain values, and a [`super::Nftables`] that makes the kernel hold them.
//!
//! Tables are of the `inet` family. A set holds both address families, and a rule applies to
//! each family that its addresses allow.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
    sync::Arc,
};

use ipnet::IpNet;

/// Sorted address ranges that do not overlap.
pub type Ranges = Vec<RangeInclusive<IpAddr>>;

/// A set of ports, shared by the tables that have it.
pub type Ports = Arc<BTreeSet<Port>>;

/// TCP's protocol number.
pub const TCP: u8 = 6;

/// UDP's.
pub const UDP: u8 = 17;

/// An address, a protocol number and a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Port {
    pub address: IpAddr,
    pub protocol: u8,
    pub port: u16,
}

/// A table.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Table {
    /// Its name.
    pub name: String,
    /// A comment, fixed when the table is first made.
    pub comment: String,
    /// Whether the kernel removes it when its [`super::Nftables`] closes.
    pub owned: bool,
    /// Its named sets of addresses.
    pub ranges: Vec<(String, Ranges)>,
    /// Its named sets of ports, which are updated in place.
    pub ports: Vec<(String, Ports)>,
    /// Its chains.
    pub chains: Vec<Chain>,
}

/// A base chain, which accepts what no rule decides.
#[derive(Clone, Debug, PartialEq)]
pub struct Chain {
    /// Its name.
    pub name: String,
    /// Where it runs.
    pub hook: Hook,
    /// Lower runs first.
    pub priority: i32,
    /// Its rules.
    pub rules: Vec<Rule>,
}

/// Where a chain runs. NAT chains see only a flow's first packet, until one of them translates it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "netfilter defines them")]
pub enum Hook {
    NatPrerouting,
    NatOutput,
    NatPostrouting,
    FilterForward,
    FilterInput,
    FilterOutput,
    FilterPostrouting,
    FilterPrerouting,
    RouteOutput,
}

/// An action, taken if every condition holds.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule(pub Vec<Match>, pub Action);

/// A condition on a packet.
#[derive(Clone, Debug, PartialEq)]
pub enum Match {
    /// It has this protocol number.
    Protocol(u8),
    /// It is for this port.
    Port(u16),
    /// It is for one of these ports.
    Ports(RangeInclusive<u16>),
    /// Its destination is an address of this namespace. For a packet that is arriving, this needs a kernel with
    /// `fib`, unless [`crate::PodNetwork`] has fitted the table.
    Local,
    /// It came in on the loopback interface.
    FromLoopback,
    /// It opens a TCP connection.
    Opening,
    /// It has this DSCP.
    Dscp(u8),
    /// It has this TCP window.
    Window(u16),
    /// Its flow has this mark.
    FlowMark(u32),
    /// It is a reply in a flow that was given this [zone](Action::Zone).
    ReplyInZone(u16),
    /// It came from another host, and its source has been translated.
    ForwardedAndMasqueraded,
    /// Its destination is in this set of ports, as a [host](Port::host).
    ToHost(String),
    /// Its destination is no address of this namespace.
    NotLocal,
    /// It is TCP, and does not open a connection.
    MidStream,
    /// Its socket has this mark.
    Mark(u32),
    /// It does not.
    NotMark(u32),
    /// Its flow has been answered, or it is an error about such a flow.
    Established,
    /// Its flow has not been answered yet.
    New,
    /// It is the first of its flow, and no rule has translated its destination.
    FirstAndUntranslated,
    /// Its destination is in this network.
    To(IpNet),
    /// Its flow's destination was in this network before any translation.
    OriginallyTo(IpNet),
    /// Its source is in this set of addresses.
    FromSet(String),
    /// Its destination is in this set of addresses.
    ToSet(String),
    /// Its destination, protocol and port are in this set of ports.
    ToPort(String),
    /// Always holds. The sets after it see the destination as moved into this network.
    SeenIn(IpNet),
    /// Holds once in this many times, at random.
    OneIn(u32),
}

/// What a rule does. Each ends its chain.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Goes on to the next chain.
    Accept,
    /// Discards the packet.
    Drop,
    /// Answers as a closed port does.
    Refuse,
    /// Translates the flow to this loopback listener.
    Redirect(SocketAddr),
    /// Redirects an inbound flow to a listener on every address, and gives the flow this mark.
    Take(SocketAddr, u32),
    /// Gives the packet this mark.
    Mark(u32),
    /// Tracks the packet in this conntrack zone, and its replies in the usual one.
    Zone(u16),
    /// Sets the packet's TCP window.
    SetWindow(u16),
    /// Sends the packet's start to this log, up to a few hundred times a second.
    Log(u16),
    /// Translates the flow to this address and port.
    Translate(SocketAddr),
    /// Translates the flow's destination into this network, keeping the host bits.
    MoveTo(IpNet),
    /// Moves this one packet's destination into this network, unknown to conntrack.
    Disguise(IpNet),
    /// Gives the packet this mark, and hides it from conntrack and so from NAT.
    Untrack(u32),
    /// Hands the packet, unchanged, to the transparent socket at this address.
    Deliver(SocketAddr),
    /// Gives the flow the outgoing interface's address.
    Masquerade,
}

impl Port {
    /// An address by itself. A set of these is edited in place, as one of ranges is not.
    pub fn host(address: IpAddr) -> Self {
        Self { address, protocol: 0, port: 0 }
    }
}

/// One question about a packet: whether its destination is in a set of ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Lookup {
    pub(crate) family: Family,
    /// Whether the protocol and port count. If not, the set is of [hosts](Port::host).
    pub(crate) has_port: bool,
    /// The network that the destination is [moved into](Match::SeenIn) first.
    pub(crate) seen_in: Option<IpNet>,
}

impl Match {
    /// The set of ports that it consults and how, if it consults one.
    pub(crate) fn lookup(
        &self,
        family: Family,
        seen_in: Option<IpNet>,
    ) -> Option<(String, Lookup)> {
        let (Self::ToPort(set) | Self::ToHost(set)) = self else { return None };
        Some((set.clone(), Lookup { family, has_port: matches!(self, Self::ToPort(_)), seen_in }))
    }
}

impl Chain {
    /// A chain with these rules.
    pub fn new(name: &str, hook: Hook, priority: i32, rules: Vec<Rule>) -> Self {
        Self { name: name.into(), hook, priority, rules }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Family {
    V4,
    V6,
}

impl Family {
    pub(crate) const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub(crate) fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub(crate) fn pick<T>(self, v4: T, v6: T) -> T {
        if self == Self::V4 { v4 } else { v6 }
    }

    /// How many of the 32-bit registers an address takes.
    pub(crate) fn address_registers(self) -> u32 {
        self.pick(1, 4)
    }

    /// Its `NFPROTO_` number.
    pub(crate) fn number(self) -> u8 {
        self.pick(libc::NFPROTO_IPV4, libc::NFPROTO_IPV6) as u8
    }

    /// The kernel's name for this family's half of a set.
    pub(crate) fn set(self, name: &str) -> String {
        format!("{name}_{}", self.pick("v4", "v6"))
    }
}

pub(crate) const DNS_PORT: u16 = 53;

/// The priority of rhumb's masquerade chain.
/// It is after kube-proxy's and the CNI's own rules, where ip-masq-agent has its chain too.
pub(crate) const MASQUERADE_PRIORITY: i32 = 110;
