//! Reads a namespace's links.

use std::io;

use netlink_bindings::utils::find_attr;

use super::{request::Request, socket::Socket};

/// The interface index that `lo` has in every namespace.
pub(crate) const LOOPBACK_INDEX: u32 = 1;

/// The size of `struct ifinfomsg`, and where its type, its index and its flags are.
const HEADER_BYTES: usize = 16;
const HEADER_TYPE: usize = 2;
const HEADER_INDEX: usize = 4;
const HEADER_FLAGS: usize = 8;

/// From `linux/if_link.h`.
pub(super) const IFLA_INET_CONF: u16 = 1;

pub(crate) struct Link {
    pub(crate) name: String,
    pub(crate) index: u32,
    /// The index of the bridge that it is a port of.
    pub(crate) master: Option<u32>,
    pub(crate) address: Vec<u8>,
    pub(crate) mtu: u32,
    pub(crate) is_up: bool,
    /// Its IPv4 sysctls. The one that the kernel numbers 1 comes first.
    pub(crate) ipv4_settings: Vec<u32>,
}

impl Link {
    /// The usual ioctl would not do: for a name that does not exist, it has the kernel run `modprobe` twice.
    pub(crate) fn named(socket: &Socket, name: &str) -> Option<Self> {
        let mut request = Request::default();
        request
            .message(libc::RTM_GETLINK, 0, &header(0, false), |m| m.text(libc::IFLA_IFNAME, name));
        Self::parse(&socket.call(&request).ok()?.pop()?)
    }

    pub(crate) fn at(socket: &Socket, index: u32) -> Option<Self> {
        let mut request = Request::default();
        request.message(libc::RTM_GETLINK, 0, &header(index, false), |m| m);
        Self::parse(&socket.call(&request).ok()?.pop()?)
    }

    pub(crate) fn parse(reply: &[u8]) -> Option<Self> {
        let number = |bytes: &[u8]| bytes.first_chunk().copied().map(u32::from_ne_bytes);
        let attribute = |kind| find_attr(reply.get(HEADER_BYTES..)?, kind);
        let settings = [libc::IFLA_AF_SPEC, libc::AF_INET as u16, IFLA_INET_CONF];
        let settings = settings.into_iter().try_fold(reply.get(HEADER_BYTES..)?, find_attr);
        Some(Self {
            ipv4_settings: settings.unwrap_or_default().chunks(4).filter_map(number).collect(),
            name: String::from_utf8_lossy(attribute(libc::IFLA_IFNAME)?)
                .trim_end_matches('\0')
                .into(),
            index: number(reply.get(HEADER_INDEX..)?)?,
            master: attribute(libc::IFLA_MASTER).and_then(number),
            address: attribute(libc::IFLA_ADDRESS).unwrap_or_default().into(),
            mtu: number(attribute(libc::IFLA_MTU)?)?,
            is_up: number(reply.get(HEADER_FLAGS..)?)? & libc::IFF_UP as u32 != 0,
        })
    }
}

/// How many Ethernet links the calling thread's namespace has.
pub(crate) fn ethernet_links() -> io::Result<usize> {
    let (mut request, mut count) = (Request::default(), 0);
    request.message(libc::RTM_GETLINK, libc::NLM_F_DUMP, &header(0, false), |m| m);
    Socket::route()?.visit(&request, |reply| {
        let kind = reply.get(HEADER_TYPE..HEADER_INDEX);
        count += usize::from(kind == Some(&libc::ARPHRD_ETHER.to_ne_bytes()));
    })?;
    Ok(count)
}

/// A `struct ifinfomsg`. With `raises`, a request that has it sets the link up.
pub(crate) fn header(index: u32, raises: bool) -> Vec<u8> {
    let flags = if raises { libc::IFF_UP as u32 } else { 0 }.to_ne_bytes();
    [[0; 4], index.to_ne_bytes(), flags, flags].concat()
}
