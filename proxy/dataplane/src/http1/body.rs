//! Moves one message from a socket to another, and stops where it ends.
//!
//! It changes no byte. [`super::framing`] says where the end is, and [`super::exchange`] runs one of
//! these in each direction.

use std::{
    io,
    task::{Context, Poll, ready},
};

use super::framing::Framing;
use crate::{
    net::{
        relay::HalfDuplex,
        socket::{SCRATCH_BYTES, Socket},
    },
    quota::charge::BufferCharge,
};

/// The most of a request that is kept, so that it can be sent again.
pub(crate) const MAX_REPLAY_BYTES: usize = 64 << 10;

/// What has been read from one side, and how far it has been passed on.
pub(crate) struct Transfer {
    pub(crate) bytes: Vec<u8>,
    charge: BufferCharge,
    framing: Framing,
    /// How many of `bytes` belong to the message.
    framed: usize,
    /// How many of those have been written.
    sent: usize,
    /// Whether `bytes` still starts with the message.
    is_replayable: bool,
    /// Whether anything has been read since the message was begun.
    has_read: bool,
    /// A long stretch of the body, which goes by without being looked at.
    spliced_body: Option<Box<HalfDuplex>>,
}

/// Why a transfer has stopped.
pub(crate) enum Stop {
    /// The whole message has been written.
    Complete,
    /// The sender ended its stream first, or the message has no end that can be known.
    Incomplete,
    ReadFailed(io::Error),
    WriteFailed(io::Error),
}

impl Transfer {
    pub(crate) fn new(bytes: Vec<u8>) -> Self {
        let mut charge = BufferCharge::default();
        charge.resize(bytes.capacity());
        Self {
            bytes,
            charge,
            framing: Framing::sized(0),
            framed: 0,
            sent: 0,
            is_replayable: true,
            has_read: false,
            spliced_body: None,
        }
    }

    /// Starts on the message at the front, for the first time or again.
    pub(crate) fn begin(&mut self, mut framing: Framing) {
        self.framed = framing.take(&self.bytes);
        self.framing = framing;
        self.sent = 0;
        self.has_read = false;
    }

    /// Reads once, onto the end of `bytes`.
    pub(crate) fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        from: &Socket,
    ) -> Poll<io::Result<usize>> {
        let count = ready!(from.poll_append(cx, &mut self.bytes))?;
        Poll::Ready(self.charge.try_resize(self.bytes.capacity()).map(|()| count))
    }

    pub(crate) fn can_replay(&self) -> bool {
        self.is_replayable
    }

    pub(crate) fn has_sent(&self) -> bool {
        self.sent > 0 || !self.is_replayable
    }

    /// Whether more has come from the sender than was there when the message was begun.
    pub(crate) fn has_read(&self) -> bool {
        self.has_read
    }

    /// A value that changes whenever more of the message has been read from its sender.
    pub(crate) fn progress(&self) -> (Framing, u64) {
        (self.framing, self.spliced_body.as_deref().map_or(0, HalfDuplex::remaining))
    }

    /// Whether anything has been read that follows the message.
    pub(crate) fn has_more(&self) -> bool {
        self.framed < self.bytes.len()
    }

    /// Whether the end of the message has been read.
    pub(crate) fn is_complete(&self) -> bool {
        self.framing.is_done() && self.spliced_body.is_none()
    }

    /// Whether the message has turned out to have no end that can be known.
    pub(crate) fn is_framing_lost(&self) -> bool {
        self.framing.is_lost()
    }

    /// The message at the front, if all of it has come and has been kept.
    pub(crate) fn whole_message(&self, mut framing: Framing) -> Option<&[u8]> {
        let length = self.is_replayable.then(|| framing.take(&self.bytes))?;
        framing.is_done().then(|| &self.bytes[..length])
    }

    /// Puts another head in place of the first `length` bytes, none of which have been written.
    pub(crate) fn replace_head(&mut self, length: usize, mut head: Vec<u8>) {
        if self.framed >= length {
            self.framed = self.framed - length + head.len();
        }
        head.extend_from_slice(&self.bytes[length..]);
        self.bytes = head;
        self.charge.resize(self.bytes.capacity());
    }

    /// Drops the first `length` bytes, whether or not they have been written.
    pub(crate) fn discard(&mut self, length: usize) {
        *self = Self::new(self.bytes[length..].to_vec());
    }

    /// Drops what has been written, and the memory that it took.
    pub(crate) fn end(&mut self) {
        self.discard(self.sent);
    }

    /// What is still to be written, for the TCP relay to go on with.
    pub(crate) fn take_unsent(&mut self) -> HalfDuplex {
        let flow = self.spliced_body.take().map(|flow| flow.unlimited());
        let flow = flow.unwrap_or_else(|| HalfDuplex::new(self.bytes[self.sent..].to_vec()));
        *self = Self::new(Vec::new());
        flow
    }

    pub(crate) fn poll(&mut self, cx: &mut Context<'_>, from: &Socket, to: &Socket) -> Poll<Stop> {
        loop {
            if let Some(spliced_body) = &mut self.spliced_body {
                match ready!(spliced_body.poll(cx, from, to, |_| self.has_read = true)) {
                    Ok(()) if spliced_body.has_ended() => return Poll::Ready(Stop::Incomplete),
                    Ok(()) => self.spliced_body = None,
                    Err(error) if to.tcp.is_broken() => {
                        return Poll::Ready(Stop::WriteFailed(error));
                    }
                    Err(error) => return Poll::Ready(Stop::ReadFailed(error)),
                }
            }
            while self.sent < self.framed {
                match to.poll_send(cx, &self.bytes[self.sent..self.framed]) {
                    Poll::Ready(Ok(count)) => self.sent += count,
                    Poll::Ready(Err(error)) => return Poll::Ready(Stop::WriteFailed(error)),
                    Poll::Pending => {
                        from.read_ahead(cx);
                        return Poll::Pending;
                    }
                }
            }
            if self.framing.is_done() {
                return Poll::Ready(Stop::Complete);
            }
            if self.framing.is_lost() {
                return Poll::Ready(Stop::Incomplete);
            }
            let opaque = self.framing.opaque();
            if !self.is_replayable
                || opaque.saturating_add(self.sent as u64) > MAX_REPLAY_BYTES as u64
            {
                (self.bytes, self.framed, self.sent, self.is_replayable) =
                    (Vec::new(), 0, 0, false);
                self.charge.resize(0);
                if opaque >= SCRATCH_BYTES as u64 {
                    self.framing.skip(opaque);
                    self.spliced_body = Some(HalfDuplex::limited(opaque).into());
                    continue;
                }
            }
            match ready!(self.poll_read(cx, from)) {
                Ok(0) => return Poll::Ready(Stop::Incomplete),
                Ok(_) => {
                    self.framed += self.framing.take(&self.bytes[self.framed..]);
                    self.has_read = true;
                }
                Err(error) => return Poll::Ready(Stop::ReadFailed(error)),
            }
        }
    }
}
