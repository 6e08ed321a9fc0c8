//! Where each field that a rule reads or writes lies in a packet.

use netlink_bindings::nftables::PayloadBase;

use super::table::Family;

/// Some bytes of a packet's headers.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    pub(super) header: PayloadBase,
    pub(super) offset: u32,
    pub(super) length: u32,
}

/// The two bytes that hold the DSCP, in either family.
pub(crate) const TRAFFIC_CLASS: Field = Field::network(0, 2);
const IPV4_SOURCE: Field = Field::network(12, 4);
const IPV6_SOURCE: Field = Field::network(8, 16);
const IPV4_DESTINATION: Field = Field::network(16, 4);
const IPV6_DESTINATION: Field = Field::network(24, 16);
pub(crate) const IPV4_TTL: Field = Field::network(8, 1);
pub(crate) const IPV6_HOP_LIMIT: Field = Field::network(7, 1);
pub(crate) const IPV4_CHECKSUM: Field = Field::network(10, 2);
pub(crate) const SOURCE_PORT: Field = Field::transport(0, 2);
pub(crate) const DESTINATION_PORT: Field = Field::transport(2, 2);
pub(crate) const TCP_ACKNOWLEDGEMENT: Field = Field::transport(8, 4);
/// The byte whose upper half is the TCP header's length, in units of four bytes.
pub(crate) const TCP_DATA_OFFSET: Field = Field::transport(12, 1);
pub(crate) const TCP_FLAGS: Field = Field::transport(13, 1);
/// The four bytes that have the flags as their second.
pub(crate) const TCP_FLAGS_WORD: Field = Field::transport(12, 4);
pub(crate) const TCP_WINDOW: Field = Field::transport(14, 2);
pub(crate) const TCP_CHECKSUM: Field = Field::transport(16, 2);
pub(crate) const ICMP_TYPE: Field = Field::transport(0, 1);
pub(crate) const ICMPV6_CHECKSUM: Field = Field::transport(2, 2);
// These are in the IP header that an ICMP error quotes, after its own eight bytes.
pub(crate) const QUOTED_IPV4_SOURCE: Field = Field::transport(8 + 12, 4);
pub(crate) const QUOTED_IPV4_CHECKSUM: Field = Field::transport(8 + 10, 2);
pub(crate) const QUOTED_IPV6_SOURCE: Field = Field::transport(8 + 8, 16);
/// `ANCOUNT`, in a DNS message that follows a UDP header.
pub(crate) const DNS_ANSWER_COUNT: Field = Field::transport(14, 2);

impl Field {
    pub(crate) fn source(family: Family) -> Self {
        family.pick(IPV4_SOURCE, IPV6_SOURCE)
    }

    pub(crate) fn destination(family: Family) -> Self {
        family.pick(IPV4_DESTINATION, IPV6_DESTINATION)
    }

    const fn network(offset: u32, length: u32) -> Self {
        Self { header: PayloadBase::NetworkHeader, offset, length }
    }

    const fn transport(offset: u32, length: u32) -> Self {
        Self { header: PayloadBase::TransportHeader, offset, length }
    }
}
