//! Reads what [`crate::rules::flow_counts`] has counted in one pod.
//!
//! Nothing wakes the agent for a flow. It asks every few seconds, and gets what is new since it last did.

use std::{io, net::IpAddr};

use crate::{
    error::Error,
    netlink::{
        nflog::{AnswerLog, open_log},
        request::address,
        route::uplink_index,
    },
    nft::{
        counter_set::CounterSets,
        nftables::Nftables,
        table::{Family, TCP},
    },
    rules::flow_counts::{INBOUND, MAX_COUNTERS, OUTBOUND, TRANSLATED, ruleset, table_name},
};

/// The hop limit that Linux gives the packets that it sends itself.
const DEFAULT_HOP_LIMIT: u8 = 64;
/// A set that lists this many keys may be full, since expired ones take room until they are freed.
const NEARLY_FULL: usize = MAX_COUNTERS as usize * 3 / 4;

/// One pod's counters, and its DNS answers.
#[derive(Debug)]
pub struct FlowCounter {
    sets: CounterSets,
    /// None on a kernel with no nfnetlink_log.
    answers: Option<AnswerLog>,
}

/// What is new since the last reading.
#[derive(Debug, Default)]
pub struct FlowCounts {
    /// The flows that have begun.
    pub flows: Vec<CountedFlow>,
    /// The DNS responses that the pod has had, oldest first.
    pub answers: Vec<Vec<u8>>,
    /// Whether some callers may have gone uncounted: there were too many, or the pod's own NAT sent them on.
    pub may_lack_callers: bool,
}

/// New flows with one peer, on one port.
#[derive(Clone, Copy, Debug)]
pub struct CountedFlow {
    /// Whether the peer is the caller.
    pub is_inbound: bool,
    /// For an outbound flow, this is after the pod's own rules have translated it.
    pub peer: IpAddr,
    /// The IP protocol's number.
    pub protocol: u8,
    /// The server's port.
    pub port: u16,
    /// Whether an inbound flow has been through a router. If it bears the node's address, the node has masqueraded it.
    pub was_routed: bool,
    /// How many.
    pub count: u64,
}

impl FlowCounter {
    /// Starts counting in the calling thread's namespace, for as long as its `nftables` is open.
    ///
    /// `id` numbers the table. The log group of that number is left free.
    pub fn start(nftables: &mut Nftables, id: u16) -> Result<Self, Error> {
        let sets = CounterSets::open(table_name(id)).map_err(Error::Read)?;
        let uplink = uplink_index();
        let answers = match open_log(id, AnswerLog::open) {
            Ok((group, log))
                if nftables.apply_ruleset(ruleset(id, uplink, Some(group))).is_ok() =>
            {
                Some(log)
            }
            _ => nftables.apply_ruleset(ruleset(id, uplink, None)).map(|()| None)?,
        };
        Ok(Self { sets, answers })
    }

    /// Stops counting.
    pub fn stop(self, nftables: &mut Nftables) -> Result<(), Error> {
        nftables.remove(&self.sets.table).map(drop)
    }

    /// Asks the kernel.
    pub fn read(&mut self) -> io::Result<FlowCounts> {
        let mut counts = FlowCounts::default();
        for family in Family::BOTH {
            for set in [OUTBOUND, INBOUND] {
                let keys = self.sets.read(family.set(set))?;
                counts.may_lack_callers |= set == INBOUND && keys.len() >= NEARLY_FULL;
                let counted = keys.iter().filter(|(_, new)| new.packets > 0);
                counts.flows.extend(
                    counted.filter_map(|(key, new)| flow(set == INBOUND, key, new.packets)),
                );
            }
            counts.may_lack_callers |= !self.sets.read(family.set(TRANSLATED))?.is_empty();
        }
        counts.answers = self.answers.iter().flat_map(AnswerLog::read).flatten().collect();
        Ok(counts)
    }
}

/// Each field of a key is padded to four bytes.
fn flow(is_inbound: bool, key: &[u8], count: u64) -> Option<CountedFlow> {
    let (peer, &[byte, _, _, _, high, low, _, _]) = key.split_last_chunk()?;
    Some(CountedFlow {
        is_inbound,
        peer: address(peer)?,
        protocol: if is_inbound { TCP } else { byte },
        port: u16::from_be_bytes([high, low]),
        was_routed: is_inbound && byte != DEFAULT_HOP_LIMIT,
        count,
    })
}
