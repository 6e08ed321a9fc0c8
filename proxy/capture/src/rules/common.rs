//! Rules and types that several of the tables share.
//!
//! Each of the other modules here describes tables as plain values. [`crate::nft`] writes them to the
//! kernel.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use crate::nft::table::{Action, DNS_PORT, Match, Rule, Table};

/// Starts the name of each agent's own table.
pub(crate) const LIVE_TABLES: &str = "rhumb_live_";

/// The first priority that a NAT chain may have, so that no translation of the pod's own ends the flow's way first.
pub(crate) const FIRST_NAT: i32 = -199;

/// Every address of each family.
pub(crate) const EVERYTHING: [IpNet; 2] = [
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::UNSPECIFIED, 0)),
    IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::UNSPECIFIED, 0)),
];

/// An empty table that the kernel removes when the agent dies.
pub(crate) fn owned_table(name: String) -> Table {
    Table { name, comment: "goes when the agent does".into(), owned: true, ..Table::default() }
}

/// Every address in the family of this one.
pub(crate) fn everything_like(address: IpAddr) -> IpNet {
    EVERYTHING[usize::from(address.is_ipv6())]
}

/// The address in `net` that has the same host bits.
pub(crate) fn replace_prefix(address: IpAddr, net: IpNet) -> IpAddr {
    match (address, net) {
        (IpAddr::V4(address), IpNet::V4(net)) => (address & net.hostmask() | net.network()).into(),
        (IpAddr::V6(address), IpNet::V6(net)) => (address & net.hostmask() | net.network()).into(),
        _ => address,
    }
}

/// To conntrack, a connection from before enrolment is new. Translating it would reset it.
pub(crate) fn accept_non_syn() -> Rule {
    Rule(vec![Match::MidStream], Action::Accept)
}

/// A flow to an IPv6 link-local address is tied to its interface, and cannot be sent to loopback.
pub(crate) fn accept_link_local() -> Rule {
    let link_local = Ipv6Net::new_assert(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0), 10);
    Rule(vec![Match::To(link_local.into())], Action::Accept)
}

/// A lookup that leaves the pod. A resolver inside it is captured when it asks in turn.
pub(crate) fn lookup(protocol: u8) -> Vec<Match> {
    vec![Match::Protocol(protocol), Match::Port(DNS_PORT), Match::NotLocal]
}

/// A Service range and its two alias ranges, all of one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aliases {
    /// The Service range.
    pub real: IpNet,
    /// The aliases that stand for the outside hosts at the range's addresses.
    pub external: IpNet,
    /// The aliases that stand for the Services at the range's addresses.
    pub service: IpNet,
}
