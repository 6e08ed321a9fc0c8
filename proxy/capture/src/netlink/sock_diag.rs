//! A pod's open TCP connections that no agent carries: lists them, and closes those that a new rule forbids.
//!
//! nftables filters and counts only new connections. So this is how the agent learns of those from before
//! enrolment, and what it calls when a pod's inbound rules tighten.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet},
    fs, io,
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
};

use netlink_bindings::{
    inet_diag,
    inet_diag::{OpTcpDiagDump, ReqV2, Sockid, TcpState},
    traits::NetlinkRequest,
};

use super::{
    conntrack::{Ends, connections, dialled},
    request::{Request, address},
    socket::Socket,
};
use crate::{
    error::Error,
    marks::{DELIVERY_MARK, UPSTREAM_MARK},
    netns::Netns,
};

/// netlink-bindings has no operation for this message of `linux/sock_diag.h`.
const SOCK_DESTROY: u16 = 21;
/// NFS and other RPC clients call from these.
const RESERVED_CLIENT_PORTS: RangeInclusive<u16> = 512..=1023;

const ALL_BUT_TIME_WAIT: u32 = !(1 << TcpState::TimeWait as u32);

/// An open TCP connection between a pod and another host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct OpenConnection {
    /// The pod's end.
    pub local: SocketAddr,
    /// The other end, as the application knows it.
    pub remote: SocketAddr,
    /// Whether the pod accepted it.
    pub is_inbound: bool,
}

/// One TCP socket of the namespace.
struct TcpSocket {
    family: u8,
    id: Sockid,
    local: SocketAddr,
    remote: SocketAddr,
    is_listening: bool,
    is_established: bool,
    /// Whether it has one of the marks that the agent gives its own sockets.
    is_agents: bool,
}

/// Resets each accepted TCP connection of the calling thread's namespace for whose source address
/// and local port `forbids` holds, and counts them. What an agent delivered is left alone.
pub fn close_accepted(forbids: impl Fn(IpAddr, u16) -> bool) -> io::Result<usize> {
    close(forbids, |_| true)
}

/// Like [`close_accepted`], in `pod`, for the connections that its node has masqueraded for another host.
/// The pod sees those come from one of `node_addresses`, as it does the kubelet's probes.
pub fn close_masqueraded(
    pod: &Netns,
    node: &Netns,
    node_addresses: &[IpAddr],
    forbids: impl Fn(IpAddr, u16) -> bool,
) -> Result<io::Result<usize>, Error> {
    // The node's table can be large, and is read only if the pod has a connection from the node.
    let masqueraded = LazyCell::new(|| {
        let all = node.run_in(pod, connections).ok().and_then(Result::ok).unwrap_or_default();
        let forwarded =
            all.into_iter().filter(|flow| !node_addresses.contains(&flow.original.client.ip()));
        forwarded.map(|flow| flow.translated()).collect::<BTreeSet<_>>()
    });
    let forbids_node = |source, port| node_addresses.contains(&source) && forbids(source, port);
    pod.run_in(node, || close(forbids_node, |dialled| masqueraded.contains(&dialled)))
}

/// `forbids` is asked about both the port that was dialled and the one that accepted. `applies_to` is asked
/// only about the forbidden connections, and gets their ends before any NAT of the pod's own.
fn close(
    forbids: impl Fn(IpAddr, u16) -> bool,
    applies_to: impl Fn(Ends) -> bool,
) -> io::Result<usize> {
    let socket = Socket::diagnostics()?;
    // A list is not taken at one instant, and may have only the later end of a new connection.
    let (all, again) = (list(&socket, ALL_BUT_TIME_WAIT)?, list(&socket, ALL_BUT_TIME_WAIT)?);
    let listening = all.iter().filter(|found| found.is_listening);
    let listening: BTreeSet<_> = listening.map(|found| found.local.port()).collect();
    // A connection with both ends here is a delivery, or the pod's to itself.
    let ends: BTreeSet<_> =
        all.iter().chain(&again).map(|found| (found.local, found.remote)).collect();
    let opened: BTreeMap<_, _> = (connections()?.into_iter().filter(|flow| flow.saw_opening))
        .map(|flow| (flow.translated(), flow.original))
        .collect();
    let dialled_here: BTreeSet<_> = opened.values().collect();
    let ephemeral = ephemeral_ports()?;
    // A listener may have closed since, so conntrack is asked who opened the connection. For one from
    // before enrolment it does not know, and the ports have to tell.
    let was_accepted = |&TcpSocket { local, remote, .. }: &TcpSocket| {
        opened.contains_key(&Ends { client: remote, server: local })
            || (!dialled_here.contains(&Ends { client: local, server: remote })
                && (listening.contains(&local.port()) || looks_accepted(local, remote, &ephemeral)))
    };
    let is_forbidden = |&TcpSocket { local, remote, .. }: &TcpSocket| {
        let accepted = Ends { client: remote, server: local };
        let dialled = opened.get(&accepted).copied().unwrap_or(accepted);
        let ports = [dialled.server.port(), local.port()];
        ports.iter().any(|&port| forbids(dialled.client.ip(), port)) && applies_to(dialled)
    };
    let mut count = 0;
    for found in all.iter().filter(|found| {
        found.is_with_another_host(&ends) && was_accepted(found) && is_forbidden(found)
    }) {
        match socket.call(&destruction(found.family, found.id.clone())) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            closed => count += usize::from(closed.is_ok()),
        }
    }
    Ok(count)
}

/// The TCP connections of the calling thread's namespace that lead to another host, and that no agent carries.
pub fn unproxied_connections() -> io::Result<Vec<OpenConnection>> {
    let (socket, conntrack) = (Socket::diagnostics()?, Socket::netfilter()?);
    let mut found = unproxied_among(&list(&socket, ALL_BUT_TIME_WAIT)?, &conntrack)?;
    // A list is not taken at one instant, and may have only the application's end of a connection that an agent carries.
    if !found.is_empty() {
        let again = unproxied_among(&list(&socket, ALL_BUT_TIME_WAIT)?, &conntrack)?;
        found.retain(|connection| again.contains(connection));
    }
    Ok(found.into_iter().collect())
}

fn unproxied_among(all: &[TcpSocket], conntrack: &Socket) -> io::Result<BTreeSet<OpenConnection>> {
    let listening = all.iter().filter(|found| found.is_listening);
    let listening: BTreeSet<_> = listening.map(|found| found.local.port()).collect();
    let ends: BTreeSet<_> = all.iter().map(|found| (found.local, found.remote)).collect();
    let own = all.iter().filter(|found| found.is_established && found.is_with_another_host(&ends));
    let mut remotes = BTreeMap::<_, BTreeSet<_>>::new();
    for TcpSocket { local, remote, .. } in own {
        remotes.entry(*local).or_default().insert(*remote);
    }
    // The agent's end of a redirected call names the application's. Only where that port has several calls does NAT
    // change it, or leave a doubt which is meant.
    let redirected = all
        .iter()
        .filter(|found| found.local.ip().is_loopback() && !found.remote.ip().is_loopback());
    let redirected =
        Vec::from_iter(redirected.filter(|found| !found.is_listening).filter_map(|agents| {
            match remotes.get(&agents.remote).filter(|remotes| remotes.len() == 1) {
                Some(only) => Some(Ends { client: agents.remote, server: *only.first()? }),
                None => {
                    dialled(conntrack, Ends { client: agents.remote, server: agents.local }).ok()
                }
            }
        }));
    for Ends { client, server } in redirected {
        remotes.entry(client).or_default().remove(&server);
    }
    let ephemeral = ephemeral_ports()?;
    let pairs = remotes
        .into_iter()
        .flat_map(|(local, remotes)| remotes.into_iter().map(move |remote| (local, remote)));
    let connections = pairs.map(|(local, remote)| OpenConnection {
        local,
        remote,
        is_inbound: listening.contains(&local.port()) || looks_accepted(local, remote, &ephemeral),
    });
    Ok(connections.collect())
}

/// The TCP ports that are listened on in the calling thread's namespace. Unlike a list of connections, this does not
/// read through the whole machine's.
pub fn listening_ports() -> io::Result<BTreeSet<u16>> {
    let listeners = list(&Socket::diagnostics()?, 1 << TcpState::Listen as u32)?;
    Ok(listeners.iter().map(|listener| listener.local.port()).collect())
}

impl TcpSocket {
    /// Whether it is the application's, and its other end is not among this namespace's `ends`.
    fn is_with_another_host(&self, ends: &BTreeSet<(SocketAddr, SocketAddr)>) -> bool {
        !self.is_listening
            && !self.is_agents
            // The pod's own calls are redirected to a loopback address.
            && !self.local.ip().is_loopback()
            && !self.remote.ip().is_loopback()
            && self.remote.ip() != self.local.ip()
            && !ends.contains(&(self.remote, self.local))
    }
}

/// Whether its ports say that a connection was accepted, by a listener that may have closed since.
fn looks_accepted(local: SocketAddr, remote: SocketAddr, ephemeral: &RangeInclusive<u16>) -> bool {
    ephemeral.contains(&remote.port())
        && !ephemeral.contains(&local.port())
        && !RESERVED_CLIENT_PORTS.contains(&local.port())
}

/// Fails if the kernel cannot list TCP sockets.
pub(crate) fn probe_listing() -> io::Result<()> {
    let nothing = ReqV2 { states: 0, ..header(libc::AF_INET as u8, Sockid::new()) };
    Socket::diagnostics()?.execute(&inet_diag::Request::new().op_tcp_diag_dump(&nothing)).map(drop)
}

/// Fails if the kernel cannot close another's socket. It asks for one that cannot exist.
pub(crate) fn probe_closing() -> io::Result<()> {
    match Socket::diagnostics()?.call(&destruction(libc::AF_INET as u8, Sockid::new())) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}

fn destruction(family: u8, id: Sockid) -> Request {
    let mut request = Request::default();
    request.message(SOCK_DESTROY, 0, header(family, id).as_slice(), |m| m);
    request
}

fn ephemeral_ports() -> io::Result<RangeInclusive<u16>> {
    let text = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range")?;
    let mut ends = text.split_whitespace().filter_map(|end| end.parse().ok());
    Ok(ends.next().unwrap_or_default()..=ends.next().unwrap_or_default())
}

fn list(socket: &Socket, states: u32) -> io::Result<Vec<TcpSocket>> {
    let mut all = Vec::new();
    for family in [libc::AF_INET as u8, libc::AF_INET6 as u8] {
        let wanted = ReqV2 { states, ..header(family, Sockid::new()) };
        let dump = inet_diag::Request::new().op_tcp_diag_dump(&wanted);
        all.extend(socket.execute(&dump)?.iter().filter_map(|reply| parse(reply)));
    }
    Ok(all)
}

fn header(family: u8, sockid: Sockid) -> ReqV2 {
    let states = ALL_BUT_TIME_WAIT;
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
        is_established: message.state == TcpState::Established as u8,
        is_agents: matches!(attributes.get_mark(), Ok(UPSTREAM_MARK | DELIVERY_MARK)),
        id,
    })
}
