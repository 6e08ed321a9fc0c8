//! Makes TCP sockets with the options that all of the agent's have.
//!
//! The one that matters most is `SO_LINGER` 0: closing such a socket resets its connection. So a stream
//! that the agent cuts never looks complete, even if the agent is killed.

use std::{
    io,
    net::SocketAddr,
    ops::RangeInclusive,
    os::fd::{AsFd, AsRawFd},
    time::Duration,
};

use rustix::net;
use socket2::{Domain, Type};
use tokio::io::{Interest, unix::AsyncFd};

/// Seconds: under conntrack's 60 for a half-closed flow, and under the idle limit of common firewalls.
const KEEPALIVE_IDLE: RangeInclusive<u64> = 15..=30;

/// With Linux's nine probes, a vanished peer is noticed within three minutes.
const KEEPALIVE_INTERVAL: RangeInclusive<u64> = 10..=15;

/// A new socket for `address`'s family. What a listener accepts inherits these options.
pub(crate) fn tcp_socket(address: SocketAddr) -> io::Result<socket2::Socket> {
    let socket =
        socket2::Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_linger(Some(Duration::ZERO))?;
    stagger_keepalive(&socket)?;
    socket.set_keepalive(true)?;
    Ok(socket)
}

/// Gives a socket times of its own. The kernel fires long timers in batches, and drops what
/// overflows its backlog of 1,000 packets. Sockets in step would lose every probe, and be reset.
pub(crate) fn stagger_keepalive(socket: impl AsFd) -> io::Result<()> {
    let draw = |seconds| Duration::from_secs(fastrand::u64(seconds));
    net::sockopt::set_tcp_keepidle(&socket, draw(KEEPALIVE_IDLE))?;
    Ok(net::sockopt::set_tcp_keepintvl(&socket, draw(KEEPALIVE_INTERVAL))?)
}

/// For a socket whose peer is in the same pod. That hop cannot be congested, and Reno does the least for each packet.
pub(crate) fn stays_in_pod(socket: &socket2::Socket) -> io::Result<()> {
    socket.set_tcp_congestion(b"reno")
}

/// Who sends first on a new connection.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum FirstSpeaker {
    /// This side, at once.
    Client,
    /// It is not known.
    Either,
}

/// Makes the handshake's last ACK wait for the first bytes, and so saves a packet.
pub(crate) fn defer_ack(socket: &socket2::Socket) -> io::Result<()> {
    let (on, size) = (1 as libc::c_int, size_of::<libc::c_int>() as libc::socklen_t);
    let (fd, option) = (socket.as_raw_fd(), libc::TCP_DEFER_ACCEPT);
    #[allow(unsafe_code, reason = "no crate in use has this option")]
    // SAFETY: the descriptor is open, and the kernel reads just the one `c_int` that it is given.
    let result =
        unsafe { libc::setsockopt(fd, libc::IPPROTO_TCP, option, (&raw const on).cast(), size) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Registers a socket with the calling thread's runtime.
pub(crate) fn register<T: AsRawFd>(socket: T, interest: Interest) -> io::Result<AsyncFd<T>> {
    #[allow(unsafe_code, reason = "tokio has no safe way to register an owned descriptor")]
    // SAFETY: each caller passes a type that owns one open descriptor for its whole life, and
    // nothing in this crate takes a registered one mutably.
    Ok(unsafe { AsyncFd::register_with_interest(socket, interest) }?)
}
