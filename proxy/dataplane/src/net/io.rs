//! A socket as h2 takes it.
//!
//! The rest of the data plane uses a socket's own methods. h2 needs tokio's `AsyncRead` and
//! `AsyncWrite`.

use std::{
    io,
    io::IoSlice,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::socket::{SCRATCH, Socket};

/// A socket, with the bytes that were read before it was handed over.
pub(crate) struct SocketIo {
    pub(crate) socket: Socket,
    pub(crate) unread: Vec<u8>,
}

impl AsyncRead for SocketIo {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            // A copy of what came costs less than zeroing all the room that there is.
            return SCRATCH.with_borrow_mut(|scratch| {
                let room = out.remaining().min(scratch.len());
                let count = ready!(self.socket.poll_recv(cx, &mut scratch[..room]))?;
                out.put_slice(&scratch[..count]);
                Poll::Ready(Ok(()))
            });
        }
        let count = self.unread.len().min(out.remaining());
        out.put_slice(&self.unread[..count]);
        self.unread = self.unread.split_off(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for SocketIo {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.socket.poll_send(cx, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.socket.poll_send_vectored(cx, parts)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket.disarm_reset();
        self.socket.shutdown_write();
        Poll::Ready(Ok(()))
    }
}
