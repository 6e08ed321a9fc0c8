//! Receives the packets that a pod's log rules copy out, and reads each as the start of a flow, a TCP segment or a
//! DNS response.
//!
//! netlink-bindings has no nfnetlink_log, so the numbers here are from `linux/netfilter/nfnetlink_log.h`.

use std::{
    ffi::CStr,
    io, iter,
    net::SocketAddr,
    os::fd::{AsFd, AsRawFd, RawFd},
};

use netlink_bindings::utils::find_attr;

use super::{
    request::{Request, address},
    socket::Socket,
};

const NFULNL_MSG_CONFIG: u16 = 4 << 8 | 1;
const NFULA_CFG_CMD: u16 = 1;
const NFULNL_CFG_CMD_BIND: u8 = 1;
const NFULA_CFG_MODE: u16 = 2;
const NFULA_CFG_QTHRESH: u16 = 5;
const NFULNL_COPY_PACKET: u8 = 2;
const NFULA_PACKET_HDR: u16 = 1;
const NFULA_PAYLOAD: u16 = 9;
const NFULA_PREFIX: u16 = 10;

/// Enough for an IP header and two ports.
const FLOW_BYTES: u32 = 64;
/// Enough for any response that fits one Ethernet frame.
const ANSWER_BYTES: u32 = 1500;
/// The kernel passes responses on when it has this many, or a second after the first.
const ANSWERS_PER_BATCH: u32 = 100;
const UDP_HEADER_BYTES: usize = 8;
const ICMP_HEADER_BYTES: usize = 8;

/// Receives what [`crate::LogRules`] log.
#[derive(Debug)]
pub struct FlowLog(Socket);

/// The start of a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub struct LoggedFlow {
    pub is_inbound: bool,
    pub protocol: u8,
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

impl FlowLog {
    /// Listens to the log `id` of the calling thread's namespace.
    pub fn open(id: u16) -> io::Result<Self> {
        bind(id, FLOW_BYTES, 1).map(Self)
    }

    /// What has been logged since the last call. What overflowed the socket is lost.
    pub fn read(&self) -> io::Result<Vec<LoggedFlow>> {
        Ok(self.0.receive_logged()?.iter().filter_map(|message| flow(message.get(4..)?)).collect())
    }
}

/// Receives TCP segments, and ICMP errors about them, each as soon as it is logged.
#[derive(Debug)]
pub(crate) struct PacketLog(Socket);

/// A logged segment. An ICMP error stands for a reply to the segment that it quotes, with no flags or bytes.
pub(crate) struct Segment {
    pub(crate) prefix: String,
    pub(crate) source: SocketAddr,
    pub(crate) destination: SocketAddr,
    pub(crate) flags: u8,
    pub(crate) bytes: Vec<u8>,
}

impl PacketLog {
    pub(crate) fn open(id: u16, copied_bytes: u32) -> io::Result<Self> {
        bind(id, copied_bytes, 1).map(Self)
    }

    /// The segments since the last call. What overflowed the socket is lost.
    pub(crate) fn read_segments(&self) -> io::Result<Vec<Segment>> {
        Ok(self.0.receive_logged()?.iter().filter_map(|logged| segment(logged.get(4..)?)).collect())
    }
}

impl AsRawFd for PacketLog {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

/// Receives the DNS responses that a pod gets over UDP.
#[derive(Debug)]
pub(crate) struct AnswerLog(Socket);

impl AnswerLog {
    pub(crate) fn open(id: u16) -> io::Result<Self> {
        bind(id, ANSWER_BYTES, ANSWERS_PER_BATCH).map(Self)
    }

    /// The messages since the last call. What overflowed the socket is lost.
    pub(crate) fn read(&self) -> io::Result<Vec<Vec<u8>>> {
        let message = |logged: &Vec<u8>| {
            let (.., transport) = split(find_attr(logged.get(4..)?, NFULA_PAYLOAD)?)?;
            Some(transport.get(UDP_HEADER_BYTES..)?.into())
        };
        Ok(self.0.receive_logged()?.iter().filter_map(message).collect())
    }
}

fn bind(id: u16, copied_bytes: u32, packets_per_batch: u32) -> io::Result<Socket> {
    let (socket, mut request) = (Socket::netfilter()?, Request::default());
    let [high, low] = id.to_be_bytes();
    let mode = [&copied_bytes.to_be_bytes()[..], &[NFULNL_COPY_PACKET, 0]].concat();
    request.message(NFULNL_MSG_CONFIG, 0, &[0, 0, high, low], |m| {
        m.bytes(NFULA_CFG_CMD, &[NFULNL_CFG_CMD_BIND])
            .bytes(NFULA_CFG_MODE, &mode)
            .bytes(NFULA_CFG_QTHRESH, &packets_per_batch.to_be_bytes())
    });
    socket.call(&request).map(|_| socket)
}

/// An IP packet's protocol, its two addresses, and what follows its header.
fn split(packet: &[u8]) -> Option<(u8, &[u8], &[u8])> {
    let (protocol, addresses, header_bytes) = match packet.first()? >> 4 {
        4 => (*packet.get(9)?, packet.get(12..20)?, usize::from(packet[0] & 15) * 4),
        _ => (*packet.get(6)?, packet.get(8..40)?, 40),
    };
    Some((protocol, addresses, packet.get(header_bytes..)?))
}

impl AsRawFd for FlowLog {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

fn flow(attributes: &[u8]) -> Option<LoggedFlow> {
    let (protocol, addresses, transport) = split(find_attr(attributes, NFULA_PAYLOAD)?)?;
    let [source, destination] = ends(addresses, transport)?;
    let hook = *find_attr(attributes, NFULA_PACKET_HDR)?.get(2)?;
    Some(LoggedFlow {
        is_inbound: i32::from(hook) != libc::NF_INET_LOCAL_OUT,
        protocol,
        source,
        destination,
    })
}

fn segment(attributes: &[u8]) -> Option<Segment> {
    let prefix = CStr::from_bytes_until_nul(find_attr(attributes, NFULA_PREFIX)?).ok()?;
    let (protocol, mut addresses, mut transport) = split(find_attr(attributes, NFULA_PAYLOAD)?)?;
    let (is_tcp, mut flags, mut bytes) = (i32::from(protocol) == libc::IPPROTO_TCP, 0, Vec::new());
    if is_tcp {
        flags = *transport.get(13)?;
        bytes = transport.get(usize::from(transport[12] >> 4) * 4..)?.into();
    } else {
        (_, addresses, transport) = split(transport.get(ICMP_HEADER_BYTES..)?)?;
    }
    let [from, to] = ends(addresses, transport)?;
    let (source, destination) = if is_tcp { (from, to) } else { (to, from) };
    Some(Segment { prefix: prefix.to_str().ok()?.into(), source, destination, flags, bytes })
}

/// The source and the destination, from the parts that [`split`] gives.
fn ends(addresses: &[u8], transport: &[u8]) -> Option<[SocketAddr; 2]> {
    let (source, destination) = addresses.split_at(addresses.len() / 2);
    let port = |at: usize| Some(u16::from_be_bytes(*transport.get(at..)?.first_chunk()?));
    Some([
        SocketAddr::new(address(source)?, port(0)?),
        SocketAddr::new(address(destination)?, port(2)?),
    ])
}

/// A group of the log, at random. The low ones are left to the pod's own firewall.
pub fn random_log_group() -> u16 {
    fastrand::u16(1024..)
}

/// Opens the log of a random group that is not `reserved`, and returns the group too. It tries a few, since another
/// agent or the pod itself may hold any one.
pub fn open_log<T>(reserved: u16, open: impl Fn(u16) -> io::Result<T>) -> io::Result<(u16, T)> {
    let try_one = || {
        let group = iter::repeat_with(random_log_group).find(|group| *group != reserved);
        let group = group.unwrap_or_default();
        Ok((group, open(group)?))
    };
    try_one().or_else(|_: io::Error| try_one()).or_else(|_| try_one())
}
