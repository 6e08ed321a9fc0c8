//! A socket as h2 takes it, with the few changes that make h2 part of a proxy.
//!
//! From what is read, it records the [`Peer`]'s settings and GOAWAY, holds back its pings, and escapes a
//! client's odd fields. Into what is written, it puts the other peer's settings, and those fields again.
//! A client's small frames wait here for as long as its [`Coalescer`] says.

use std::{
    cell::Cell,
    future::poll_fn,
    io,
    io::IoSlice,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{
    coalesce::Coalescer,
    escape::HeaderRewriter,
    frames::{
        ACK, CONTINUATION, END_HEADERS, GOAWAY, HEADERS, Head, MAX_PAYLOAD_BYTES, PING, Piece,
        SETTINGS, Splitter,
    },
    peer::{GoAway, Greeting, Peer},
    settings::Settings,
};
use crate::{
    clock::now,
    detect::PREFACE,
    net::socket::{SCRATCH, Socket},
    quota::charge::BufferCharge,
};

/// The most that is read from a client before h2 takes over: its first window of data, and as much again.
const MAX_READ_AHEAD: usize = 128 << 10;

pub(crate) struct Http2Io {
    pub(crate) socket: Socket,
    reader: Reader,
    writer: Writer,
}

struct Reader {
    peer: Rc<Peer>,
    splitter: Splitter,
    escaper: Option<HeaderRewriter>,
    is_server: bool,
    /// What is ready for h2.
    unread: BytesMut,
    /// The size of a server's header block that is not complete, which h2 holds.
    continued: usize,
    /// Counts `unread` and any unfinished header block, while they wait for more from the peer.
    charge: BufferCharge,
    /// Whether h2 has been made to wait since the splitter last paused.
    has_yielded: bool,
}

#[derive(Default)]
struct Writer {
    /// None while there is nothing to change, and writes go straight to the socket.
    splitter: Option<Splitter>,
    /// The other peer's settings, until they have been put into h2's first frame.
    settings: Option<Settings>,
    restorer: Option<HeaderRewriter>,
    /// Whether h2 has written nothing since it last flushed, and so is between two frames.
    is_flushed: bool,
    /// None for a server.
    coalescer: Option<Rc<Coalescer>>,
    unsent: BytesMut,
    charge: BufferCharge,
}

impl Http2Io {
    /// For a client, whose `first` bytes have been read.
    pub(crate) fn to_client(
        socket: Socket,
        peer: Rc<Peer>,
        coalescer: Rc<Coalescer>,
        first: &[u8],
    ) -> io::Result<Self> {
        let mut reader = Reader {
            peer,
            splitter: Splitter::new(&[HEADERS, CONTINUATION, SETTINGS, PING], PREFACE.len()),
            escaper: Some(HeaderRewriter::escaping()),
            is_server: false,
            unread: BytesMut::new(),
            continued: 0,
            charge: BufferCharge::default(),
            has_yielded: false,
        };
        reader.feed(first)?;
        let writer = Writer {
            splitter: Some(Splitter::new(&[SETTINGS], 0)),
            coalescer: Some(coalescer),
            ..Writer::default()
        };
        Ok(Self { socket, reader, writer })
    }

    /// For a server. If `restores`, the connection can take requests that have escaped fields.
    pub(crate) fn to_server(socket: Socket, peer: Rc<Peer>, restores: bool) -> Self {
        let reader = Reader {
            peer,
            splitter: Splitter::new(&[SETTINGS, PING, GOAWAY, CONTINUATION], 0),
            escaper: None,
            is_server: true,
            unread: BytesMut::new(),
            continued: 0,
            charge: BufferCharge::default(),
            has_yielded: false,
        };
        let kinds: &[u8] = if restores { &[SETTINGS, HEADERS, CONTINUATION] } else { &[SETTINGS] };
        let writer = Writer {
            splitter: Some(Splitter::new(kinds, PREFACE.len())),
            restorer: restores.then(HeaderRewriter::restoring),
            ..Writer::default()
        };
        Self { socket, reader, writer }
    }

    /// Says what the peer at the other end has set. This must come before h2 writes.
    pub(crate) fn pass_on(&mut self, settings: Settings) {
        self.writer.settings = Some(settings);
    }

    /// Reads what h2 will be given later, and returns if the connection ends.
    pub(crate) async fn read_ahead(&mut self) -> io::Result<()> {
        while self.reader.unread.len() < MAX_READ_AHEAD {
            if !poll_fn(|cx| self.poll_fill(cx)).await? {
                return Ok(());
            }
        }
        Err(self.socket.tcp.failed().await)
    }

    /// Makes more ready for h2. False means that the stream has ended.
    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<bool>> {
        if self.reader.splitter.is_paused() {
            // h2 reads all that it can before it hands over a request, and only then is a head counted.
            self.reader.has_yielded = !self.reader.has_yielded;
            if self.reader.has_yielded {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            return Poll::Ready(self.reader.feed(&[]).map(|()| true));
        }
        let Reader { unread, escaper, continued, charge, .. } = &mut self.reader;
        let unfinished = escaper.as_ref().map_or(*continued, HeaderRewriter::held_bytes);
        charge.try_resize(unread.capacity() + unfinished)?;
        SCRATCH.with_borrow_mut(|scratch| {
            let count = ready!(self.socket.poll_recv(cx, scratch))?;
            self.reader.feed(&scratch[..count])?;
            Poll::Ready(Ok(count > 0))
        })
    }

    fn poll_send_unsent(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Writer { unsent, charge, coalescer, .. } = &mut self.writer;
        while !unsent.is_empty() {
            let count = ready!(self.socket.poll_send(cx, unsent))?;
            unsent.advance(count);
            if unsent.is_empty() {
                (*unsent, *charge) = Default::default();
                coalescer.iter().for_each(|coalescer| coalescer.sent());
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl Reader {
    fn feed(&mut self, input: &[u8]) -> io::Result<()> {
        let Self { peer, splitter, escaper, is_server, unread, continued, .. } = self;
        unread.reserve(input.len());
        // A header block that is written out again can be thousands of times its size.
        let length = Cell::new(unread.len());
        let out = &mut |bytes: &[u8]| {
            unread.extend_from_slice(bytes);
            length.set(unread.len());
        };
        splitter.feed_until(
            input,
            || length.get() >= MAX_READ_AHEAD,
            |piece| {
                match (&piece, &mut *escaper) {
                    (
                        Piece::Frame(head @ Head { kind: HEADERS | CONTINUATION, .. }, payload),
                        Some(escaper),
                    ) => {
                        if !peer.has_sent_request.initialized() {
                            let _ = peer.has_sent_request.set(());
                        }
                        return escaper.push(*head, payload, out);
                    }
                    (_, Some(escaper)) => escaper.interrupt(out)?,
                    (_, None) => {}
                }
                match piece {
                    Piece::Bytes(bytes) => {
                        if *is_server && !peer.greeting.initialized() {
                            let _ = peer.greeting.set(Greeting::Other(bytes.into()));
                        }
                        out(bytes);
                    }
                    Piece::Frame(head, payload) if is_held(peer, head, payload) => {}
                    Piece::Frame(head, payload) => {
                        if head.kind == CONTINUATION {
                            let is_last = head.flags & END_HEADERS != 0;
                            *continued = if is_last { 0 } else { *continued + payload.len() };
                        }
                        record(peer, head, payload);
                        head.write(payload, out);
                    }
                }
                Ok(())
            },
        )
    }

    /// Gives h2 the pings that it may now answer, unless it is in the middle of another frame.
    fn release_pings(&mut self, cx: &Context<'_>) {
        if self.splitter.is_between_frames() {
            for payload in self.peer.take_released_pings(cx.waker()) {
                let head = Head { kind: PING, flags: 0, stream: 0 };
                head.write(&payload, &mut |bytes| self.unread.extend_from_slice(bytes));
            }
        }
    }
}

/// Holds a frame back if it is a well-formed ping, and says whether it did.
fn is_held(peer: &Peer, head: Head, payload: &[u8]) -> bool {
    let is_ping = head.kind == PING && head.flags & ACK == 0 && head.stream == 0;
    is_ping
        && peer.greeting.initialized()
        && payload.try_into().is_ok_and(|payload| peer.hold_ping(payload))
}

fn record(peer: &Peer, head: Head, payload: &[u8]) {
    match head.kind {
        SETTINGS if !peer.greeting.initialized() => {
            let _ = peer.greeting.set(Greeting::Settings(Settings::decode(payload)));
        }
        GOAWAY => *peer.goaway.borrow_mut() = GoAway::decode(payload),
        _ => {}
    }
}

impl Writer {
    /// Whether the next bytes have to be looked at.
    fn is_editing(&mut self, peer: &Peer) -> bool {
        let has_debug_data = peer.goaway_debug_data.borrow().is_some();
        if self.settings.is_none() && self.restorer.is_none() && !has_debug_data {
            self.splitter.take_if(|splitter| splitter.is_empty());
        } else if self.splitter.is_none() && self.is_flushed {
            self.splitter = Some(Splitter::new(&[GOAWAY], 0));
        }
        self.splitter.is_some()
    }

    fn feed(&mut self, input: &[u8], peer: &Peer) -> io::Result<()> {
        let Self { splitter: Some(splitter), settings, restorer, unsent, .. } = self else {
            self.unsent.extend_from_slice(input);
            return Ok(());
        };
        let out = &mut |bytes: &[u8]| unsent.extend_from_slice(bytes);
        splitter.feed(input, |piece| {
            match (piece, &mut *restorer) {
                (Piece::Bytes(bytes), _) => out(bytes),
                (Piece::Frame(head @ Head { kind: SETTINGS, .. }, own), _) => match settings.take()
                {
                    Some(settings) => head.write(&settings.amend(own), out),
                    None => head.write(own, out),
                },
                (Piece::Frame(head, payload), Some(restorer)) => {
                    restorer.push(head, payload, out)?
                }
                (Piece::Frame(head, goaway), None) => {
                    let mut payload =
                        [goaway, &peer.goaway_debug_data.take().unwrap_or_default()].concat();
                    payload.truncate(MAX_PAYLOAD_BYTES);
                    head.write(&payload, out);
                }
            }
            Ok(())
        })
    }
}

impl AsyncRead for Http2Io {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            self.reader.release_pings(cx);
            if !self.reader.unread.is_empty() || !ready!(self.poll_fill(cx))? {
                break;
            }
        }
        let unread = &mut self.reader.unread;
        let count = unread.len().min(out.remaining());
        out.put_slice(&unread[..count]);
        unread.advance(count);
        // An idle connection holds no buffer here.
        if unread.is_empty() {
            *unread = BytesMut::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Http2Io {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let count = parts.iter().map(|part| part.len()).sum();
        let Writer { coalescer, unsent, .. } = &self.writer;
        let is_coalesced =
            coalescer.as_ref().is_some_and(|coalescer| coalescer.takes(unsent.len() + count));
        if !is_coalesced {
            ready!(self.poll_send_unsent(cx))?;
        }
        let Self { socket, reader: Reader { peer, .. }, writer } = &mut *self;
        let is_editing = writer.is_editing(peer);
        writer.is_flushed = false;
        if !is_editing && !is_coalesced {
            return socket.poll_send_vectored(cx, parts);
        }
        parts.iter().try_for_each(|part| writer.feed(part, peer))?;
        writer.charge.resize(writer.unsent.capacity());
        Poll::Ready(Ok(count))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer.is_flushed = true;
        let Writer { coalescer, unsent, .. } = &self.writer;
        // This claims to have flushed, so that h2 goes on writing. The coalescer wakes the task, and h2 flushes again.
        if coalescer
            .as_ref()
            .is_some_and(|coalescer| coalescer.holds(unsent.len(), cx.waker(), now()))
        {
            return Poll::Ready(Ok(()));
        }
        self.poll_send_unsent(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send_unsent(cx))?;
        self.socket.disarm_reset();
        self.socket.shutdown_write();
        Poll::Ready(Ok(()))
    }
}
