//! Reads and edits conntrack's table.
//!
//! It tells who opened a connection, where NAT sends it, and what it has carried.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use netlink_bindings::{
    conntrack::{IterableTupleAttrs, Nfgenmsg, OpGetDump, PushConntrackAttrs},
    traits::{NetlinkRequest, Pusher},
    utils::find_attr,
};

use super::{
    request::{Request, family},
    socket::Socket,
};
use crate::marks::Bits;

/// `IPCTNL_MSG_CT_NEW`, which without `NLM_F_CREATE` changes an entry.
const UPDATE: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8;
/// `IPCTNL_MSG_CT_GET`.
const GET: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | 1;
/// netlink-bindings has no operation for `IPCTNL_MSG_CT_DELETE`.
const DELETE: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | 2;
/// `IPCTNL_MSG_CT_GET_STATS_CPU`.
const GET_STATS: u16 = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | 4;

// From `linux/netfilter/nfnetlink_conntrack.h` and `nf_conntrack_tcp.h`.
const CTA_PROTOINFO: u16 = 4;
const CTA_MARK: u16 = 8;
const CTA_MARK_MASK: u16 = 21;
const CTA_STATS_INSERT_FAILED: u16 = 9;
const CTA_PROTOINFO_TCP: u16 = 1;
const CTA_PROTOINFO_TCP_STATE: u16 = 1;
const TCP_CONNTRACK_SYN_RECV: u8 = 2;
const TCP_CONNTRACK_TIME_WAIT: u8 = 7;
const TCP_CONNTRACK_CLOSE: u8 = 8;
const CTA_PROTOINFO_TCP_FLAGS_ORIGINAL: u16 = 4;
const CTA_PROTOINFO_TCP_FLAGS_REPLY: u16 = 5;
/// Conntrack sets this on the side that first sends a FIN.
const IP_CT_TCP_FLAG_CLOSE_INIT: u8 = 0x04;
/// Conntrack sets this on a connection that it first saw in mid-stream.
const IP_CT_TCP_FLAG_BE_LIBERAL: u8 = 0x08;

/// The two ends of a connection.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ends {
    pub(crate) client: SocketAddr,
    pub(crate) server: SocketAddr,
}

/// A flow of any protocol. One with no ports has 0 for each.
pub(crate) struct Entry {
    pub(crate) protocol: u8,
    /// As its client sees it.
    pub(crate) original: Ends,
    /// The ends of a reply, whose `client` is thus the flow's server.
    pub(crate) reply: Ends,
    pub(crate) mark: u32,
    /// None unless it is TCP.
    pub(crate) state: Option<TcpState>,
    /// Whether it is TCP, and conntrack saw its SYN. If not, the end that happened to send first is taken for the client.
    pub(crate) saw_opening: bool,
    /// The packets and the bytes, of the original direction and then of the reply. Zero unless conntrack counts.
    pub(crate) counts: [[u64; 2]; 2],
}

/// How far conntrack has seen a connection get.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TcpState {
    /// Its SYN has had no answer.
    Connecting,
    Open,
    Closed,
    Reset,
}

impl Entry {
    /// As its server sees it.
    pub(crate) fn translated(&self) -> Ends {
        Ends { client: self.reply.server, server: self.reply.client }
    }

    pub(crate) fn is_open_connection(&self) -> bool {
        self.state == Some(TcpState::Open)
    }
}

/// Shows `visit` each flow of the calling thread's namespace, or each whose mark has these bits. It returns whether to
/// delete the flow.
pub(crate) fn visit_entries(
    marked: Option<Bits>,
    mut visit: impl FnMut(&Entry) -> bool,
) -> io::Result<()> {
    let (reader, writer) = (Socket::netfilter()?, Socket::netfilter()?);
    reader.visit(&dump(marked), |reply| {
        if entry(reply).is_some_and(|entry| visit(&entry)) {
            delete_listed(&writer, reply);
        }
    })
}

/// The TCP connections of the calling thread's namespace.
pub(crate) fn connections() -> io::Result<Vec<Entry>> {
    Ok(Socket::netfilter()?
        .call(&dump(None))?
        .iter()
        .filter_map(|reply| connection(reply))
        .collect())
}

/// Deletes those that pass a test. It reads the whole table before it tests any.
pub(crate) fn delete_connections(
    mut is_deleted: impl FnMut(Entry) -> io::Result<bool>,
) -> io::Result<()> {
    let socket = Socket::netfilter()?;
    for reply in socket.call(&dump(None))? {
        if connection(&reply).map_or(Ok(false), &mut is_deleted)? {
            delete_listed(&socket, &reply);
        }
    }
    Ok(())
}

/// How many new flows conntrack has had to drop because another had their addresses and ports.
pub(crate) fn failed_inserts() -> io::Result<u64> {
    let header = Nfgenmsg::new();
    let mut request = Request::default();
    request.message(GET_STATS, libc::NLM_F_DUMP, header.as_slice(), |m| m);
    let of_cpu = |reply: &Vec<u8>| {
        let count = find_attr(reply.get(header.as_slice().len()..)?, CTA_STATS_INSERT_FAILED)?;
        Some(u64::from(u32::from_be_bytes(*count.first_chunk()?)))
    };
    Ok(Socket::netfilter()?.call(&request)?.iter().filter_map(of_cpu).sum())
}

/// Whether the calling thread's namespace tracks a TCP connection whose client and server pass this test.
pub fn has_connection(test: impl Fn(IpAddr, IpAddr) -> bool) -> io::Result<bool> {
    let mut dialled = connections()?.into_iter().map(|entry| entry.original);
    Ok(dialled.any(|Ends { client, server }| test(client.ip(), server.ip())))
}

/// Fails if the kernel cannot be asked about conntrack's table.
pub(crate) fn probe() -> io::Result<()> {
    let nobody = SocketAddr::from(([0; 4], 0));
    match dialled(&Socket::netfilter()?, Ends { client: nobody, server: nobody }) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}

/// The connection that its server sees so. `socket` is one for netfilter.
pub(crate) fn find(socket: &Socket, translated: Ends) -> io::Result<Entry> {
    let entries = socket.call(&about(GET, translated, |m| m)?)?;
    entries.first().and_then(|reply| entry(reply)).ok_or(io::ErrorKind::NotFound.into())
}

/// A connection as its client sees it, given how its server does.
pub(crate) fn dialled(socket: &Socket, translated: Ends) -> io::Result<Ends> {
    Ok(find(socket, translated)?.original)
}

pub(crate) fn delete(socket: &Socket, translated: Ends) -> io::Result<()> {
    socket.call(&about(DELETE, translated, |m| m)?).map(drop)
}

/// Sets these bits of a connection's mark. It also has conntrack take each of the server's packets, in its window or not.
pub(crate) fn mark_and_trust_server(
    socket: &Socket,
    translated: Ends,
    bits: u32,
) -> io::Result<()> {
    let bits = bits.to_be_bytes();
    let update = about(UPDATE, translated, |m| {
        let m = m.bytes(CTA_MARK, &bits).bytes(CTA_MARK_MASK, &bits);
        set_tcp_flag(m, CTA_PROTOINFO_TCP_FLAGS_REPLY, IP_CT_TCP_FLAG_BE_LIBERAL)
    });
    socket.call(&update?).map(drop)
}

/// Has conntrack start afresh when a new connection has the ports of this one, however this one ends. By itself it
/// does that only after a FIN, or a reset from the client.
pub(crate) fn prevent_reuse(socket: &Socket, translated: Ends) -> io::Result<()> {
    let update = about(UPDATE, translated, |m| {
        set_tcp_flag(m, CTA_PROTOINFO_TCP_FLAGS_ORIGINAL, IP_CT_TCP_FLAG_CLOSE_INIT)
    });
    socket.call(&update?).map(drop)
}

fn set_tcp_flag(message: &mut Request, side: u16, flag: u8) -> &mut Request {
    let flag_and_mask = [flag; 2];
    message
        .nested(CTA_PROTOINFO, |m| m.nested(CTA_PROTOINFO_TCP, |m| m.bytes(side, &flag_and_mask)))
}

/// An operation on the connection that its server sees so.
fn about(
    operation: u16,
    Ends { client, server }: Ends,
    attributes: impl FnOnce(&mut Request) -> &mut Request,
) -> io::Result<Request> {
    let family = family(client.ip());
    let mut payload = Nfgenmsg { nfgen_family: family, ..Nfgenmsg::new() }.as_slice().to_vec();
    let addresses = PushConntrackAttrs::new(&mut payload).nested_tuple_reply().nested_tuple_ip();
    let addresses = match (server.ip(), client.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => addresses.push_ip_v4_src(from).push_ip_v4_dst(to),
        (IpAddr::V6(from), IpAddr::V6(to)) => addresses.push_ip_v6_src(from).push_ip_v6_dst(to),
        _ => return Err(io::ErrorKind::InvalidInput.into()),
    };
    addresses
        .end_nested()
        .nested_tuple_proto()
        .push_proto_num(libc::IPPROTO_TCP as u8)
        .push_proto_src_port(server.port())
        .push_proto_dst_port(client.port())
        .end_nested()
        .end_nested();
    let mut request = Request::default();
    request.message(operation, 0, &payload, attributes);
    Ok(request)
}

fn dump(marked: Option<Bits>) -> Request {
    let mut request = Request::default();
    request.message(GET, libc::NLM_F_DUMP, Nfgenmsg::new().as_slice(), |m| match marked {
        Some(Bits { mask, value }) => {
            m.bytes(CTA_MARK, &value.to_be_bytes()).bytes(CTA_MARK_MASK, &mask.to_be_bytes())
        }
        None => m,
    });
    request
}

/// Deletes the flow that one reply of a dump describes.
fn delete_listed(socket: &Socket, reply: &[u8]) {
    let (header, attributes) = OpGetDump::decode_reply(reply);
    let Ok(tuple) = attributes.get_tuple_orig() else { return };
    let header = Nfgenmsg { nfgen_family: header.nfgen_family, ..Nfgenmsg::new() };
    let mut payload = header.as_slice().to_vec();
    PushConntrackAttrs::new(&mut payload).nested_tuple_orig().as_vec_mut().extend(tuple.get_buf());
    let mut request = Request::default();
    request.message(DELETE, 0, &payload, |m| m);
    // It may have expired meanwhile.
    let _ = socket.call(&request);
}

fn connection(reply: &[u8]) -> Option<Entry> {
    entry(reply).filter(|entry| i32::from(entry.protocol) == libc::IPPROTO_TCP)
}

fn entry(reply: &[u8]) -> Option<Entry> {
    let (_, attributes) = OpGetDump::decode_reply(reply);
    let (protocol, original) = flow(attributes.get_tuple_orig().ok()?)?;
    let of_tcp = |attribute| {
        let path = [CTA_PROTOINFO, CTA_PROTOINFO_TCP, attribute];
        path.into_iter().try_fold(attributes.get_buf(), find_attr)?.first().copied()
    };
    let state = of_tcp(CTA_PROTOINFO_TCP_STATE).map(|state| match state {
        TCP_CONNTRACK_CLOSE => TcpState::Reset,
        TCP_CONNTRACK_TIME_WAIT.. => TcpState::Closed,
        TCP_CONNTRACK_SYN_RECV.. => TcpState::Open,
        _ => TcpState::Connecting,
    });
    let flags = of_tcp(CTA_PROTOINFO_TCP_FLAGS_ORIGINAL);
    let counts =
        [attributes.get_counters_orig(), attributes.get_counters_reply()].map(|counters| {
            counters.map_or([0; 2], |counters| {
                [counters.get_packets(), counters.get_bytes()].map(Result::unwrap_or_default)
            })
        });
    Some(Entry {
        protocol,
        original,
        reply: flow(attributes.get_tuple_reply().ok()?)?.1,
        mark: attributes.get_mark().unwrap_or_default(),
        state,
        saw_opening: flags.is_some_and(|flags| flags & IP_CT_TCP_FLAG_BE_LIBERAL == 0),
        counts,
    })
}

/// A tuple's protocol and ends.
fn flow(tuple: IterableTupleAttrs<'_>) -> Option<(u8, Ends)> {
    let addresses = tuple.get_tuple_ip().ok()?;
    let transport = tuple.get_tuple_proto().ok()?;
    let v4 = addresses.get_ip_v4_dst().map(IpAddr::from);
    let to = v4.or(addresses.get_ip_v6_dst().map(IpAddr::from)).ok()?;
    let from = addresses
        .get_ip_v4_src()
        .map(IpAddr::from)
        .or(addresses.get_ip_v6_src().map(IpAddr::from))
        .ok()?;
    let ends = Ends {
        client: SocketAddr::new(from, transport.get_proto_src_port().unwrap_or_default()),
        server: SocketAddr::new(to, transport.get_proto_dst_port().unwrap_or_default()),
    };
    Some((transport.get_proto_num().ok()?, ends))
}
