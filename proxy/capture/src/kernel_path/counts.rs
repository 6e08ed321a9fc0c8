//! Reads what the kernel path's rules have counted in one pod: connections and bytes, by port and endpoint.
//!
//! A rule that counts adds a few percent to a small round trip. Conntrack's own counters cost nearly nothing, but must
//! be asked for one flow at a time. So the rules count a flow's first packets, and conntrack those of a long one.

use std::{collections::BTreeMap, io, net::SocketAddr};

use super::{
    flows::{KernelFlow, LONG},
    rules::{KernelPathRules, OPENED, RECEIVED, SENT},
};
use crate::{
    netlink::{
        conntrack::{Ends, find, mark_and_trust_server},
        request::address,
    },
    nft::{counter_set::CounterSets, table::Family},
};

/// The most flows of one pod that are asked for one by one. The rules go on counting any others.
const MAX_LONG_FLOWS: usize = 1024;
/// Conntrack does not tell how long a flow's TCP headers are. This is with time stamps, as Linux sends them.
const USUAL_TCP_HEADER_BYTES: u64 = 32;

/// One pod's counters.
#[derive(Debug)]
pub struct KernelCounter {
    sets: CounterSets,
    /// What conntrack had counted when it was last asked, by the application's end and the endpoint.
    long_flows: BTreeMap<[SocketAddr; 2], [[u64; 2]; 2]>,
}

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
        Ok(Self {
            sets: CounterSets::open(KernelPathRules::name(id))?,
            long_flows: BTreeMap::new(),
        })
    }

    /// Counts a flow by conntrack's counters from now on, and no longer by the rules. It then needs no rule to keep a packet
    /// that is out of its window from cutting it, either.
    pub fn follow(&mut self, client: SocketAddr, endpoint: SocketAddr) {
        let (socket, ends) = (&self.sets.socket, Ends { client, server: endpoint });
        if self.long_flows.len() < MAX_LONG_FLOWS
            && mark_and_trust_server(socket, ends, LONG).is_ok()
            && let Ok(entry) = find(socket, ends)
        {
            self.long_flows.entry([client, endpoint]).or_insert(entry.counts);
        }
    }

    /// Follows those that an earlier agent followed.
    pub fn adopt(&mut self, flows: &[KernelFlow]) {
        let long = flows.iter().filter(|flow| flow.is_long && flow.is_open);
        long.for_each(|flow| self.follow(flow.client, flow.endpoint));
    }

    /// What is new since the last call, by the address that was dialled and then the endpoint.
    pub fn read(&mut self) -> io::Result<BTreeMap<[SocketAddr; 2], KernelCounts>> {
        let mut all = BTreeMap::<_, KernelCounts>::new();
        for (set, family) in
            [OPENED, SENT, RECEIVED].into_iter().flat_map(|set| Family::BOTH.map(|f| (set, f)))
        {
            for (key, new) in self.sets.read(family.set(set))? {
                let Some((ends, tcp_header_bytes)) = parse(&key).filter(|_| new.packets > 0) else {
                    continue;
                };
                let bytes = payload([new.packets, new.bytes], family, tcp_header_bytes);
                let counts = all.entry(ends).or_default();
                match set {
                    OPENED => counts.opened += new.packets,
                    SENT => counts.sent_bytes += bytes,
                    _ => counts.received_bytes += bytes,
                }
            }
        }
        self.read_long_flows(&mut all);
        Ok(all)
    }

    /// Conntrack keeps a closed flow for at least ten seconds, so its last bytes are counted too.
    fn read_long_flows(&mut self, all: &mut BTreeMap<[SocketAddr; 2], KernelCounts>) {
        self.long_flows.retain(|&[client, endpoint], last| {
            let found = find(&self.sets.socket, Ends { client, server: endpoint });
            // Without the mark, it is a later flow from the same port.
            let Some(entry) = found.ok().filter(|entry| entry.mark & LONG != 0) else {
                return false;
            };
            if entry.counts != *last {
                let [sent, received] = [0, 1].map(|way| {
                    let new =
                        [0, 1].map(|unit| entry.counts[way][unit].saturating_sub(last[way][unit]));
                    payload(new, Family::of(client.ip()), USUAL_TCP_HEADER_BYTES)
                });
                let counts = all.entry([entry.original.server, endpoint]).or_default();
                counts.sent_bytes += sent;
                counts.received_bytes += received;
            }
            *last = entry.counts;
            entry.is_open_connection()
        });
    }
}

/// What so many packets and bytes have carried, less their headers.
fn payload([packets, bytes]: [u64; 2], family: Family, tcp_header_bytes: u64) -> u64 {
    bytes.saturating_sub(packets * (family.pick(20, 40) + tcp_header_bytes))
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
