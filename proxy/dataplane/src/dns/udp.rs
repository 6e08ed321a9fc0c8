//! Lookups over UDP.
//!
//! The pod's rules hand each query to a transparent socket. It goes on to its nameserver through
//! [`super::lookups`], and the response is sent back from the nameserver's own address.

use std::{
    cell::RefCell,
    collections::VecDeque,
    io,
    io::IoSliceMut,
    net::{IpAddr, SocketAddr, SocketAddrV4, SocketAddrV6},
    os::fd::AsRawFd,
    rc::Rc,
};

use nix::sys::socket::{
    ControlMessageOwned, MsgFlags, SockaddrIn, SockaddrIn6, SockaddrStorage, recvmsg, setsockopt,
    sockopt,
};
use rhumb_capture::{REPLY_MARK, netlink::octets, nft::UDP};
use rhumb_destination_core::{QueryAction, Resolver};
use socket2::{Domain, Protocol, Socket, Type};
use tokio::{
    io::Interest,
    net::UdpSocket,
    task::{AbortHandle, JoinSet},
    time::timeout,
};

use super::lookups::{Lookups, MAX_OPEN_LOOKUPS, NAMESERVER_TIMEOUT};
use crate::{
    net::{listener::bind, options::register},
    quota::{
        Limit, Need,
        charge::{BufferCharge, DescriptorCharge},
    },
    scheduler::{scheduled, yield_if_due},
};

const RECEIVE_BUFFER: usize = 1 << 20;
/// The most open lookups of a pod that is out of descriptors or memory. It still needs some.
const MAX_LOOKUPS_IF_SHORT: usize = 16;
const IPPROTO_RAW: i32 = 255;

thread_local! {
    static DATAGRAM: RefCell<Box<[u8]>> = RefCell::new(vec![0; 1 << 16].into());
}

/// Where one family's queries arrive, and the way back.
pub(crate) struct Listener {
    queries: Socket,
    /// Raw, since a reply comes from port 53, which the pod may have a use for itself.
    replies: Socket,
}

impl Listener {
    /// Binds to `address`, and fills in its port.
    pub(crate) fn bind(address: &mut SocketAddr) -> io::Result<Self> {
        let domain = Domain::for_address(*address);
        let queries = Socket::new(domain, Type::DGRAM.nonblocking(), None)?;
        if address.is_ipv4() {
            queries.set_ip_transparent_v4(true)?;
            setsockopt(&queries, sockopt::Ipv4OrigDstAddr, &true)?;
        } else {
            queries.set_ip_transparent_v6(true)?;
            setsockopt(&queries, sockopt::Ipv6OrigDstAddr, &true)?;
        }
        if setsockopt(&queries, sockopt::RcvBufForce, &RECEIVE_BUFFER).is_err() {
            queries.set_recv_buffer_size(RECEIVE_BUFFER)?;
        }
        bind(&queries, *address)?;
        *address = queries.local_addr()?.as_socket().unwrap_or(*address);
        let replies =
            Socket::new(domain, Type::RAW.nonblocking(), Some(Protocol::from(IPPROTO_RAW)))?;
        replies.set_mark(REPLY_MARK)?;
        Ok(Self { queries, replies })
    }

    pub(crate) async fn serve(self, lookups: Rc<Lookups>) -> io::Result<()> {
        let (queries, replies) = (UdpSocket::from_std(self.queries.into())?, Rc::new(self.replies));
        let (mut open, mut oldest_first) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
        loop {
            yield_if_due().await;
            let received = tokio::select! {
                biased;
                Some(_) = open.join_next() => continue,
                received = queries.async_io(Interest::READABLE, || receive(&queries)) => received,
            };
            // What was sent to the socket's own address was not captured, and has no nameserver.
            let Some((query, client, nameserver)) =
                received.ok().flatten().filter(|(.., to)| !to.ip().is_loopback())
            else {
                continue;
            };
            // The oldest lookup is nearly always to a silent nameserver, which must not block the others.
            while oldest_first.pop_front_if(|task| task.is_finished()).is_some() {}
            let quota = &lookups.workload.quota;
            let is_short = !quota.has_room(Need::NewConnection) || quota.is_over_memory();
            if open.len() >= if is_short { MAX_LOOKUPS_IF_SHORT } else { MAX_OPEN_LOOKUPS } {
                quota.refused(Limit::Lookups);
                if let Some(oldest) = oldest_first.pop_front() {
                    oldest.abort();
                }
            }
            let (lookups, replies) = (lookups.clone(), replies.clone());
            let token = lookups.in_flight.token();
            let task = open.spawn_local(scheduled(async move {
                let (_in_flight, _charge) = (token, BufferCharge::of(query.capacity()));
                let reply = lookups.resolve(&query, client, nameserver).await;
                if let Some(packet) = reply.and_then(|reply| packet(nameserver, client, &reply)) {
                    // The client asks again if this is lost.
                    let _ = replies.send_to(&packet, &SocketAddr::new(client.ip(), 0).into());
                }
            }));
            oldest_first.push_back(task);
        }
    }
}

impl Lookups {
    async fn resolve(
        &self,
        query: &[u8],
        client: SocketAddr,
        nameserver: SocketAddr,
    ) -> Option<Vec<u8>> {
        let mapped = match self.on_query(query, true) {
            QueryAction::Answered(reply) => return Some(reply),
            QueryAction::Mapped(mapped) => Some(mapped),
            QueryAction::Forward => None,
        };
        // Silence is passed on as silence.
        match timeout(NAMESERVER_TIMEOUT, self.ask(mapped.as_deref().unwrap_or(query), nameserver))
            .await
            .ok()?
        {
            Ok(reply) if mapped.is_some() => Resolver::unmap(query, &reply, true),
            Ok(reply) => self.rewrite_response(reply, client.ip(), nameserver).await,
            // So that the client moves on to its next nameserver at once, as it would on a refusal.
            Err(error) => self.fail(query, nameserver, &error.to_string()),
        }
    }

    /// A socket for each query, so that its port is as hard to guess as the pod's own.
    async fn ask(&self, query: &[u8], nameserver: SocketAddr) -> io::Result<Vec<u8>> {
        let socket = self.workload.socket(|| {
            Socket::new(Domain::for_address(nameserver), Type::DGRAM.nonblocking(), None)
        })?;
        let _charge = DescriptorCharge::new();
        socket.connect(&nameserver.into())?;
        socket.send(query)?;
        // A `UdpSocket` would also ask to hear that it is writable, which costs each lookup an event.
        let interest = Interest::READABLE | Interest::ERROR;
        let socket = register(socket, interest)?;
        let receive = |socket: &Socket| {
            DATAGRAM.with_borrow_mut(|buffer| {
                let (length, _) =
                    rustix::net::recv(socket, &mut **buffer, rustix::net::RecvFlags::empty())?;
                Ok(buffer[..length].to_vec())
            })
        };
        socket.async_io(interest, receive).await
    }
}

/// A query, who sent it, and where to.
fn receive(socket: &UdpSocket) -> io::Result<Option<(Vec<u8>, SocketAddr, SocketAddr)>> {
    DATAGRAM.with_borrow_mut(|buffer| {
        let (mut control, mut parts) = ([0; 64], [IoSliceMut::new(buffer)]);
        let message = recvmsg::<SockaddrStorage>(
            socket.as_raw_fd(),
            &mut parts,
            Some(&mut control),
            MsgFlags::empty(),
        )?;
        let v4 = |address: SockaddrIn| SocketAddr::from(SocketAddrV4::from(address));
        let v6 = |address: SockaddrIn6| SocketAddr::from(SocketAddrV6::from(address));
        let from = message.address.and_then(|a| {
            a.as_sockaddr_in().copied().map(v4).or(a.as_sockaddr_in6().copied().map(v6))
        });
        let to = message.cmsgs()?.find_map(|control| match control {
            ControlMessageOwned::Ipv4OrigDstAddr(address) => Some(v4(address.into())),
            ControlMessageOwned::Ipv6OrigDstAddr(address) => Some(v6(address.into())),
            _ => None,
        });
        let length = message.bytes;
        Ok(from.zip(to).map(|(from, to)| (buffer[..length].to_vec(), from, to)))
    })
}

/// An IP packet with one UDP datagram. The kernel fills in IPv4's length and checksum.
fn packet(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Option<Vec<u8>> {
    const HOPS: u8 = 64;
    let length = u16::try_from(payload.len() + 8).ok()?.to_be_bytes();
    let addresses = [octets(from.ip()), octets(to.ip())].concat();
    let mut datagram =
        [&from.port().to_be_bytes()[..], &to.port().to_be_bytes(), &length, &[0, 0], payload]
            .concat();
    let words = addresses.chunks(2).chain([&[0, UDP][..], &length]).chain(datagram.chunks(2));
    let sum: u64 = words
        .map(|word| u64::from(u16::from_be_bytes([word[0], word.get(1).copied().unwrap_or(0)])))
        .sum();
    // The ones' complement of the ones' complement sum, which is never zero.
    datagram[6..8].copy_from_slice(&(0xffff - (sum % 0xffff) as u16).to_be_bytes());
    let start = match from.ip() {
        IpAddr::V4(_) => vec![0x45, 0, 0, 0, 0, 0, 0, 0, HOPS, UDP, 0, 0],
        IpAddr::V6(_) => vec![0x60, 0, 0, 0, length[0], length[1], UDP, HOPS],
    };
    Some([start, addresses, datagram].concat())
}
