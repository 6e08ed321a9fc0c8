//! A TCP socket that costs one system call for each read or write.
//!
//! tokio's own `TcpStream` reads until it gets `EAGAIN`, which doubles the calls for a small message.
//! This one takes a short read to mean that nothing is left, and writes before it asks for room.

use std::{
    cell::Cell,
    io,
    io::IoSlice,
    mem::MaybeUninit,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
    task::{Context, Poll, Waker, ready},
};

use rustix::{
    io::Errno,
    net,
    net::{RecvFlags, SendAncillaryBuffer, SendFlags},
};
use tokio::io::{Interest, unix::AsyncFd};

use super::options::register;
use crate::{quota::charge::DescriptorCharge, scheduler::is_slice_over};

/// A connected TCP socket, registered with the calling thread's runtime.
pub(crate) struct TcpSocket {
    fd: AsyncFd<socket2::Socket>,
    /// Whether the next read is to wait for the task's next turn.
    must_yield: Cell<bool>,
    _charge: DescriptorCharge,
}

impl TcpSocket {
    pub(crate) fn new(socket: socket2::Socket) -> io::Result<Self> {
        let all = Interest::READABLE | Interest::WRITABLE | Interest::ERROR | Interest::PRIORITY;
        Ok(Self {
            fd: register(socket, all)?,
            must_yield: Cell::new(false),
            _charge: DescriptorCharge::new(),
        })
    }

    /// The socket itself, for its options and addresses.
    pub(crate) fn get_ref(&self) -> &socket2::Socket {
        self.fd.get_ref()
    }

    pub(crate) fn local_address(&self) -> Option<SocketAddr> {
        self.get_ref().local_addr().ok()?.as_socket()
    }

    pub(crate) fn peer_address(&self) -> Option<SocketAddr> {
        self.get_ref().peer_addr().ok()?.as_socket()
    }

    /// Ready once there is something to read, or there will be no more.
    pub(crate) fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<()> {
        // After a read that filled its buffer, the runtime still takes the socket to be readable.
        while self.fd.poll_read_ready(cx).is_ready() {
            if rustix::io::ioctl_fionread(self) != Ok(0) || self.has_ended() || !self.is_idle() {
                return Poll::Ready(());
            }
        }
        Poll::Pending
    }

    /// Copies what has arrived into `buffer`, leaves it in place, and counts it.
    pub(crate) fn peek(&self, buffer: &mut [u8]) -> usize {
        // With nothing to show, a peek would consume the error that the next read should report.
        if !rustix::io::ioctl_fionread(self).is_ok_and(|count| count > 0) {
            return 0;
        }
        net::recv(self, buffer, RecvFlags::PEEK).map_or(0, |(count, _)| count)
    }

    /// Whether the peer is known to have ended its stream.
    pub(crate) fn has_ended(&self) -> bool {
        let readiness = || self.fd.poll_read_ready(&mut Context::from_waker(Waker::noop()));
        // A closed socket counts as having urgent data too, and that is cheaper to ask.
        self.has_had_urgent_data()
            && matches!(readiness(), Poll::Ready(Ok(ready)) if ready.ready().is_read_closed())
    }

    /// Whether the connection is still open, and has nothing to read. It seldom costs a system call.
    pub(crate) fn is_idle(&self) -> bool {
        let read = |socket: &socket2::Socket| socket.peek(&mut [MaybeUninit::uninit()]);
        let peeked = self.fd.try_io(Interest::READABLE, read);
        peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    /// Reads a byte of TCP urgent data, if there is one.
    pub(crate) fn recv_urgent(&self) -> Option<u8> {
        if !self.has_had_urgent_data() {
            return None;
        }
        let mut byte = [0];
        let (count, _) = net::recv(self, &mut byte, RecvFlags::OOB).ok()?;
        (count == 1).then_some(byte[0])
    }

    pub(crate) async fn connect(socket: socket2::Socket, to: SocketAddr) -> io::Result<Self> {
        match socket.connect(&to.into()) {
            Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => {
                return Err(error);
            }
            _ => {}
        }
        let this = Self::new(socket)?;
        match this.fd.writable().await?.ready().is_write_closed() {
            true => Err(this.error()),
            false => Ok(this),
        }
    }

    /// Waits for a reset, or for keepalive to give up.
    pub(crate) async fn failed(&self) -> io::Error {
        self.fd.ready(Interest::ERROR).await.err().unwrap_or_else(|| self.error())
    }

    /// Fails if there has been a reset, and wakes the task at one. For a socket that is not being read.
    pub(crate) fn poll_reset(&self, cx: &mut Context<'_>) -> io::Result<()> {
        // A reset closes both directions, and only it or this side can close the one that is written.
        while let Poll::Ready(mut readiness) = self.fd.poll_write_ready(cx)? {
            if readiness.ready().is_write_closed() {
                return Err(self.error());
            }
            readiness.clear_ready();
        }
        Ok(())
    }

    /// Whether the connection has been reset.
    pub(crate) fn is_broken(&self) -> bool {
        self.get_ref().peer_addr().is_err()
    }

    /// Runs `read` when there is something to read. A count under `full` means that nothing is
    /// left, which saves the call that would say so.
    pub(crate) fn poll_read_with(
        &self,
        cx: &mut Context<'_>,
        full: usize,
        mut read: impl FnMut(BorrowedFd<'_>) -> rustix::io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_turn(cx));
        loop {
            let mut readiness = ready!(self.fd.poll_read_ready(cx))?;
            match read(self.as_fd()) {
                Err(Errno::AGAIN) => readiness.clear_ready(),
                Ok(count) if (1..full).contains(&count) && !self.has_had_urgent_data() => {
                    readiness.clear_ready();
                    return Poll::Ready(Ok(count));
                }
                result => {
                    if matches!(result, Ok(1..)) {
                        self.note_backlog();
                    }
                    return Poll::Ready(Ok(result?));
                }
            }
        }
    }

    /// Call it after a read that may have left more. The next one yields if the pod's time slice is over.
    ///
    /// So each direction of a connection moves something in each turn, and a small message costs no look at the clock.
    pub(crate) fn note_backlog(&self) {
        self.must_yield.set(is_slice_over());
    }

    pub(crate) fn poll_turn(&self, cx: &mut Context<'_>) -> Poll<()> {
        if self.must_yield.replace(false) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(())
    }

    /// Runs `write` at once, since there is nearly always room, and waits only if there is none.
    pub(crate) fn poll_write_with(
        &self,
        cx: &mut Context<'_>,
        mut write: impl FnMut(BorrowedFd<'_>) -> rustix::io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        loop {
            match write(self.as_fd()) {
                Err(Errno::AGAIN) => ready!(self.fd.poll_write_ready(cx))?.clear_ready(),
                result => return Poll::Ready(Ok(result?)),
            }
        }
    }

    #[inline(always)]
    pub(crate) fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        out: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_read_with(cx, out.len(), |fd| Ok(net::recv(fd, &mut *out, RecvFlags::empty())?.0))
    }

    pub(crate) fn recv_now(&self, out: &mut [u8]) -> io::Result<usize> {
        Ok(net::recv(self, out, RecvFlags::empty())?.0)
    }

    /// Whether the peer has sent TCP urgent data, at which a read stops short.
    pub(crate) fn has_had_urgent_data(&self) -> bool {
        // A closed socket counts as having some too, which costs one more read.
        self.fd.try_io(Interest::PRIORITY, |_| Ok(())).is_ok()
    }

    fn error(&self) -> io::Error {
        let pending = self.get_ref().take_error().unwrap_or_else(Some);
        pending.unwrap_or(io::ErrorKind::ConnectionReset.into())
    }
}

impl AsFd for TcpSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Writes without raising SIGPIPE.
pub(crate) fn send(fd: BorrowedFd<'_>, parts: &[IoSlice<'_>]) -> rustix::io::Result<usize> {
    match parts {
        [only] => net::send(fd, only, SendFlags::NOSIGNAL),
        _ => net::sendmsg(fd, parts, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL),
    }
}
