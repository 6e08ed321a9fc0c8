//! Tells conntrack's open connections from the closed ones, by whether they still have a socket, and forgets the closed.
//!
//! Their translation would otherwise outlive the rule that made it. Conntrack does not always see a connection end, and
//! a new one from the same port then takes over the old entry, and goes where the old one went.

use std::{
    collections::BTreeSet,
    fs, io,
    net::{IpAddr, SocketAddr},
};

use crate::netlink::conntrack::{Ends, TcpState, connections, delete_connections};

/// That state, as `/proc/net/tcp` prints it.
const TIME_WAIT: &str = "06";

/// Deletes the entries of TCP connections that were dialled to an `affected` address and have no
/// socket any more, in the calling thread's namespace.
pub fn forget_closed(affected: impl Fn(IpAddr) -> bool) -> io::Result<()> {
    forget_outdated(affected, false, &[])
}

/// Like [`forget_closed`]. With `resets`, it also deletes those of translated TCP connections that have been reset.
///
/// Those of an agent that has gone name its listeners, so a connection that took one over would be refused.
///
/// Given the namespace's `own` addresses, it also deletes those of its own connections that ended while conntrack
/// was not running there. They would last for days, and a connection that took one over would skip every NAT rule.
///
/// One call does all three, since each reads through the whole machine's table.
pub fn forget_outdated(
    affected: impl Fn(IpAddr) -> bool,
    resets: bool,
    own: &[IpAddr],
) -> io::Result<()> {
    let mut open = None;
    delete_connections(|entry| {
        let Ends { client, server } = entry.original;
        let is_translated = entry.reply.client != server;
        let is_reset = resets && entry.state == Some(TcpState::Reset) && is_translated;
        let looks_open = matches!(entry.state, Some(TcpState::Connecting | TcpState::Open));
        // What the pod forwards to a container or guest inside it has no socket here, though it is open.
        let is_own = own.contains(&client.ip()) || (own.contains(&server.ip()) && !is_translated);
        let is_affected = affected(server.ip()) || (looks_open && is_own);
        // Read after the dump, so that every connection in that which is still open is among them.
        if is_affected && open.is_none() {
            open = Some(open_ports()?);
        }
        let is_closed = open.as_ref().is_some_and(|open| {
            let is_accepted =
                own.contains(&server.ip()) && open.contains(&[server.port(), client.port()]);
            !is_accepted && !open.contains(&[client.port(), server.port()])
        });
        Ok(is_reset || (is_affected && is_closed))
    })
}

/// Where each open TCP connection of the calling thread's namespace was dialled to, and where NAT sends it.
pub fn open_connections() -> io::Result<Vec<(SocketAddr, SocketAddr)>> {
    let (mut all, open) = (connections()?, open_ports()?);
    all.retain(|entry| {
        open.contains(&[entry.original.client.port(), entry.original.server.port()])
    });
    Ok(all.iter().map(|entry| (entry.original.server, entry.translated().server)).collect())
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
