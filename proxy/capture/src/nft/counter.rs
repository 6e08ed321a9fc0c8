//! The netlink messages for a table's named counters, which netlink-bindings has no builder for.

use netlink_bindings::utils::find_attr;

use super::{message::inet, raw_expression::NFT_OBJECT_COUNTER};
use crate::netlink::request::Request;

// From `linux/netfilter/nf_tables.h`.
const NFTA_OBJ_TABLE: u16 = 1;
const NFTA_OBJ_NAME: u16 = 2;
const NFTA_OBJ_TYPE: u16 = 3;
const NFTA_OBJ_DATA: u16 = 4;
pub(super) const NFTA_COUNTER_BYTES: u16 = 1;
pub(super) const NFTA_COUNTER_PACKETS: u16 = 2;

pub(super) fn add(table: &str, name: &str) -> Request {
    message(libc::NFT_MSG_NEWOBJ, libc::NLM_F_CREATE, table, |m| {
        m.text(NFTA_OBJ_NAME, name).nested(NFTA_OBJ_DATA, |data| data)
    })
}

pub(super) fn delete(table: &str, name: &str) -> Request {
    message(libc::NFT_MSG_DELOBJ, 0, table, |m| m.text(NFTA_OBJ_NAME, name))
}

pub(super) fn list(table: &str) -> Request {
    message(libc::NFT_MSG_GETOBJ, libc::NLM_F_DUMP, table, |m| m)
}

/// The name and the count of packets in a reply to [`list`].
pub(super) fn parse(reply: &[u8]) -> Option<(String, u64)> {
    let attributes = reply.get(inet().as_slice().len()..)?;
    let name = String::from_utf8_lossy(find_attr(attributes, NFTA_OBJ_NAME)?);
    let packets = find_attr(find_attr(attributes, NFTA_OBJ_DATA)?, NFTA_COUNTER_PACKETS)?;
    Some((name.trim_end_matches('\0').into(), u64::from_be_bytes(*packets.first_chunk()?)))
}

fn message(
    operation: i32,
    flags: i32,
    table: &str,
    more: impl FnOnce(&mut Request) -> &mut Request,
) -> Request {
    let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | operation) as u16;
    let mut request = Request::default();
    request.message(kind, flags, inet().as_slice(), |m| {
        more(m.text(NFTA_OBJ_TABLE, table).bytes(NFTA_OBJ_TYPE, &NFT_OBJECT_COUNTER.to_be_bytes()))
    });
    request
}
