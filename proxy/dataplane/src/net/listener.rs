//! Listens inside a pod, and accepts the connections that its nftables rules redirect.
//!
//! Every worker has its own listener on one shared port, and the kernel spreads connections over them.

use std::{
    cell::Cell,
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    ops::RangeInclusive,
    time::Duration,
};

use rustix::{
    io::Errno,
    net::{SocketFlags, accept_with, sockopt},
};
use tokio::{
    io::{Interest, unix::AsyncFd},
    time::sleep,
};

use super::{
    options::{register, stagger_keepalive, tcp_socket},
    socket::Socket,
};
use crate::{
    clock::{Time, now},
    scheduler::yield_if_due,
};

/// Ports that IANA has reserved or left unassigned, and that only a privileged program could bind.
const RESERVED_PORTS: [RangeInclusive<u16>; 4] = [225..=241, 249..=255, 272..=279, 288..=307];
/// Above Linux's ephemeral range, for an agent that lacks `CAP_NET_BIND_SERVICE`.
const HIGH_PORTS: RangeInclusive<u16> = 61_000..=64_999;
const BACKLOG: i32 = 4096;

/// How long accepting pauses when descriptors or memory have run out.
pub(crate) const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// The least seconds between a worker's warnings of that.
const WARNING_INTERVAL: Time = 10.0;

/// How long a draining pod's listeners stay open, for connections already on their way.
pub(crate) const DRAIN_GRACE: Duration = Duration::from_millis(200);

/// A listening socket, registered with the calling worker's runtime.
pub(crate) struct Listener {
    socket: AsyncFd<socket2::Socket>,
    is_ipv4: bool,
}

/// The loopback address of each family that the calling thread's namespace has, IPv4's first.
pub(crate) fn loopbacks() -> io::Result<Vec<SocketAddr>> {
    let [v4, v6]: [SocketAddr; 2] =
        [(Ipv4Addr::LOCALHOST, 0).into(), (Ipv6Addr::LOCALHOST, 0).into()];
    match std::net::UdpSocket::bind(v6) {
        Ok(_) => Ok(vec![v4, v6]),
        Err(e)
            if matches!(
                Errno::from_io_error(&e),
                Some(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT)
            ) =>
        {
            Ok(vec![v4])
        }
        Err(error) => Err(error),
    }
}

/// Binds to `address`, or if its port is 0 to a port that no application of the pod will want.
///
/// Any port that the agent holds is one that the application cannot listen on, and applications do listen
/// in the ephemeral range. So that is used only when all else is taken.
pub(crate) fn bind(socket: &socket2::Socket, address: SocketAddr) -> io::Result<()> {
    if address.port() == 0 {
        let mut reserved: Vec<u16> = RESERVED_PORTS.into_iter().flatten().collect();
        fastrand::shuffle(&mut reserved);
        let high = std::iter::repeat_with(|| fastrand::u16(HIGH_PORTS)).take(64);
        if reserved
            .into_iter()
            .chain(high)
            .any(|port| socket.bind(&SocketAddr::new(address.ip(), port).into()).is_ok())
        {
            return Ok(());
        }
    }
    socket.bind(&address.into())
}

/// Makes a listener take connections that nftables hands it untranslated, whatever their address.
pub(crate) fn set_transparent(listener: &socket2::Socket) -> io::Result<()> {
    match listener.local_addr()?.is_ipv4() {
        true => listener.set_ip_transparent_v4(true),
        false => listener.set_ip_transparent_v6(true),
    }
}

/// Listens on `address`, and fills in its port. The kernel spreads connections over the listeners.
pub(crate) fn listen(address: &mut SocketAddr) -> io::Result<socket2::Socket> {
    let socket = tcp_socket(*address)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    // Set before a bind to port 0, this could pick a port that another agent is listening on.
    socket.set_reuse_port(address.port() != 0)?;
    bind(&socket, *address)?;
    socket.set_reuse_port(true)?;
    socket.listen(BACKLOG)?;
    *address = socket.local_addr()?.as_socket().unwrap_or(*address);
    Ok(socket)
}

/// The next connection, and the address that it was dialled to before the redirect.
pub(crate) async fn accept(listeners: &[Listener]) -> (Socket, SocketAddr) {
    thread_local!(static LAST_WARNING: Cell<Time> = const { Cell::new(Time::MIN) });
    loop {
        yield_if_due().await;
        let (is_v4, mut readiness) = std::future::poll_fn(|cx| {
            let mut polls =
                listeners.iter().map(|l| l.socket.poll_read_ready(cx).map(|r| (l.is_ipv4, r)));
            polls.find(|poll| poll.is_ready()).unwrap_or(std::task::Poll::Pending)
        })
        .await;
        let Ok(readiness) = &mut readiness else { return std::future::pending().await };
        let socket = match accept_with(
            readiness.get_inner(),
            SocketFlags::NONBLOCK | SocketFlags::CLOEXEC,
        ) {
            Ok(socket) => socket,
            Err(Errno::AGAIN) => {
                readiness.clear_ready();
                continue;
            }
            Err(Errno::CONNABORTED) => continue,
            Err(error) => {
                if now() - LAST_WARNING.get() > WARNING_INTERVAL {
                    LAST_WARNING.set(now());
                    tracing::warn!(%error, "cannot accept a connection");
                }
                sleep(ACCEPT_BACKOFF).await;
                continue;
            }
        };
        // If it fails, the socket keeps its listener's times.
        let _ = stagger_keepalive(&socket);
        let dialled = match is_v4 {
            true => sockopt::ip_original_dst(&socket).map(SocketAddr::V4),
            false => sockopt::ipv6_original_dst(&socket).map(SocketAddr::V6),
        };
        if let (Ok(dialled), Ok(socket)) = (dialled, Socket::new(socket.into())) {
            return (socket, dialled);
        }
    }
}

/// Hands listeners over to the calling worker's runtime.
pub(crate) fn register_all(listeners: Vec<socket2::Socket>) -> io::Result<Vec<Listener>> {
    let registered = listeners.into_iter().map(|listener| {
        let is_ipv4 = listener.local_addr()?.is_ipv4();
        Ok(Listener { socket: register(listener, Interest::READABLE)?, is_ipv4 })
    });
    registered.collect()
}
