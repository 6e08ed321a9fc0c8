//! What the node's conntrack and counters say of egress flows.

use std::{collections::BTreeMap, io, net::IpAddr};

use super::{
    mark::{ANY, EgressMark},
    plan::EGRESS_TABLE,
};
use crate::{
    netlink::conntrack::{self, Entry},
    nft::nftables::Nftables,
};

/// A flow in the node's conntrack.
#[derive(Clone, Copy, Debug)]
pub struct EgressFlow {
    /// None if no policy has taken it.
    pub mark: Option<EgressMark>,
    /// The IP protocol's number.
    pub protocol: u8,
    /// Who began it.
    pub client: IpAddr,
    /// The address and port that it reaches. A protocol with no ports has 0.
    pub server: (IpAddr, u16),
    /// The address that the server sees.
    pub source: IpAddr,
    /// Whether it is TCP, has been answered, and has not been closed.
    pub is_open_connection: bool,
}

impl From<&Entry> for EgressFlow {
    fn from(entry: &Entry) -> Self {
        Self {
            mark: EgressMark::parse(entry.mark),
            protocol: entry.protocol,
            client: entry.original.client.ip(),
            server: (entry.reply.client.ip(), entry.reply.client.port()),
            source: entry.reply.server.ip(),
            is_open_connection: entry.is_open_connection(),
        }
    }
}

/// Shows `visit` each flow that has an egress mark.
pub fn egress_flows(mut visit: impl FnMut(EgressFlow)) -> io::Result<()> {
    conntrack::visit_entries(Some(ANY), |entry| {
        visit(entry.into());
        false
    })
}

/// Deletes the flows that pass a test, so that their next packets are judged as new.
pub fn forget_flows(is_forgotten: impl Fn(EgressFlow) -> bool) -> io::Result<()> {
    conntrack::visit_entries(None, |entry| is_forgotten(entry.into()))
}

/// What the table has counted since it was made, by mark.
pub fn egress_counters() -> io::Result<BTreeMap<EgressMark, u64>> {
    let counters = Nftables::open().map_err(io::Error::other)?.named_counters(EGRESS_TABLE)?;
    let by_mark = counters
        .into_iter()
        .filter_map(|(name, count)| Some((EgressMark::of_counter(&name)?, count)));
    Ok(by_mark.collect())
}

/// How many first packets the node has dropped because NAT found them no free port. The kernel keeps one count for
/// all flows.
pub fn failed_translations() -> io::Result<u64> {
    conntrack::failed_inserts()
}
