//! Closes the plaintext connections that a pod has accepted, when a new rule forbids them.
//!
//! nftables filters only new connections, so the agent calls this when a pod's inbound rules tighten.

use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, SocketAddr},
};

use netlink_bindings::{
    inet_diag,
    inet_diag::{OpTcpDiagDump, ReqV2, Sockid, TcpState},
    traits::NetlinkRequest,
};

use super::{
    request::{Request, address},
    socket::Socket,
};
use crate::marks::{DELIVERY_MARK, UPSTREAM_MARK};

/// netlink-bindings has no operation for this message of `linux/sock_diag.h`.
const SOCK_DESTROY: u16 = 21;

/// One TCP socket of the namespace.
struct TcpSocket {
    family: u8,
    id: Sockid,
    local: SocketAddr,
    remote: SocketAddr,
    is_listening: bool,
    /// Whether it has one of the marks that the agent gives its own sockets.
    is_agents: bool,
}

/// Resets each accepted TCP connection of the calling thread's namespace for whose source address
/// and local port `forbids` holds, and counts them. What an agent delivered is left alone.
pub fn close_accepted(forbids: impl Fn(IpAddr, u16) -> bool) -> io::Result<usize> {
    let socket = Socket::diagnostics()?;
    // A list is not taken at one instant, and may have only the later end of a new connection.
    let (all, again) = (list(&socket)?, list(&socket)?);
    let listening = all.iter().filter(|found| found.is_listening);
    let listening: BTreeSet<_> = listening.map(|found| found.local.port()).collect();
    // A connection with both ends here is a delivery, or the pod's to itself.
    let ends: BTreeSet<_> =
        all.iter().chain(&again).map(|found| (found.local, found.remote)).collect();
    let mut count = 0;
    for found in all.iter().filter(|found| {
        !found.is_listening
            && !found.is_agents
            && listening.contains(&found.local.port())
            // The pod's own calls are redirected to a loopback address.
            && !found.local.ip().is_loopback()
            && !found.remote.ip().is_loopback()
            && found.remote.ip() != found.local.ip()
            && !ends.contains(&(found.remote, found.local))
            && forbids(found.remote.ip(), found.local.port())
    }) {
        let mut request = Request::default();
        request.message(SOCK_DESTROY, 0, header(found.family, found.id.clone()).as_slice(), |m| m);
        match socket.call(&request) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            closed => count += usize::from(closed.is_ok()),
        }
    }
    Ok(count)
}

fn list(socket: &Socket) -> io::Result<Vec<TcpSocket>> {
    let mut all = Vec::new();
    for family in [libc::AF_INET as u8, libc::AF_INET6 as u8] {
        let dump = inet_diag::Request::new().op_tcp_diag_dump(&header(family, Sockid::new()));
        all.extend(socket.execute(&dump)?.iter().filter_map(|reply| parse(reply)));
    }
    Ok(all)
}

/// Selects TCP sockets in every state but TIME_WAIT.
fn header(family: u8, sockid: Sockid) -> ReqV2 {
    let states = !(1 << TcpState::TimeWait as u32);
    ReqV2 { family, protocol: libc::IPPROTO_TCP as u8, states, sockid, ..ReqV2::new() }
}

fn parse(reply: &[u8]) -> Option<TcpSocket> {
    let (message, attributes) = OpTcpDiagDump::decode_reply(reply);
    let id = message.sockid;
    let length = if i32::from(message.family) == libc::AF_INET { 4 } else { 16 };
    let end = |bytes: [u8; 16], port| {
        Some(SocketAddr::new(address(&bytes[..length])?.to_canonical(), port))
    };
    Some(TcpSocket {
        family: message.family,
        local: end(id.src, id.sport())?,
        remote: end(id.dst, id.dport())?,
        is_listening: message.state == TcpState::Listen as u8,
        is_agents: matches!(attributes.get_mark(), Ok(UPSTREAM_MARK | DELIVERY_MARK)),
        id,
    })
}
