//! Moves a TLS [`Session`]'s bytes to and from its TCP socket.
//!
//! tokio-rustls is not used. It reports bytes as written while they are still in its buffer, so every
//! write would need a flush, and it has no way to send the agents' control frames from outside a write.

use std::{
    cell::RefCell,
    future::poll_fn,
    io,
    io::{IoSlice, Write},
    os::fd::{AsFd, BorrowedFd},
    task::{Context, Poll, ready},
    time::Duration,
};

use rustix::io::Errno;
use tokio::{sync::oneshot, time::sleep};

use super::{
    frame::Session,
    tcp::{TcpSocket, send},
};

/// How long close_notify may wait for room in the socket, once the session has been dropped.
const CLOSE_NOTIFY_TIMEOUT: Duration = Duration::from_secs(60);

thread_local! {
    /// A worker's one buffer for encrypted bytes.
    static WIRE: RefCell<Box<[u8]>> = RefCell::new(vec![0; 64 << 10].into());
}

impl Session {
    pub(crate) fn poll_handshake(
        &mut self,
        cx: &mut Context<'_>,
        tcp: &TcpSocket,
    ) -> Poll<io::Result<()>> {
        loop {
            ready!(self.poll_flush(cx, tcp))?;
            if !self.rustls.is_handshaking() {
                return Poll::Ready(Ok(()));
            }
            ready!(self.poll_decrypt(cx, tcp, &mut []))?;
            if self.peer.end {
                return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
            }
        }
    }

    /// The value of the receiving agent's status frame, which must come before anything else.
    pub(crate) fn poll_status(
        &mut self,
        cx: &mut Context<'_>,
        tcp: &TcpSocket,
    ) -> Poll<io::Result<u8>> {
        while self.peer.status.is_none() && self.unread.is_empty() && !self.peer.end {
            ready!(self.poll_decrypt(cx, tcp, &mut []))?;
        }
        Poll::Ready(Ok(self.peer.status.ok_or(io::ErrorKind::InvalidData)?))
    }

    /// Ready once there are bytes to read, or there will be no more.
    pub(crate) fn poll_readable(
        &mut self,
        cx: &mut Context<'_>,
        tcp: &TcpSocket,
    ) -> Poll<io::Result<()>> {
        while self.unread.is_empty() && !self.peer.end {
            ready!(self.poll_decrypt(cx, tcp, &mut []))?;
        }
        Poll::Ready(Ok(()))
    }

    pub(crate) fn poll_recv(
        &mut self,
        cx: &mut Context<'_>,
        tcp: &TcpSocket,
        out: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let had_urgent = self.peer.urgent.is_some();
        let mut count = self.read(out);
        while count == 0 && !self.peer.end {
            count = ready!(self.poll_decrypt(cx, tcp, out))?;
            // The relay looks for urgent data before it reads, so it must be polled again.
            if self.peer.urgent.is_some() && !had_urgent {
                cx.waker().wake_by_ref();
            }
        }
        Poll::Ready(Ok(count))
    }

    /// Reads what has arrived, whether or not the runtime has heard of it.
    pub(crate) fn recv_now(&mut self, tcp: &TcpSocket, out: &mut [u8]) -> io::Result<usize> {
        let mut count = self.read(out);
        while count == 0 && !self.peer.end {
            count = WIRE.with_borrow_mut(|wire| {
                let received = tcp.recv_now(wire)?;
                self.decrypt_received(&wire[..received], out)
            })?;
        }
        Ok(count)
    }

    /// Bytes count as written only once they have left, so no write needs a flush. After `Pending`,
    /// the next call must start with the same bytes.
    pub(crate) fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        tcp: &TcpSocket,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.unflushed == 0 {
            self.encrypt(parts)?;
        }
        ready!(self.poll_flush(cx, tcp))?;
        Poll::Ready(Ok(std::mem::take(&mut self.unflushed)))
    }

    /// Sends close_notify, without which the peer takes the stream to have been cut.
    pub(crate) fn shutdown(&mut self, tcp: &TcpSocket) {
        if self.has_sent_close {
            return;
        }
        self.has_sent_close = true;
        self.rustls.send_close_notify();
        let flushed = self.flush_now(tcp);
        if flushed.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            self.flush_in_background(tcp);
        }
    }

    pub(crate) fn flush_now(&mut self, tcp: &TcpSocket) -> io::Result<()> {
        while self.rustls.wants_write() {
            self.rustls.write_tls(&mut Writer(tcp.as_fd()))?;
        }
        Ok(())
    }

    /// Leaves what did not fit to a task with a copy of the socket, since the caller cannot wait.
    fn flush_in_background(&mut self, tcp: &TcpSocket) {
        if tokio::runtime::Handle::try_current().is_err() {
            return;
        }
        let Ok(copy) = tcp.get_ref().try_clone().and_then(TcpSocket::new) else { return };
        let mut rest = Vec::new();
        while self.rustls.write_tls(&mut rest).is_ok_and(|count| count > 0) {}
        let (on_drop, dropped) = oneshot::channel();
        self.on_drop = Some(on_drop);
        tokio::task::spawn_local(async move {
            let mut rest = &rest[..];
            let flush = poll_fn(|cx| {
                while !rest.is_empty() {
                    let count =
                        ready!(copy.poll_write_with(cx, |fd| send(fd, &[IoSlice::new(rest)])))?;
                    rest = &rest[count..];
                }
                Poll::Ready(io::Result::Ok(()))
            });
            let abandoned = async {
                let _ = dropped.await;
                sleep(CLOSE_NOTIFY_TIMEOUT).await;
            };
            tokio::select! { _ = flush => {}, () = abandoned => {} }
        });
    }

    fn poll_decrypt(
        &mut self,
        cx: &mut Context<'_>,
        tcp: &TcpSocket,
        out: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        WIRE.with_borrow_mut(|wire| {
            let received = ready!(tcp.poll_recv(cx, wire))?;
            Poll::Ready(self.decrypt_received(&wire[..received], out))
        })
    }

    fn decrypt_received(&mut self, wire: &[u8], out: &mut [u8]) -> io::Result<usize> {
        // An end of the TCP stream with no close_notify is a cut, and must not look like an orderly end.
        if wire.is_empty() {
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        self.decrypt(wire, out)
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>, tcp: &TcpSocket) -> Poll<io::Result<()>> {
        while self.rustls.wants_write() {
            ready!(tcp.poll_write_with(cx, |fd| {
                let written = self.rustls.write_tls(&mut Writer(fd));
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
