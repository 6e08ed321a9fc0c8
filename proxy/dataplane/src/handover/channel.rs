//! The Unix stream that one connection moves over.
//!
//! ```text
//! stopping agent                      successor
//!   its proof                   ──▶
//!                               ◀──   its proof
//!   length, sockets, message    ──▶
//!                               ◀──   one byte
//! ```
//!
//! That last byte decides who has the connection. The successor touches no socket until it has written the
//! byte. A sender that stops waiting first shuts its own reading down, after which that write fails. So
//! whichever side dies or freezes, at whatever point, the two never both use the connection.

use std::{
    io,
    io::{IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{BorrowedFd, OwnedFd},
    time::Duration,
};

use prost::Message;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown, recv, recvmsg, send, sendmsg, shutdown,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::UnixStream,
    time::timeout,
};

use super::{
    key::{PROOF_BYTES, Proofs},
    message::Moved,
};

/// How long either side waits for the other's answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
/// The most sockets that one connection has.
const MAX_SOCKETS: usize = 2;
/// More than any connection has pending.
const MAX_MESSAGE_BYTES: u32 = 64 << 20;

/// A stream whose other end has proved to be the other agent.
pub(crate) struct Channel(UnixStream);

impl Channel {
    /// Connects to the successor, in the calling thread's network namespace.
    pub(crate) async fn connect(proofs: &Proofs) -> io::Result<Self> {
        let mut channel = Self(UnixStream::connect(format!("\0{}", proofs.name)).await?);
        channel.0.write_all(&proofs.of_sender).await?;
        channel.expect(&proofs.of_successor).await?;
        Ok(channel)
    }

    /// The successor's side of [`Self::connect`].
    pub(crate) async fn accept(stream: UnixStream, proofs: &Proofs) -> io::Result<Self> {
        let mut channel = Self(stream);
        channel.expect(&proofs.of_sender).await?;
        channel.0.write_all(&proofs.of_successor).await?;
        Ok(channel)
    }

    /// After `Ok` the connection is the successor's. After an error it is still the caller's.
    pub(crate) async fn send(
        mut self,
        moved: &Moved,
        sockets: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        let offer = async {
            let message = moved.encode_to_vec();
            self.send_sockets(message.len() as u32, sockets).await?;
            self.0.write_all(&message).await?;
            self.0.read_u8().await
        };
        let Err(error) = timeout(ANSWER_TIMEOUT, offer).await.unwrap_or_else(|e| Err(e.into()))
        else {
            return Ok(());
        };
        // It cannot fail on a connected Unix socket.
        let _ = shutdown(&self.0, Shutdown::Read);
        match recv(&self.0, &mut [0], RecvFlags::DONTWAIT) {
            Ok((1, _)) => Ok(()),
            _ => Err(error),
        }
    }

    /// The connection that is offered. It must be left alone until [`Self::confirm`] has succeeded.
    pub(crate) async fn receive(&mut self) -> io::Result<(Moved, Vec<OwnedFd>)> {
        let (length, sockets) = self.receive_sockets().await?;
        if length > MAX_MESSAGE_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut message = vec![0; length as usize];
        self.0.read_exact(&mut message).await?;
        Ok((Moved::decode(bytes::Bytes::from(message))?, sockets))
    }

    /// Takes the connection. After an error, the sender has kept it or has gone.
    pub(crate) fn confirm(self) -> io::Result<()> {
        send(&self.0, &[1], SendFlags::NOSIGNAL)?;
        Ok(())
    }

    pub(crate) fn into_stream(self) -> UnixStream {
        self.0
    }

    async fn expect(&mut self, proof: &[u8; PROOF_BYTES]) -> io::Result<()> {
        let mut given = [0; PROOF_BYTES];
        timeout(ANSWER_TIMEOUT, self.0.read_exact(&mut given)).await??;
        match subtle::ConstantTimeEq::ct_eq(&given[..], proof).into() {
            true => Ok(()),
            false => Err(io::Error::new(io::ErrorKind::PermissionDenied, "it is not an agent")),
        }
    }

    /// A Unix socket keeps a write of four bytes whole, and so does a read.
    async fn send_sockets(&self, length: u32, sockets: &[BorrowedFd<'_>]) -> io::Result<usize> {
        let write = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_SOCKETS))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(sockets));
            let length = length.to_be_bytes();
            Ok(sendmsg(&self.0, &[IoSlice::new(&length)], &mut control, SendFlags::NOSIGNAL)?)
        };
        self.0.async_io(Interest::WRITABLE, write).await
    }

    async fn receive_sockets(&self) -> io::Result<(u32, Vec<OwnedFd>)> {
        let read = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_SOCKETS))];
            let (mut control, mut length) = (RecvAncillaryBuffer::new(&mut space), [0; 4]);
            let parts = &mut [IoSliceMut::new(&mut length)];
            if recvmsg(&self.0, parts, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes < 4 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            let sockets = control.drain().filter_map(|message| match message {
                RecvAncillaryMessage::ScmRights(sockets) => Some(sockets),
                _ => None,
            });
            Ok((u32::from_be_bytes(length), sockets.flatten().collect()))
        };
        self.0.async_io(Interest::READABLE, read).await
    }
}
