//! Reads the sets in which a table's rules count packets by key, and says what is new in them.

use std::{collections::HashMap, io};

use netlink_bindings::{
    nftables, nftables::OpGetsetelemDump, traits::NetlinkRequest, utils::find_attr,
};

use super::{
    counter::{NFTA_COUNTER_BYTES, NFTA_COUNTER_PACKETS},
    message::inet,
    raw_expression::NFTA_EXPR_DATA,
};
use crate::netlink::socket::Socket;

// From `linux/netfilter/nf_tables.h`.
const NFTA_SET_ELEM_KEY: u16 = 1;
const NFTA_SET_ELEM_EXPIRATION: u16 = 5;
const NFTA_SET_ELEM_EXPR: u16 = 7;
const NFTA_DATA_VALUE: u16 = 1;

/// One table's sets.
#[derive(Debug)]
pub(crate) struct CounterSets {
    pub(crate) socket: Socket,
    pub(crate) table: String,
    /// By set, and then by key.
    last: HashMap<String, HashMap<Vec<u8>, Reading>>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counted {
    pub(crate) packets: u64,
    pub(crate) bytes: u64,
}

#[derive(Clone, Copy, Debug)]
struct Reading {
    total: Counted,
    milliseconds_left: u64,
    /// Whether the last dump lacked its key.
    was_missing: bool,
}

impl CounterSets {
    /// For a table of the calling thread's namespace.
    pub(crate) fn open(table: String) -> io::Result<Self> {
        Ok(Self { socket: Socket::netfilter()?, table, last: HashMap::new() })
    }

    /// Each key of a set, with what it has counted since the last call.
    pub(crate) fn read(&mut self, set: String) -> io::Result<Vec<(Vec<u8>, Counted)>> {
        let mut dump = nftables::Request::new().op_getsetelem_dump(&inet());
        dump.encode().push_table_bytes(self.table.as_bytes()).push_set_bytes(set.as_bytes());
        let mut readings = HashMap::new();
        for reply in self.socket.execute(&dump)? {
            let Ok(list) = OpGetsetelemDump::decode_reply(&reply).1.get_elements() else {
                continue;
            };
            readings.extend(list.get_elem().filter_map(|listed| element(listed.get_buf())));
        }
        let last = self.last.entry(set).or_default();
        let new = readings.iter().map(|(key, reading)| (key.clone(), reading.since(last.get(key))));
        let new = new.collect();
        // A dump can skip a key while the set grows, and its whole count would then look new.
        last.retain(|_, reading| !std::mem::replace(&mut reading.was_missing, true));
        last.extend(readings);
        Ok(new)
    }
}

impl Reading {
    fn since(self, last: Option<&Self>) -> Counted {
        match last {
            Some(Self { total: last, .. }) if self.total.packets > last.packets => Counted {
                packets: self.total.packets - last.packets,
                bytes: self.total.bytes.saturating_sub(last.bytes),
            },
            // Only a packet renews a key. So one that has more time left has expired, and been made again.
            Some(last) if self.milliseconds_left <= last.milliseconds_left => Counted::default(),
            _ => self.total,
        }
    }
}

fn element(attributes: &[u8]) -> Option<(Vec<u8>, Reading)> {
    let at = |path: &[u16]| path.iter().copied().try_fold(attributes, find_attr);
    let number = |path: &[u16]| at(path)?.first_chunk().copied().map(u64::from_be_bytes);
    let counted = |what| number(&[NFTA_SET_ELEM_EXPR, NFTA_EXPR_DATA, what]);
    let reading = Reading {
        total: Counted {
            packets: counted(NFTA_COUNTER_PACKETS)?,
            bytes: counted(NFTA_COUNTER_BYTES)?,
        },
        milliseconds_left: number(&[NFTA_SET_ELEM_EXPIRATION]).unwrap_or_default(),
        was_missing: false,
    };
    Some((at(&[NFTA_SET_ELEM_KEY, NFTA_DATA_VALUE])?.into(), reading))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_expired_between_two_readings_is_counted_afresh() {
        let at = |packets, milliseconds_left| Reading {
            total: Counted { packets, bytes: 0 },
            milliseconds_left,
            was_missing: false,
        };
        assert_eq!(at(3, 60_000).since(None).packets, 3);
        assert_eq!(at(5, 58_000).since(Some(&at(3, 60_000))).packets, 2);
        assert_eq!(at(3, 55_000).since(Some(&at(3, 60_000))).packets, 0);
        assert_eq!(at(1, 59_000).since(Some(&at(1, 2_000))).packets, 1);
    }
}
