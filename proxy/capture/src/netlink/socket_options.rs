//! Asks the kernel what a program in a pod has set on one of its TCP sockets.
//!
//! The agent's socket is the one that goes on the wire, so the data plane gives it the same options.

use std::{
    io,
    net::SocketAddr,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use netlink_bindings::{
    inet_diag::{Msg, ReqV2, Sockid},
    utils::find_attr,
};

use super::route::uplink_index;
use super::{
    conntrack::{Ends, dialled, prevent_reuse},
    request::{Request, family, octets},
    socket::Socket,
};

// From `linux/sock_diag.h` and `linux/inet_diag.h`.
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_CONG: u16 = 4;
const INET_DIAG_TOS: u16 = 5;
const INET_DIAG_TCLASS: u16 = 6;
const INET_DIAG_MARK: u16 = 15;
/// It is `SO_PRIORITY`, unless the socket's cgroup has a class.
const INET_DIAG_CLASS_ID: u16 = 17;
const KEEPALIVE_TIMER: u8 = 2;
/// The bits of a traffic class that are not the kernel's own, for congestion notification.
const DSCP_BITS: u8 = 0xfc;

/// Reads the options of the sockets of one namespace.
#[derive(Debug)]
pub struct SocketInspector {
    socket: Mutex<Socket>,
    conntrack: Mutex<Socket>,
    uplink: Option<u32>,
}

/// What the kernel tells of a socket's options. Zero is each one's default.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SocketOptions {
    /// The index of the interface of `SO_BINDTODEVICE`.
    pub device: u32,
    /// `SO_MARK`.
    pub mark: u32,
    /// `SO_PRIORITY`.
    pub priority: u32,
    /// `IP_TOS` or `IPV6_TCLASS`.
    pub traffic_class: u8,
    /// `TCP_CONGESTION`.
    pub congestion: Vec<u8>,
    /// When its next keepalive probe is due. The kernel does not tell the options behind that.
    pub next_keepalive: Option<Duration>,
}

impl SocketInspector {
    /// For the calling thread's namespace.
    pub fn open() -> io::Result<Self> {
        Ok(Self {
            socket: Socket::diagnostics()?.into(),
            conntrack: Socket::netfilter()?.into(),
            uplink: uplink_index(),
        })
    }

    /// The own address of the socket that was redirected to `listener`, which sees it as `peer`.
    ///
    /// Their ports differ if a connection to somewhere else was redirected from the same port.
    pub fn redirected_client(
        &self,
        peer: SocketAddr,
        listener: SocketAddr,
    ) -> io::Result<SocketAddr> {
        let socket = self.conntrack.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(dialled(&socket, Ends { client: peer, server: listener })?.client)
    }

    /// Keeps a later connection from inheriting the redirect of the one that `listener` sees as `peer`.
    pub fn prevent_reuse(&self, peer: SocketAddr, listener: SocketAddr) -> io::Result<()> {
        let socket = self.conntrack.lock().unwrap_or_else(PoisonError::into_inner);
        prevent_reuse(&socket, Ends { client: peer, server: listener })
    }

    /// The options of the socket that is connected from `local` to `remote`.
    pub fn options(&self, local: SocketAddr, remote: SocketAddr) -> io::Result<SocketOptions> {
        let padded = |end: SocketAddr| {
            let (address, mut field) = (octets(end.ip()), [0; 16]);
            field[..address.len()].copy_from_slice(&address);
            field
        };
        // An unbound socket is found under any interface, and a bound one only under its own.
        let interface = self.uplink.unwrap_or_default();
        let mut sockid = Sockid {
            src: padded(local),
            dst: padded(remote),
            r#if: interface,
            cookie: [0xff; 8],
            ..Sockid::new()
        };
        sockid.set_sport(local.port());
        sockid.set_dport(remote.port());
        let family = family(local.ip());
        let ext =
            [INET_DIAG_CONG, INET_DIAG_TOS, INET_DIAG_TCLASS].iter().map(|id| 1 << (id - 1)).sum();
        let header = ReqV2 {
            family,
            protocol: libc::IPPROTO_TCP as u8,
            ext,
            states: !0,
            sockid,
            ..ReqV2::new()
        };
        let mut request = Request::default();
        request.message(SOCK_DIAG_BY_FAMILY, 0, header.as_slice(), |m| m);

        let mut buffer = [0; 512];
        let socket = self.socket.lock().unwrap_or_else(PoisonError::into_inner);
        let reply = socket.call_once(&request, &mut buffer)?;
        let (message, attributes) =
            reply.split_at_checked(Msg::len()).ok_or(io::ErrorKind::InvalidData)?;
        let message = Msg::new_from_slice(message).ok_or(io::ErrorKind::InvalidData)?;
        let value = |id| find_attr(attributes, id).unwrap_or_default();
        let number = |id| value(id).first_chunk().copied().map_or(0, u32::from_ne_bytes);
        let class = value(if local.is_ipv4() { INET_DIAG_TOS } else { INET_DIAG_TCLASS });
        Ok(SocketOptions {
            device: message.sockid.r#if,
            mark: number(INET_DIAG_MARK),
            priority: number(INET_DIAG_CLASS_ID),
            traffic_class: class.first().map_or(0, |class| class & DSCP_BITS),
            congestion: value(INET_DIAG_CONG)
                .iter()
                .copied()
                .take_while(|byte| *byte != 0)
                .collect(),
            next_keepalive: (message.timer == KEEPALIVE_TIMER)
                .then(|| Duration::from_millis(message.expires.into())),
        })
    }
}
