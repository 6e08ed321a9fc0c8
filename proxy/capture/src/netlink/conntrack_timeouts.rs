//! Has a pod's conntrack remember a half-closed connection for as long as a node's does.
//!
//! By default it forgets one after a minute of silence. The flow's translation goes with it, so a late answer would find
//! no caller. kube-proxy raises that time on the node, but each namespace has its own.
//!
//! A container's `/proc/sys` is read-only, so this goes by netlink. The numbers are from
//! `linux/netfilter/nfnetlink_cttimeout.h`.

use std::io;

use netlink_bindings::{conntrack::Nfgenmsg, utils::find_attr};

use super::{request::Request, socket::Socket};

const DEFAULT_SET: u16 = (libc::NFNL_SUBSYS_CTNETLINK_TIMEOUT as u16) << 8 | 3;
const DEFAULT_GET: u16 = (libc::NFNL_SUBSYS_CTNETLINK_TIMEOUT as u16) << 8 | 4;
const CTA_TIMEOUT_L3PROTO: u16 = 2;
const CTA_TIMEOUT_L4PROTO: u16 = 3;
const CTA_TIMEOUT_DATA: u16 = 4;
const CTA_TIMEOUT_TCP_CLOSE_WAIT: u16 = 5;

const KERNELS_SECONDS: u32 = 60;
const KUBE_PROXYS_SECONDS: u32 = 3600;

/// Raises the time in the calling thread's namespace, unless someone has changed it already.
pub fn remember_half_closed() -> io::Result<()> {
    if half_closed_seconds()? != KERNELS_SECONDS {
        return Ok(());
    }
    let seconds = KUBE_PROXYS_SECONDS.to_be_bytes();
    let request = about_tcp(DEFAULT_SET, |m| {
        m.nested(CTA_TIMEOUT_DATA, |m| m.bytes(CTA_TIMEOUT_TCP_CLOSE_WAIT, &seconds))
    });
    Socket::netfilter()?.call(&request).map(drop)
}

/// The time in the calling thread's namespace.
pub(crate) fn half_closed_seconds() -> io::Result<u32> {
    let replies = Socket::netfilter()?.call(&about_tcp(DEFAULT_GET, |m| m))?;
    let seconds = replies.first().and_then(|reply| {
        let attributes = reply.get(Nfgenmsg::new().as_slice().len()..)?;
        let path = [CTA_TIMEOUT_DATA, CTA_TIMEOUT_TCP_CLOSE_WAIT];
        Some(u32::from_be_bytes(*path.into_iter().try_fold(attributes, find_attr)?.first_chunk()?))
    });
    seconds.ok_or(io::ErrorKind::InvalidData.into())
}

/// The kernel wants a family, though the times are the same for both.
fn about_tcp(operation: u16, more: impl FnOnce(&mut Request) -> &mut Request) -> Request {
    let mut request = Request::default();
    request.message(operation, 0, Nfgenmsg::new().as_slice(), |m| {
        let m = m.bytes(CTA_TIMEOUT_L3PROTO, &(libc::AF_INET as u16).to_be_bytes());
        more(m.bytes(CTA_TIMEOUT_L4PROTO, &[libc::IPPROTO_TCP as u8]))
    });
    request
}
