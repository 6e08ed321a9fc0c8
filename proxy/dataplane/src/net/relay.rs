//! Copies bytes both ways. An idle connection holds no buffer, and bulk data stays in the kernel.
//!
//! It carries plain TCP, inbound mTLS connections, and HTTP/1 connections that have stopped being
//! ordinary HTTP.

use std::{
    cell::RefCell,
    future::poll_fn,
    io,
    os::fd::OwnedFd,
    task::{Context, Poll, Waker, ready},
};

use bytes::{Buf, Bytes};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};

use super::{
    frame::MAX_BYTES_AT_ONCE,
    socket::{SCRATCH, SCRATCH_BYTES, Socket},
};
use crate::quota::charge::{PipeCharge, counted_copy, has_spare_memory};

/// A read that fills the buffer starts splicing. A splice that moves less than this ends it: copying so little is cheaper.
const BULK_BYTES: usize = 4 << 10;
const PIPE_BYTES: usize = 256 << 10;
/// The most empty pipes that a worker keeps.
const SPARE_PIPES: usize = 8;

thread_local! {
    /// A worker's buffer for bulk data that cannot be spliced, such as all that has mTLS.
    static LARGE_SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; MAX_BYTES_AT_ONCE].into());
    static PIPES: RefCell<Vec<[OwnedFd; 2]>> = const { RefCell::new(Vec::new()) };
}

/// What a relay sees of the two sides.
pub(crate) enum RelayEvent<'a> {
    /// This many of the client's bytes have been passed on.
    ClientSent(u64),
    /// The client's stream has ended. This is repeated until the relay ends.
    ClientEnded,
    /// These bytes of the server's have been copied. Those that are spliced are never seen.
    ServerSent(&'a [u8]),
    /// This many of the server's bytes have been passed on, either way.
    ServerCarried(u64),
    /// The server's stream has ended or failed, and the client's had not.
    ServerEndedFirst,
}

/// Relays until both sides have ended. After an error, dropping the sockets resets them.
pub(crate) async fn relay(
    (client, up): (&Socket, &mut HalfDuplex),
    (server, down): (&Socket, &mut HalfDuplex),
    mut observe: impl FnMut(RelayEvent<'_>),
) -> io::Result<()> {
    // Moves what it can both ways. It is ready once `ends` of the two directions have ended, and then
    // says whether the client's has.
    let mut turn = |cx: &mut Context<'_>, ends: usize| {
        let remaining = up.remaining;
        let sent = up.poll(cx, client, server, |_| {});
        if up.remaining != remaining {
            observe(RelayEvent::ClientSent(remaining - up.remaining));
        }
        // A server that refuses the rest of an upload has often said why first.
        if matches!(sent, Poll::Ready(Err(_))) {
            down.flush_after_reset(server, client);
        }
        let sent = sent?.is_ready();
        let remaining = down.remaining;
        let received =
            down.poll(cx, server, client, |bytes| observe(RelayEvent::ServerSent(bytes)));
        if down.remaining != remaining {
            observe(RelayEvent::ServerCarried(remaining - down.remaining));
        }
        if sent {
            observe(RelayEvent::ClientEnded);
        } else if received.is_ready() {
            observe(RelayEvent::ServerEndedFirst);
        }
        if matches!(received, Poll::Ready(Err(_))) {
            up.flush_after_reset(client, server);
        }
        match usize::from(sent) + usize::from(received?.is_ready()) >= ends {
            true => Poll::Ready(io::Result::Ok(sent)),
            false => Poll::Pending,
        }
    };
    let relayed = async {
        let client_ended = poll_fn(|cx| turn(cx, 1)).await?;
        // Nothing reads the side that has ended, so its reset or disappearance has to be watched for.
        tokio::select! {
            biased;
            both = poll_fn(|cx| turn(cx, 2)) => both.map(drop),
            error = async { Box::pin(if client_ended { client } else { server }.failed()).await } => Err(error),
        }
    };
    let result = relayed.await;
    // A stream that did end is delivered whole, even if its sender has vanished since.
    for (flow, to) in [(up, server), (down, client)] {
        if flow.ended {
            to.disarm_reset();
        }
    }
    result
}

/// One direction.
pub(crate) struct HalfDuplex {
    /// What was read, and has not fitted into the other socket yet.
    buffered: Buffered,
    /// How many more bytes it may read.
    remaining: u64,
    bulk: bool,
    ended: bool,
    /// Whether it ends at the sender's next byte, which is not passed on.
    pub(crate) is_sealed: bool,
}

enum Buffered {
    Nothing,
    Bytes(Bytes),
    Pipe(Pipe, usize),
}

impl HalfDuplex {
    /// For a whole stream, of which this has been read.
    pub(crate) fn new(read: Vec<u8>) -> Self {
        Self::resumed(read.into(), false)
    }

    /// For a stream that another agent has carried so far.
    pub(crate) fn resumed(pending: Bytes, ended: bool) -> Self {
        let buffered = if pending.is_empty() {
            Buffered::Nothing
        } else {
            Buffered::Bytes(counted_copy(&pending, 0))
        };
        Self { buffered, remaining: u64::MAX, bulk: false, ended, is_sealed: false }
    }

    /// What has been read and not yet written. It is still to be written afterwards.
    pub(crate) fn pending(&mut self) -> io::Result<Bytes> {
        let bytes = match &self.buffered {
            Buffered::Nothing => return Ok(Bytes::new()),
            Buffered::Bytes(bytes) => bytes.clone(),
            Buffered::Pipe(pipe, count) => {
                let mut bytes = vec![0; *count];
                // One read takes all that a pipe holds.
                rustix::io::read(&pipe.output, &mut bytes)?;
                counted_copy(&bytes, 0)
            }
        };
        self.buffered = Buffered::Bytes(bytes.clone());
        Ok(bytes)
    }

    /// For the next `count` bytes, which are many.
    pub(crate) fn limited(count: u64) -> Self {
        Self {
            buffered: Buffered::Nothing,
            remaining: count,
            bulk: true,
            ended: false,
            is_sealed: false,
        }
    }

    /// For a client that may only listen, or leave.
    pub(crate) fn sealed() -> Self {
        Self { is_sealed: true, ..Self::new(Vec::new()) }
    }

    pub(crate) fn unlimited(self) -> Self {
        Self { remaining: u64::MAX, ..self }
    }

    /// How many more bytes it may read.
    pub(crate) fn remaining(&self) -> u64 {
        self.remaining
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.ended
    }

    /// Moves what it can, showing `seen` each copied read. Ready at its limit, or once the end has
    /// been passed on.
    pub(crate) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        from: &Socket,
        to: &Socket,
        mut observe: impl FnMut(&[u8]),
    ) -> Poll<io::Result<()>> {
        if self.is_sealed && !self.ended {
            ready!(from.poll_readable(cx));
            self.ended = true;
            to.shutdown_write();
        }
        while !self.ended {
            if self.poll_flush(cx, to)?.is_pending() {
                from.read_ahead(cx);
                return Poll::Pending;
            }
            if self.remaining == 0 {
                break;
            }
            from.pass_urgent_data(to);
            let splices = self.bulk && from.can_splice() && to.peer().is_none();
            let count = match splices.then(Pipe::take).flatten() {
                Some(pipe) => match ready!(self.poll_splice(cx, from, pipe))? {
                    // `splice` also stops at urgent data, so only `recv` can say that this is the end.
                    0 => {
                        self.bulk = false;
                        continue;
                    }
                    count => count,
                },
                None => {
                    // What the other socket has no room for is kept, so a pod that is short of memory reads less.
                    let buffer =
                        if self.bulk && has_spare_memory() { &LARGE_SCRATCH } else { &SCRATCH };
                    ready!(buffer.with_borrow_mut(|scratch| self.poll_copy(
                        cx,
                        (from, to),
                        scratch,
                        &mut observe
                    )))?
                }
            };
            self.remaining -= count as u64;
            if count == 0 {
                self.ended = true;
                to.shutdown_write();
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Reads once and writes that. Zero means that the end is to be passed on.
    fn poll_copy(
        &mut self,
        cx: &mut Context<'_>,
        (from, to): (&Socket, &Socket),
        scratch: &mut [u8],
        mut observe: impl FnMut(&[u8]),
    ) -> Poll<io::Result<usize>> {
        let room = self.at_most(scratch.len());
        let mut count = ready!(from.poll_recv(cx, &mut scratch[..room]))?;
        if count == 0 {
            return Poll::Ready(Ok(0));
        }
        // A short exchange often ends with the bytes and the end both waiting.
        let next =
            (count < room && from.has_ended()).then(|| from.recv_now(&mut scratch[count..room]));
        count += next.as_ref().map_or(0, |next| *next.as_ref().unwrap_or(&0));
        let (bytes, is_last) = (&scratch[..count], matches!(next, Some(Ok(0))));
        let sent = if is_last { to.poll_send_last(cx, bytes) } else { to.poll_send(cx, bytes) };
        let rest = &bytes[if let Poll::Ready(sent) = sent? { sent } else { 0 }..];
        observe(bytes);
        if !rest.is_empty() {
            self.buffered = Buffered::Bytes(counted_copy(rest, 0));
        }
        self.bulk = count >= SCRATCH_BYTES;
        Poll::Ready(match next {
            Some(Err(error)) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
            _ if is_last && rest.is_empty() => {
                self.remaining -= count as u64;
                Ok(0)
            }
            _ => Ok(count),
        })
    }

    fn at_most(&self, count: usize) -> usize {
        self.remaining.min(count as u64) as usize
    }

    fn poll_splice(
        &mut self,
        cx: &mut Context<'_>,
        from: &Socket,
        pipe: Pipe,
    ) -> Poll<io::Result<usize>> {
        let moved = from.tcp.poll_read_with(cx, 0, |fd| {
            splice(fd, None, &pipe.input, None, self.at_most(PIPE_BYTES), SpliceFlags::NONBLOCK)
        });
        match moved {
            Poll::Ready(Ok(count @ 1..)) => {
                self.bulk = count >= BULK_BYTES;
                self.buffered = Buffered::Pipe(pipe, count);
            }
            _ => pipe.give_back(),
        }
        moved
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>, to: &Socket) -> Poll<io::Result<()>> {
        match &mut self.buffered {
            Buffered::Nothing => return Poll::Ready(Ok(())),
            Buffered::Bytes(bytes) => {
                while !bytes.is_empty() {
                    bytes.advance(ready!(to.poll_send(cx, bytes))?);
                }
            }
            Buffered::Pipe(pipe, count) => {
                while *count > 0 {
                    let flags = SpliceFlags::NONBLOCK;
                    *count -= ready!(to.tcp.poll_write_with(cx, |fd| splice(
                        &pipe.output,
                        None,
                        fd,
                        None,
                        *count,
                        flags
                    )))?;
                }
            }
        }
        if let Buffered::Pipe(pipe, _) = std::mem::replace(&mut self.buffered, Buffered::Nothing) {
            pipe.give_back();
        }
        Poll::Ready(Ok(()))
    }

    /// Passes on what arrived ahead of a reset, as far as it fits: it is often the reason.
    pub(crate) fn flush_after_reset(&mut self, from: &Socket, to: &Socket) {
        let cx = &mut Context::from_waker(Waker::noop());
        if !self.is_sealed && matches!(self.poll_flush(cx, to), Poll::Ready(Ok(()))) {
            SCRATCH.with_borrow_mut(|scratch| {
                while let Ok(count @ 1..) = from.recv_now(scratch)
                    && matches!(to.poll_send(cx, &scratch[..count]), Poll::Ready(Ok(n)) if n == count)
                {}
            });
        }
    }
}

struct Pipe {
    output: OwnedFd,
    input: OwnedFd,
    _charge: PipeCharge,
}

impl Pipe {
    /// An empty pipe, unless the pod has too many or descriptors have run out.
    fn take() -> Option<Self> {
        let _charge = PipeCharge::new()?;
        let [output, input] = PIPES.with_borrow_mut(Vec::pop).or_else(|| {
            let (output, input) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
            // A smaller pipe works too.
            let _ = fcntl_setpipe_size(&input, PIPE_BYTES);
            Some([output, input])
        })?;
        Some(Self { output, input, _charge })
    }

    fn give_back(self) {
        PIPES.with_borrow_mut(|spare| {
            if spare.len() < SPARE_PIPES {
                spare.push([self.output, self.input]);
            }
        });
    }
}
