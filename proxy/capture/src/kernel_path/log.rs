//! Reads the packets that the kernel path's rules log: failed connects, and the start of each sampled connection.

use std::{
    io,
    net::SocketAddr,
    os::fd::{AsRawFd, RawFd},
};

use super::flows::CONNECTING;
use crate::{
    netlink::{
        conntrack::{self, Ends, delete, dialled, find},
        conntrack_timeouts::remember_half_closed,
        nflog::{PacketLog, Segment},
        socket::Socket,
    },
    nft::ruleset::tcp_flag,
};

/// Enough for the headers, and for most request lines, by which a port is found to carry HTTP after all.
const COPIED_BYTES: u32 = 512;
const BEFORE_PORT: &str = " at ";

/// Why a packet was logged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Logged {
    /// The endpoint, or something on the way, has refused the SYN.
    Refused,
    /// The SYN has had no answer, and has been sent again.
    RepeatedSyn,
    /// It has been sent once more.
    LaterSyn,
    /// The SYN has been dropped, since its port's last flow would have led it to an endpoint that has left.
    StaleSyn,
    /// The flow has carried many packets. See [`super::counts::KernelCounter::follow`].
    Long,
    /// A sample begins, with its first SYN. The rest are of sampled connections.
    Syn,
    /// The endpoint has answered the SYN.
    Connected,
    /// The caller has written.
    ClientSent,
    /// The caller has ended its stream, and may still listen.
    ClientEnded,
    /// The caller has reset the connection, which ends the sample.
    ClientReset,
    /// The caller has written many times with no reply, which ends the sample.
    Unanswered,
    /// The server has sent its first bytes, which ends the sample.
    ServerSent,
    /// The server has closed or reset the connection with no word, which ends the sample.
    ServerEnded,
}

/// One logged packet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelEvent {
    /// What it tells.
    pub what: Logged,
    /// The application's own end.
    pub client: SocketAddr,
    /// The other end.
    pub endpoint: SocketAddr,
    /// The ClusterIP and port, for a refusal. A reset deletes the flow's entry, which alone would know them.
    pub port: Option<SocketAddr>,
    /// The start of what it carried.
    pub bytes: Vec<u8>,
}

/// One pod's log, and a way to ask its conntrack about the flows in it.
#[derive(Debug)]
pub struct KernelLog {
    packets: PacketLog,
    conntrack: Socket,
}

impl Logged {
    const PREFIXES: [(Self, &str); 13] = [
        (Self::Refused, "refused"),
        (Self::RepeatedSyn, "repeated SYN"),
        (Self::LaterSyn, "later SYN"),
        (Self::StaleSyn, "stale SYN"),
        (Self::Long, "long"),
        (Self::Syn, "SYN"),
        (Self::Connected, "connected"),
        (Self::ClientSent, "client sent"),
        (Self::ClientEnded, "client ended"),
        (Self::ClientReset, "client reset"),
        (Self::Unanswered, "unanswered"),
        (Self::ServerSent, "server sent"),
        (Self::ServerEnded, "server ended"),
    ];

    fn is_of_reply(self) -> bool {
        matches!(self, Self::Refused | Self::Connected | Self::ServerSent | Self::ServerEnded)
    }

    pub(super) fn prefix(self) -> String {
        Self::PREFIXES[self as usize].1.into()
    }

    /// A prefix that tells the [port](KernelEvent::port) too.
    pub(super) fn prefix_with(self, port: SocketAddr) -> String {
        format!("{}{BEFORE_PORT}{port}", self.prefix())
    }
}

impl KernelLog {
    /// Listens to this group of the calling thread's namespace. It fails on a kernel whose conntrack cannot be asked,
    /// where no sample could be matched to its port, or would forget a half-closed connection too soon.
    pub fn open(group: u16) -> io::Result<Self> {
        conntrack::probe()?;
        remember_half_closed()?;
        Ok(Self { packets: PacketLog::open(group, COPIED_BYTES)?, conntrack: Socket::netfilter()? })
    }

    /// What has been logged since the last call. What overflowed the socket is lost.
    pub fn read(&self) -> io::Result<Vec<KernelEvent>> {
        let mut events = Vec::new();
        for Segment { prefix, source, destination, flags, bytes } in self.packets.read_segments()? {
            let (prefix, port) = prefix.split_once(BEFORE_PORT).unwrap_or((&prefix, ""));
            let port = port.parse().ok();
            let Some(&(what, _)) = Logged::PREFIXES.iter().find(|(_, known)| *known == prefix)
            else {
                continue;
            };
            let (client, endpoint) =
                if what.is_of_reply() { (destination, source) } else { (source, destination) };
            // The last write and the end often share a packet, which is logged once.
            let is_last_write = what == Logged::ClientSent && flags & tcp_flag::FIN != 0;
            events.push(KernelEvent { what, client, endpoint, port, bytes });
            if is_last_write {
                let what = Logged::ClientEnded;
                events.push(KernelEvent { what, client, endpoint, port, bytes: Vec::new() });
            }
        }
        Ok(events)
    }

    /// The address and port that a connection was dialled to.
    pub fn dialled(&self, client: SocketAddr, endpoint: SocketAddr) -> io::Result<SocketAddr> {
        Ok(dialled(&self.conntrack, Ends { client, server: endpoint })?.server)
    }

    /// Whether a connection is still waiting for its endpoint.
    pub fn is_connecting(&self, client: SocketAddr, endpoint: SocketAddr) -> bool {
        // A reset has deleted its entry already.
        find(&self.conntrack, Ends { client, server: endpoint })
            .is_ok_and(|entry| entry.mark & CONNECTING != 0)
    }

    /// Has the next SYN of a connection that has yet to be answered translated anew. No SYN of it may be on its
    /// way, or the answer would find no entry.
    pub fn draw_again(&self, client: SocketAddr, endpoint: SocketAddr) {
        let _ = delete(&self.conntrack, Ends { client, server: endpoint });
    }
}

impl AsRawFd for KernelLog {
    fn as_raw_fd(&self) -> RawFd {
        self.packets.as_raw_fd()
    }
}
