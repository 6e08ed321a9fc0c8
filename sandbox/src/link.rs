//! Links, addresses and routes, over netlink.
//!
//! The cluster is wired with these, so the demo needs no `ip` program.

use std::{
    net::IpAddr,
    os::fd::{AsFd, AsRawFd},
};

use ipnet::IpNet;
use rhumb_capture::netlink::{Request, Socket, octets};

use crate::{Host, Result};

const CREATE: i32 = libc::NLM_F_CREATE | libc::NLM_F_EXCL;
const VETH_INFO_PEER: u16 = 1;

impl Host {
    /// Joins two hosts by a veth pair, and routes each one's addresses to it from the other.
    pub(crate) fn join(&self, link: &str, peer: &Self, peer_link: &str) -> Result<()> {
        let netns = peer.netns.as_fd().as_raw_fd().to_ne_bytes();
        self.request(libc::RTM_NEWLINK, CREATE, &link_header(0), |m| {
            m.text(libc::IFLA_IFNAME, link).nested(libc::IFLA_LINKINFO, |info| {
                info.text(libc::IFLA_INFO_KIND, "veth").nested(libc::IFLA_INFO_DATA, |data| {
                    data.nested(VETH_INFO_PEER, |other| {
                        other
                            .raw(&link_header(0))
                            .text(libc::IFLA_IFNAME, peer_link)
                            .bytes(libc::IFLA_NET_NS_FD, &netns)
                    })
                })
            })
        })?;
        self.raise(link)?;
        peer.raise(peer_link)?;
        for (near, link, far) in [(self, link, peer), (peer, peer_link, self)] {
            for (own, other) in near.addresses.into_iter().zip(far.addresses) {
                near.add_address(link, own)?;
                near.add_route(other.into(), link, None)?;
            }
        }
        // A link drops what is sent in the moment before the kernel has noticed its carrier.
        // Asking about the link makes it notice.
        self.index(link)?;
        peer.index(peer_link).map(drop)
    }

    pub(crate) fn raise(&self, link: &str) -> Result<()> {
        let header = link_header(libc::IFF_UP as u32);
        self.request(libc::RTM_NEWLINK, 0, &header, |m| m.text(libc::IFLA_IFNAME, link)).map(drop)
    }

    /// Gives a link one more address.
    pub fn add_address(&self, link: &str, address: IpAddr) -> Result<()> {
        let start =
            [family(address), IpNet::from(address).prefix_len(), libc::IFA_F_NODAD as u8, 0];
        let header = [start, self.index(link)?].concat();
        self.request(libc::RTM_NEWADDR, CREATE, &header, |m| {
            m.bytes(libc::IFA_LOCAL, &octets(address))
        })
        .map(drop)
    }

    /// Routes a network out of a link, through a gateway if one is given.
    pub(crate) fn add_route(&self, to: IpNet, link: &str, gateway: Option<IpAddr>) -> Result<()> {
        let scope = if gateway.is_some() { libc::RT_SCOPE_UNIVERSE } else { libc::RT_SCOPE_LINK };
        let (table, origin, kind) = (libc::RT_TABLE_MAIN, libc::RTPROT_STATIC, libc::RTN_UNICAST);
        let header =
            [family(to.addr()), to.prefix_len(), 0, 0, table, origin, scope, kind, 0, 0, 0, 0];
        let index = self.index(link)?;
        self.request(libc::RTM_NEWROUTE, CREATE, &header, |m| {
            m.bytes(libc::RTA_DST, &octets(to.addr())).bytes(libc::RTA_OIF, &index);
            gateway.into_iter().fold(m, |m, gateway| m.bytes(libc::RTA_GATEWAY, &octets(gateway)))
        })
        .map(drop)
    }

    fn index(&self, link: &str) -> Result<[u8; 4]> {
        let replies = self
            .request(libc::RTM_GETLINK, 0, &link_header(0), |m| m.text(libc::IFLA_IFNAME, link))?;
        Ok(*replies
            .first()
            .and_then(|reply| reply.get(4..)?.first_chunk())
            .ok_or("no such link")?)
    }

    fn request(
        &self,
        kind: u16,
        flags: i32,
        header: &[u8],
        body: impl FnOnce(&mut Request) -> &mut Request,
    ) -> Result<Vec<Vec<u8>>> {
        let mut request = Request::default();
        request.message(kind, flags, header, body);
        let replies = self.run(|| Socket::route()?.call(&request));
        Ok(replies
            .map_err(|error| format!("cannot set up the network of {}: {error}", self.name))?)
    }
}

/// `struct ifinfomsg`, setting these flags.
fn link_header(flags: u32) -> Vec<u8> {
    [[0; 4], [0; 4], flags.to_ne_bytes(), flags.to_ne_bytes()].concat()
}

fn family(address: IpAddr) -> u8 {
    (if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }) as u8
}
