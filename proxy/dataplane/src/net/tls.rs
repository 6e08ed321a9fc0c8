//! Moves a TLS [`Session`]'s bytes to and from its TCP socket.
//!
//! tokio-rustls is not used. It reports bytes as written while they are still in its buffer, so every
//! write would need a flush, and it has no way to send the agents' control frames from outside a write.
//!
//! A send may have to read, and a read may have to send. So one task must poll both directions.

use std::{
    cell::RefCell,
    future::poll_fn,
    io,
    io::{IoSlice, Write},
    net::Shutdown,
    os::fd::{AsFd, BorrowedFd},
    sync::LazyLock,
    task::{Context, Poll, ready},
    time::{Duration, SystemTime},
};

use rustix::io::Errno;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use super::{
    frame::MAX_BYTES_AT_ONCE,
    session::{Phase, Session},
    tcp::{TcpSocket, send},
};
use crate::scheduler::scheduled;

/// How long a connection may take to close in good order, once its socket has been dropped.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(60);
/// So little is sent at once, whatever the congestion window, and is answered by no window update.
const SENT_AT_ONCE_BYTES: u64 = 8 << 10;

/// The most of the application's bytes in one TLS record.
const RECORD_BYTES: usize = 16 << 10;
const MIN_READ_BYTES: usize = 64 << 10;

/// Has a task for each connection that is closing in the background.
pub(crate) static CLOSING: LazyLock<TaskTracker> = LazyLock::new(TaskTracker::new);

thread_local! {
    /// A worker's one buffer for encrypted bytes.
    static WIRE: RefCell<Box<[u8]>> = RefCell::new(vec![0; MAX_BYTES_AT_ONCE].into());
}

impl Session {
    /// Ready once no handshake is under way or due, and all that was written has left.
    pub(crate) fn poll_open(
        &mut self,
        cx: &mut Context<'_>,
        tcp: &TcpSocket,
    ) -> Poll<io::Result<()>> {
        while matches!(self.phase, Phase::Handshaking | Phase::Closing) {
            ready!(self.poll_decrypt(cx, tcp, &mut []));
        }
        self.check()?;
        self.poll_flush(cx, tcp)
    }

    /// The value of the receiving agent's status frame, which must come before anything else.
    pub(crate) fn poll_status(
        &mut self,
        cx: &mut Context<'_>,
        tcp: &TcpSocket,
    ) -> Poll<io::Result<u8>> {
        while self.stream.status.is_none() && !self.stream.is_readable() {
            self.check()?;
            ready!(self.poll_decrypt(cx, tcp, &mut []));
        }
        Poll::Ready(Ok(self.stream.status.ok_or(io::ErrorKind::InvalidData)?))
    }

    /// Ready once there are bytes to read, or there will be no more.
    pub(crate) fn poll_readable(&mut self, cx: &mut Context<'_>, tcp: &TcpSocket) -> Poll<()> {
        while !self.stream.is_readable() && !matches!(self.phase, Phase::Failed(_)) {
            ready!(self.poll_decrypt(cx, tcp, &mut []));
        }
        Poll::Ready(())
    }

    pub(crate) fn poll_recv(
        &mut self,
        cx: &mut Context<'_>,
        tcp: &TcpSocket,
        out: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        ready!(tcp.poll_turn(cx));
        let mut count = self.stream.read(out);
        if count == out.len() {
            tcp.note_backlog();
        }
        while count == 0 && !self.stream.state.has_peer_ended {
            self.check()?;
            count = match ready!(self.poll_decrypt(cx, tcp, out)) {
                0 => self.stream.read(out),
                count => count,
            };
        }
        self.acknowledge(count);
        // A failure shows in a later read, after the bytes that came before it.
        let _ = self.poll_flush(cx, tcp);
        Poll::Ready(Ok(count))
    }

    /// Reads what has arrived, whether or not the runtime has heard of it.
    pub(crate) fn recv_now(&mut self, tcp: &TcpSocket, out: &mut [u8]) -> io::Result<usize> {
        let mut count = self.stream.read(out);
        while count == 0 && !self.stream.state.has_peer_ended {
            self.check()?;
            if !self.wants_read() {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            WIRE.with_borrow_mut(|wire| {
                let received = tcp.recv_now(wire)?;
                io::Result::Ok(self.take_received(tcp, &wire[..received], &mut []))
            })?;
            count = self.stream.read(out);
        }
        self.acknowledge(count);
        Ok(count)
    }

    /// Reads ahead of the application, so that the peer's control frames and handshakes are heard.
    pub(crate) fn read_ahead(&mut self, cx: &mut Context<'_>, tcp: &TcpSocket) {
        while self.poll_read_ahead(cx, tcp).is_ready() {}
    }

    /// Bytes count as written only once they have left, so no write needs a flush. After `Pending`,
    /// the next call must start with the same bytes.
    pub(crate) fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        tcp: &TcpSocket,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.stream.state.unreported == 0 {
            self.check_expiry(SystemTime::now());
            while !self.can_send() {
                self.check_writable()?;
                self.is_send_waiting = true;
                ready!(self.poll_read_ahead(cx, tcp));
            }
            self.encrypt(parts)?;
        }
        ready!(self.poll_flush(cx, tcp))?;
        Poll::Ready(Ok(std::mem::take(&mut self.stream.state.unreported) as usize))
    }

    /// Writes what fits. The rest goes when the socket is next polled.
    pub(crate) fn flush_now(&mut self, tcp: &TcpSocket) {
        while self.wants_write() && self.write(&mut Writer(tcp.as_fd())).is_ok() {}
    }

    /// Ends the stream, for a socket that is being dropped. What cannot be done at once is left to a task.
    pub(crate) fn close(mut self, tcp: &TcpSocket) {
        self.end();
        self.resume();
        self.flush_now(tcp);
        // A frame that reached a closed socket would reset it, and what it had still to send would be lost.
        let may_be_reset = self.can_renew && self.stream.state.in_flight > SENT_AT_ONCE_BYTES;
        let is_done = match self.phase {
            Phase::Open => !self.wants_write() && !may_be_reset,
            Phase::Disconnected | Phase::Failed(_) => true,
            Phase::Handshaking | Phase::Closing | Phase::Paused => false,
        };
        if is_done || tokio::runtime::Handle::try_current().is_err() {
            return;
        }
        let Ok(tcp) = tcp.get_ref().try_clone().and_then(TcpSocket::new) else { return };
        let finish = async move {
            poll_fn(|cx| self.poll_open(cx, &tcp)).await?;
            tcp.get_ref().shutdown(Shutdown::Write)?;
            while poll_fn(|cx| WIRE.with_borrow_mut(|wire| tcp.poll_recv(cx, wire))).await? > 0 {}
            io::Result::Ok(())
        };
        CLOSING.spawn_local(scheduled(timeout(CLOSE_TIMEOUT, finish)));
    }

    fn poll_read_ahead(&mut self, cx: &mut Context<'_>, tcp: &TcpSocket) -> Poll<()> {
        ready!(self.poll_decrypt(cx, tcp, &mut []));
        // The task may have tried to read already, and the socket will not wake it for these bytes again.
        cx.waker().wake_by_ref();
        Poll::Ready(())
    }

    /// Ready once something has been read, or the connection has ended. It counts what it put in `out`.
    fn poll_decrypt(
        &mut self,
        cx: &mut Context<'_>,
        tcp: &TcpSocket,
        out: &mut [u8],
    ) -> Poll<usize> {
        // A failure shows in the read.
        let _ = self.poll_flush(cx, tcp);
        if !self.wants_read() {
            return Poll::Pending;
        }
        let had_urgent = self.stream.has_urgent();
        let count = ready!(WIRE.with_borrow_mut(|wire| {
            // What does not fit into `out` costs one more copy, and rustls may hold most of a record already.
            let room = out.len().saturating_sub(RECORD_BYTES).clamp(MIN_READ_BYTES, wire.len());
            tcp.poll_recv(cx, &mut wire[..room]).map(|received| match received {
                Ok(received) => self.take_received(tcp, &wire[..received], out),
                Err(error) => {
                    self.fail(error);
                    0
                }
            })
        }));
        // The relay looks for urgent data before it reads, so that too needs another poll.
        if std::mem::take(&mut self.is_send_waiting) || self.stream.has_urgent() != had_urgent {
            cx.waker().wake_by_ref();
        }
        Poll::Ready(count)
    }

    fn take_received(&mut self, tcp: &TcpSocket, wire: &[u8], out: &mut [u8]) -> usize {
        if wire.is_empty() {
            self.disconnect();
            // A peer that is closing in the background waits for this.
            if matches!(self.phase, Phase::Disconnected) {
                let _ = tcp.get_ref().shutdown(Shutdown::Write);
            }
            return 0;
        }
        self.check_expiry(SystemTime::now());
        self.decrypt(wire, out)
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>, tcp: &TcpSocket) -> Poll<io::Result<()>> {
        while self.wants_write() {
            ready!(tcp.poll_write_with(cx, |fd| {
                let written = self.write(&mut Writer(fd));
                written.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
            }))?;
        }
        Poll::Ready(Ok(()))
    }
}

struct Writer<'a>(BorrowedFd<'a>);

impl Write for Writer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        Ok(send(self.0, parts)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
