//! Forgets closed connections, whose translation would otherwise outlive the rule that made it.
//!
//! Conntrack does not always see a connection end. A new one from the same port then takes over
//! the old entry, meets no rule, and goes where the old one went.

use std::{collections::BTreeSet, fs, io, net::IpAddr};

use netlink_bindings::{
    conntrack,
    conntrack::{IterableTupleAttrs, Nfgenmsg, OpGetDump, PushConntrackAttrs},
    traits::{NetlinkRequest, Pusher},
};

use super::{request::Request, socket::Socket};

/// netlink-bindings has no operation for `IPCTNL_MSG_CT_DELETE`.
const DELETE: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | 2;
/// That state, as `/proc/net/tcp` prints it.
const TIME_WAIT: &str = "06";

/// Deletes the entries of TCP connections that were dialled to an `affected` address and have no
/// socket any more, in the calling thread's namespace.
pub fn forget_closed(affected: impl Fn(IpAddr) -> bool) -> io::Result<()> {
    let socket = Socket::netfilter()?;
    let entries = socket.execute(&conntrack::Request::new().op_get_dump(&Nfgenmsg::new()))?;
    // Read second, so that every connection in the dump that is still open is among them.
    let open = open_ports()?;
    for entry in &entries {
        let (header, attributes) = OpGetDump::decode_reply(entry);
        let Ok(tuple) = attributes.get_tuple_orig() else { continue };
        if tcp_flow(tuple).is_some_and(|(to, ports)| affected(to) && !open.contains(&ports)) {
            // It may have expired meanwhile.
            let _ = socket.call(&deletion(header.nfgen_family, tuple));
        }
    }
    Ok(())
}

fn deletion(family: u8, tuple: IterableTupleAttrs<'_>) -> Request {
    let mut payload = Nfgenmsg { nfgen_family: family, ..Nfgenmsg::new() }.as_slice().to_vec();
    PushConntrackAttrs::new(&mut payload).nested_tuple_orig().as_vec_mut().extend(tuple.get_buf());
    let mut request = Request::default();
    request.message(DELETE, 0, &payload, |m| m);
    request
}

/// A TCP tuple's destination, and its source and destination ports.
fn tcp_flow(tuple: IterableTupleAttrs<'_>) -> Option<(IpAddr, [u16; 2])> {
    let addresses = tuple.get_tuple_ip().ok()?;
    let transport = tuple.get_tuple_proto().ok()?;
    if i32::from(transport.get_proto_num().ok()?) != libc::IPPROTO_TCP {
        return None;
    }
    let v4 = addresses.get_ip_v4_dst().map(IpAddr::from);
    let to = v4.or(addresses.get_ip_v6_dst().map(IpAddr::from)).ok()?;
    Some((to, [transport.get_proto_src_port().ok()?, transport.get_proto_dst_port().ok()?]))
}

/// The local and remote port of each TCP socket.
fn open_ports() -> io::Result<BTreeSet<[u16; 2]>> {
    let v6 = fs::read_to_string("/proc/thread-self/net/tcp6").unwrap_or_default();
    let tables = fs::read_to_string("/proc/thread-self/net/tcp")? + &v6;
    let ports = tables.lines().filter_map(|line| {
        let mut fields = line.split_whitespace().skip(1);
        let mut port = || u16::from_str_radix(fields.next()?.split_once(':')?.1, 16).ok();
        let ports = [port()?, port()?];
        (fields.next()? != TIME_WAIT).then_some(ports)
    });
    Ok(ports.collect())
}
