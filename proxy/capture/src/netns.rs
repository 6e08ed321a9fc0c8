//! Network namespaces, entered only to make sockets: a socket stays where it was made.
//!
//! This is how one agent listens and connects inside many pods, with no process in any of them.

use std::{
    cell::Cell,
    fs,
    fs::File,
    io,
    net::IpAddr,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::MetadataExt,
    },
    path::Path,
};

use netlink_bindings::{
    rt_addr,
    rt_addr::{Ifaddrmsg, OpGetaddrDump},
    traits::NetlinkRequest,
};
use rustix::{
    fs::{Mode, OFlags},
    thread::{LinkNameSpaceType, move_into_link_name_space},
};

use crate::{error::Error, netlink::socket::Socket};

/// An open network namespace, which lives at least as long as this does.
#[derive(Debug)]
pub struct Netns {
    file: File,
    id: u64,
}

impl Netns {
    /// Opens a path such as `/var/run/netns/NAME` or `/proc/PID/ns/net`.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let open = || {
            // Without blocking, in case the path is a pipe.
            let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
            let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
            let target = file.metadata()?;
            if target.dev() != fs::metadata(CURRENT)?.dev() {
                return Err(io::Error::other("it is not a namespace"));
            }
            Ok(Self { file, id: target.ino() })
        };
        open().map_err(|cause| Error::Open { path: path.into(), cause })
    }

    /// The calling thread's namespace.
    pub fn current() -> Result<Self, Error> {
        Self::open(CURRENT.as_ref())
    }

    /// A number that no other living namespace has.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Whether `path` leads to this namespace.
    pub fn is_at(&self, path: &Path) -> bool {
        fs::metadata(path).is_ok_and(|target| target.ino() == self.id)
    }

    /// Runs `work` inside the namespace, and returns the thread to `host_netns`.
    ///
    /// # Panics
    ///
    /// If the thread cannot return: carrying on would make sockets in the wrong pod.
    pub fn run_in<T>(&self, host_netns: &Self, work: impl FnOnce() -> T) -> Result<T, Error> {
        self.enter().map_err(|error| match error.kind() {
            io::ErrorKind::InvalidInput => Error::NotNetwork,
            _ => Error::Enter(error),
        })?;
        let result = work();
        host_netns
            .enter()
            .expect("a thread that could leave its network namespace can return to it");
        Ok(result)
    }

    /// Moves the calling thread here, unless this call last did. It is for a thread that makes
    /// sockets only just after calling it, and saves that two system calls for most of them.
    pub fn enter_sticky(&self) -> io::Result<()> {
        // The thread keeps its namespace alive, so no other can have taken the id.
        if STICKY_NETNS.get() != self.id {
            self.enter()?;
            STICKY_NETNS.set(self.id);
        }
        Ok(())
    }

    fn enter(&self) -> io::Result<()> {
        STICKY_NETNS.set(0);
        Ok(move_into_link_name_space(self.file.as_fd(), Some(LinkNameSpaceType::Network))?)
    }

    /// The namespace's own addresses, other than loopback and link-local ones.
    pub fn addresses(&self, host_netns: &Self) -> Result<Vec<IpAddr>, Error> {
        self.run_in(host_netns, own_addresses)?.map_err(Error::Read)
    }

    /// Whether a program in the namespace has a UDP socket open.
    pub fn has_udp_sockets(&self, host_netns: &Self) -> Result<bool, Error> {
        self.run_in(host_netns, || {
            ["/proc/thread-self/net/udp", "/proc/thread-self/net/udp6"]
                .iter()
                .any(|table| fs::read_to_string(table).is_ok_and(|text| text.lines().count() > 1))
        })
    }
}

/// [`Netns::addresses`], of the calling thread's namespace.
pub(crate) fn own_addresses() -> io::Result<Vec<IpAddr>> {
    let replies =
        Socket::route()?.execute(&rt_addr::Request::new().op_getaddr_dump(&Ifaddrmsg::new()))?;
    let own = replies.iter().filter_map(|reply| {
        let (_, attributes) = OpGetaddrDump::decode_reply(reply);
        // On a point-to-point link, `address` is the peer's.
        attributes.get_local().or(attributes.get_address()).ok()
    });
    let link_local = |a: &IpAddr| matches!(a, IpAddr::V6(a) if a.is_unicast_link_local());
    let mut own: Vec<_> = own.filter(|a| !a.is_loopback() && !link_local(a)).collect();
    own.sort_unstable();
    Ok(own)
}

thread_local!(static STICKY_NETNS: Cell<u64> = const { Cell::new(0) });

const CURRENT: &str = "/proc/thread-self/ns/net";

impl AsFd for Netns {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
