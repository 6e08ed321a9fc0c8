//! Carries the options that an application has set on its socket over to the agent's.
//!
//! The application's packets go no further than the agent. It is the agent's socket that the network and
//! the server see, so that must have the same source address, class of service, mark and so on.

use std::{
    future::pending,
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    num::NonZero,
    ops::Range,
    sync::Arc,
    time::Duration,
};

use nix::sys::socket::{setsockopt, sockopt};
use rhumb_capture::{AGENT_PRIORITY, SocketInspector, SocketOptions};
use rustix::net::sockopt::{set_tcp_keepidle, set_tcp_keepintvl};
use tokio::time::sleep;

use super::{options::tcp_socket, socket::Socket};

/// An application's keepalive is followed if it is more eager than this, and so than the agent's own.
const EAGER_KEEPALIVE: Duration = Duration::from_secs(10);
/// When the options are read again, since many programs set them only after they have connected.
const SECOND_LOOK: Duration = Duration::from_secs(1);
/// No link's own segments are smaller than this, so a smaller one was asked for.
const MIN_LINK_SEGMENT: u32 = 1200;
/// What timestamps take of each segment, which the kernel has subtracted from the size that it reports.
const TIMESTAMP_BYTES: u32 = 12;
/// The privileged ports that NFS and other RPC clients draw from.
const PRIVILEGED_PORTS: Range<u16> = 665..1024;

/// Reads the sockets of one pod's applications.
pub(crate) struct AppSockets {
    inspector: SocketInspector,
    default_congestion: Vec<u8>,
    default_hop_limits: [u32; 2],
}

/// How an application's socket differs from a plain one.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct SocketProfile {
    options: SocketOptions,
    source: Option<IpAddr>,
    has_privileged_port: bool,
    hop_limit: Option<u32>,
    segment_size: Option<u32>,
}

impl AppSockets {
    /// For the calling thread's namespace.
    pub(crate) fn open() -> io::Result<Self> {
        let plain = tcp_socket((Ipv4Addr::UNSPECIFIED, 0).into())?;
        let plain_v6 = tcp_socket((std::net::Ipv6Addr::UNSPECIFIED, 0).into());
        Ok(Self {
            inspector: SocketInspector::open()?,
            default_congestion: plain
                .tcp_congestion()?
                .into_iter()
                .take_while(|byte| *byte != 0)
                .collect(),
            default_hop_limits: [
                plain.ttl_v4()?,
                plain_v6.and_then(|plain| plain.unicast_hops_v6()).unwrap_or_default(),
            ],
        })
    }

    /// The profile of the application's end of `client`, which it dialled to `dialled`. None if that is a
    /// plain socket. `addresses` are the pod's.
    pub(crate) fn profile(
        &self,
        client: &Socket,
        dialled: SocketAddr,
        addresses: &[IpAddr],
    ) -> Option<Arc<SocketProfile>> {
        let source = client.tcp.peer_address()?;
        let accepted = client.tcp.get_ref();
        // Linux leaves the SYN's hop limit in this option of the socket that it accepts.
        let hop_limit = if source.is_ipv4() {
            accepted.multicast_ttl_v4()
        } else {
            accepted.multicast_hops_v6()
        };
        let is_only_address =
            addresses.iter().filter(|own| own.is_ipv4() == source.is_ipv4()).eq([&source.ip()]);
        // Conntrack is asked only when it must be, since it seldom changes a port.
        let options = self
            .options(source, dialled)
            .or_else(|| self.options(self.own_address(client)?, dialled));
        let profile = SocketProfile {
            options: options.unwrap_or_default(),
            source: (!is_only_address).then_some(source.ip()),
            has_privileged_port: source.port() < PRIVILEGED_PORTS.end,
            hop_limit: hop_limit
                .ok()
                .filter(|limit| *limit != self.default_hop_limits[usize::from(source.is_ipv6())]),
            segment_size: accepted.tcp_mss().ok().filter(|size| *size < MIN_LINK_SEGMENT),
        };
        (profile != SocketProfile::default()).then(|| profile.into())
    }

    /// Gives `wire` what can still be changed of the options of the socket from `local` to `remote`.
    pub(crate) fn copy_current(&self, local: SocketAddr, remote: SocketAddr, wire: &Socket) {
        let Some(options) = self.options(local, remote) else { return };
        // The connection works without them.
        let _ = set_changeable(&options, wire.tcp.get_ref(), remote);
    }

    /// The address that the application's end of `client` has, before the redirect's translation.
    pub(crate) fn own_address(&self, client: &Socket) -> Option<SocketAddr> {
        self.inspector
            .redirected_client(client.tcp.peer_address()?, client.tcp.local_address()?)
            .ok()
    }

    /// Keeps the next connection from the same port from being redirected to where `client` was.
    pub(crate) fn prevent_reuse(&self, client: &Socket) {
        if let Some((peer, local)) = client.tcp.peer_address().zip(client.tcp.local_address()) {
            // A connection that was not redirected has no such entry, and needs nothing.
            let _ = self.inspector.prevent_reuse(peer, local);
        }
    }

    /// Only what is not the default. None if there is no such socket.
    fn options(&self, local: SocketAddr, remote: SocketAddr) -> Option<SocketOptions> {
        let mut options = self.inspector.options(local, remote).ok()?;
        if options.congestion == self.default_congestion {
            options.congestion = Vec::new();
        }
        let eager = options.next_keepalive.filter(|time| *time < EAGER_KEEPALIVE);
        options.next_keepalive = eager.map(|time| Duration::from_secs(time.as_secs() + 1));
        Some(options)
    }
}

impl SocketProfile {
    /// Sets up a new socket, which will connect to `to`.
    pub(crate) fn apply(&self, socket: &socket2::Socket, to: SocketAddr) -> io::Result<()> {
        let Self { options, source, has_privileged_port, hop_limit, segment_size } = self;
        if options.mark != 0 {
            socket.set_mark(options.mark)?;
        }
        set_changeable(options, socket, to)?;
        match (to, NonZero::new(options.device)) {
            (_, None) => {}
            (SocketAddr::V4(_), device) => socket.bind_device_by_index_v4(device)?,
            (SocketAddr::V6(_), device) => socket.bind_device_by_index_v6(device)?,
        }
        match (to, *hop_limit) {
            (_, None) => {}
            (SocketAddr::V4(_), Some(limit)) => socket.set_ttl_v4(limit)?,
            (SocketAddr::V6(_), Some(limit)) => socket.set_unicast_hops_v6(limit)?,
        }
        if let Some(size) = segment_size {
            socket.set_tcp_mss(size + TIMESTAMP_BYTES)?;
        }
        let any = if to.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            std::net::Ipv6Addr::UNSPECIFIED.into()
        };
        let bind = |port| socket.bind(&SocketAddr::new(source.unwrap_or(any), port).into());
        // The application holds its own port. What a server checks is that the port is a privileged one.
        if *has_privileged_port {
            socket.set_reuse_address(false)?;
            if PRIVILEGED_PORTS.rev().any(|port| bind(port).is_ok()) {
                return Ok(());
            }
        }
        if source.is_some() {
            setsockopt(socket, sockopt::IpBindAddressNoPort, &true)?;
            bind(0)?;
        }
        Ok(())
    }

    /// Gives a connected socket back the class of service and the priority that its SYN went without.
    pub(crate) fn after_connect(&self, socket: &socket2::Socket, to: SocketAddr) -> io::Result<()> {
        socket.set_priority(0)?;
        set_changeable(&self.options, socket, to)
    }

    /// Lets the pod's rules know the SYN for the agent's, if its mark is now the application's. This must
    /// come last, since setting a class of service resets the priority.
    pub(crate) fn before_connect(&self, socket: &socket2::Socket) -> io::Result<()> {
        match self.options.mark {
            0 => Ok(()),
            _ => socket.set_priority(AGENT_PRIORITY),
        }
    }
}

fn set_changeable(
    options: &SocketOptions,
    socket: &socket2::Socket,
    to: SocketAddr,
) -> io::Result<()> {
    match (to, u32::from(options.traffic_class)) {
        (_, 0) => {}
        (SocketAddr::V4(_), class) => socket.set_tos_v4(class)?,
        (SocketAddr::V6(_), class) => socket.set_tclass_v6(class)?,
    }
    if options.priority != 0 {
        socket.set_priority(options.priority)?;
    }
    if !options.congestion.is_empty() {
        socket.set_tcp_congestion(&options.congestion)?;
    }
    // The application's own probes are answered inside the pod, and would never find a peer gone.
    if let Some(time) = options.next_keepalive {
        set_tcp_keepidle(socket, time)?;
        set_tcp_keepintvl(socket, time)?;
    }
    Ok(())
}

/// Waits a moment, and then gives `wire` the options of the application's socket, whose `ends` are its own
/// address and its peer's.
pub(crate) async fn follow_options(
    sockets: &AppSockets,
    ends: impl FnOnce() -> Option<(SocketAddr, SocketAddr)>,
    wire: &Socket,
) {
    sleep(SECOND_LOOK).await;
    if let Some((local, remote)) = ends() {
        sockets.copy_current(local, remote, wire);
    }
}

/// Runs `main`, and meanwhile a short job whose memory is given back when it ends.
pub(crate) async fn alongside<T, F: Future<Output = ()>>(
    main: impl Future<Output = T>,
    job: impl FnOnce() -> F,
) -> T {
    let job = async {
        Box::pin(job()).await;
        pending().await
    };
    tokio::select! { biased; result = main => result, never = job => never }
}
