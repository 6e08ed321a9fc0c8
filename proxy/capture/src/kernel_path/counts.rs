//! Reads what the kernel path's rules have counted in one pod: connections and bytes, by port and endpoint.

use std::{collections::BTreeMap, io, net::SocketAddr};

use super::rules::{KernelPathRules, OPENED, RECEIVED, SENT};
use crate::{
    netlink::request::address,
    nft::{counter_set::CounterSets, table::Family},
};

/// One pod's counters.
#[derive(Debug)]
pub struct KernelCounter(CounterSets);

/// What is new between one address that is dialled and one endpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KernelCounts {
    /// The connections that were made, less those that were sampled.
    pub opened: u64,
    /// The bytes of the caller's streams. One that is sent twice counts twice.
    pub sent_bytes: u64,
    /// Likewise, of the endpoint's.
    pub received_bytes: u64,
}

impl KernelCounter {
    /// For the table with this id, in the calling thread's namespace.
    pub fn open(id: u16) -> io::Result<Self> {
        CounterSets::open(KernelPathRules::name(id)).map(Self)
    }

    /// What is new since the last call, by the address that was dialled and then the endpoint.
    pub fn read(&mut self) -> io::Result<BTreeMap<[SocketAddr; 2], KernelCounts>> {
        let mut all = BTreeMap::<_, KernelCounts>::new();
        for (set, family) in
            [OPENED, SENT, RECEIVED].into_iter().flat_map(|set| Family::BOTH.map(|f| (set, f)))
        {
            for (key, new) in self.0.read(family.set(set))? {
                let Some((ends, tcp_header_bytes)) = parse(&key).filter(|_| new.packets > 0) else {
                    continue;
                };
                let header_bytes = family.pick(20, 40) + tcp_header_bytes;
                let bytes = new.bytes.saturating_sub(new.packets * header_bytes);
                let counts = all.entry(ends).or_default();
                match set {
                    OPENED => counts.opened += new.packets,
                    SENT => counts.sent_bytes += bytes,
                    _ => counts.received_bytes += bytes,
                }
            }
        }
        Ok(all)
    }
}

/// A key has two addresses with their ports, and the byte with the TCP header's length. Each is padded to four bytes.
fn parse(key: &[u8]) -> Option<([SocketAddr; 2], u64)> {
    let (ends, &[data_offset, ..]) = key.split_last_chunk::<4>()?;
    let end = |bytes: &[u8]| {
        let (ip, &[high, low, _, _]) = bytes.split_last_chunk()?;
        Some(SocketAddr::new(address(ip)?, u16::from_be_bytes([high, low])))
    };
    let (dialled, endpoint) = ends.split_at(ends.len() / 2);
    Some(([end(dialled)?, end(endpoint)?], u64::from(data_offset >> 4) * 4))
}
