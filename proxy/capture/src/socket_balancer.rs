//! Finds out whether a BPF program replaces ClusterIPs inside pods' own calls to `connect()`.
//!
//! Cilium's socket balancer does, unless it is set to the host's namespace only. No rule in a pod then sees a
//! ClusterIP. The same programs are attached either way, so the only sure test is to connect and see.

use std::{io, net::SocketAddr, thread};

use netlink_bindings::rt_route::Rtmsg;
use rustix::{
    io::Errno,
    net::{AddressFamily, SocketFlags, SocketType},
    thread::{UnshareFlags, unshare_unsafe},
};

use crate::{
    netlink::{
        request::{Request, family, octets},
        route::raise_loopback,
        socket::Socket,
    },
    netns::Netns,
};

/// A network namespace with only loopback, in which to try a connect. No packet is ever sent.
#[derive(Debug)]
pub struct SocketBalancerProbe(Netns);

impl SocketBalancerProbe {
    /// Makes the namespace.
    pub fn new() -> io::Result<Self> {
        let make = || {
            #[allow(unsafe_code, reason = "there is no safe wrapper")]
            // SAFETY: only unsharing the descriptor table is unsound, and this does not.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
            // An IPv6 connect looks for a source address before it looks at the route's error.
            raise_loopback()?;
            Netns::current().map(Self).map_err(io::Error::other)
        };
        thread::spawn(make).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Whether a connect to this TCP port of a Service is sent elsewhere. None if that cannot be told.
    pub fn is_replaced(&self, service: SocketAddr, host_netns: &Netns) -> Option<bool> {
        // The only route is for the ClusterIP, so the error tells which address was looked up.
        let connect = || {
            let routes = Socket::route().ok()?;
            routes.call(&prohibit(service, libc::RTM_NEWROUTE)).ok()?;
            let domain = AddressFamily::from_raw(family(service.ip()).into());
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let connected = rustix::net::socket_with(domain, SocketType::STREAM, flags, None)
                .and_then(|socket| rustix::net::connect(socket, &service));
            routes.call(&prohibit(service, libc::RTM_DELROUTE)).ok()?;
            connected.err()
        };
        match self.0.run_in(host_netns, connect).ok()?? {
            Errno::ACCESS => Some(false),
            Errno::NETUNREACH => Some(true),
            _ => None,
        }
    }
}

/// `ip route add prohibit ADDRESS`, or its deletion.
fn prohibit(service: SocketAddr, operation: u16) -> Request {
    let address = octets(service.ip());
    let route = Rtmsg {
        rtm_family: family(service.ip()),
        rtm_dst_len: address.len() as u8 * 8,
        rtm_table: libc::RT_TABLE_MAIN,
        rtm_type: libc::RTN_PROHIBIT,
        ..Rtmsg::new()
    };
    let flags = if operation == libc::RTM_NEWROUTE { libc::NLM_F_CREATE } else { 0 };
    let mut request = Request::default();
    request.message(operation, flags, route.as_slice(), |m| m.bytes(libc::RTA_DST, &address));
    request
}
