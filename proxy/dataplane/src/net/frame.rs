//! The TLS session between two agents, and the frames that it carries. It does no I/O.
//!
//! Each frame starts with two bytes. Under 0x8000 they count the application's bytes that follow.
//! Otherwise the first is a [`ControlFrame`], and the second its value. An unknown one is skipped.

use std::{
    cell::Cell,
    io,
    io::{BufRead, IoSlice, Write},
    rc::Rc,
};

use tokio::sync::oneshot;

/// The most of the application's bytes in one frame.
const MAX_FRAME_BYTES: usize = 0x7fff;

/// What the agents tell each other.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(crate) enum ControlFrame {
    /// The receiver's first frame, which says what it has done with the connection.
    Status = 0x80,
    /// The receiver is about to stop, so the connection should take no new request.
    Leaving = 0x81,
    /// A byte of TCP urgent data.
    Urgent = 0x82,
}

/// One end of an mTLS connection.
pub(crate) struct Session {
    pub(crate) rustls: rustls::Connection,
    /// The application's bytes that have been decrypted and not yet read.
    pub(crate) unread: Vec<u8>,
    pub(crate) peer: PeerState,
    /// How many of the application's bytes have been encrypted, and not yet reported as written.
    pub(crate) unflushed: usize,
    /// Whether this side has sent close_notify.
    pub(crate) has_sent_close: bool,
    /// Whether it is to send close_notify when it is dropped. If not, the peer sees a reset.
    pub(crate) notifies_on_drop: bool,
    /// Tells a task that is still sending close_notify when the session is dropped.
    pub(crate) on_drop: Option<oneshot::Sender<()>>,
}

/// What has come from the peer, other than the application's bytes.
#[derive(Default)]
pub(crate) struct PeerState {
    pub(crate) status: Option<u8>,
    pub(crate) leaving: Rc<Cell<bool>>,
    pub(crate) urgent: Option<u8>,
    pub(crate) end: bool,
    /// Half of a frame's start.
    half: Option<u8>,
    /// What is left of a frame's bytes.
    left: usize,
}

impl Session {
    pub(crate) fn new(mut rustls: rustls::Connection) -> Self {
        // No more is written until the last write has left.
        rustls.set_buffer_limit(None);
        let (unread, peer) = Default::default();
        Self {
            rustls,
            unread,
            peer,
            unflushed: 0,
            has_sent_close: false,
            notifies_on_drop: false,
            on_drop: None,
        }
    }

    /// Takes bytes from the wire. The application's go into `out`, and are counted, or else are kept.
    pub(crate) fn decrypt(&mut self, mut wire: &[u8], out: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        while !wire.is_empty() && !self.peer.end {
            self.rustls.read_tls(&mut wire)?;
            let state = self.rustls.process_new_packets();
            let state = state.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
            let mut reader = self.rustls.reader();
            while let Ok(plain @ [_, ..]) = reader.fill_buf() {
                self.peer.unframe(plain, |bytes| {
                    let (now, later) = bytes.split_at(bytes.len().min(out.len() - filled));
                    out[filled..filled + now.len()].copy_from_slice(now);
                    filled += now.len();
                    self.unread.extend_from_slice(later);
                });
                let count = plain.len();
                reader.consume(count);
            }
            self.peer.end = state.peer_has_closed();
        }
        Ok(filled)
    }

    /// Moves what has been kept into `out`, and counts it.
    pub(crate) fn read(&mut self, out: &mut [u8]) -> usize {
        let count = self.unread.len().min(out.len());
        if count > 0 {
            out[..count].copy_from_slice(&self.unread[..count]);
            self.unread = self.unread.split_off(count);
        }
        count
    }

    /// Encrypts the start of `parts` as one frame.
    pub(crate) fn encrypt(&mut self, parts: &[IoSlice<'_>]) -> io::Result<()> {
        let mut frame = Vec::with_capacity(
            2 + parts.iter().map(|p| p.len()).sum::<usize>().min(MAX_FRAME_BYTES),
        );
        frame.extend([0, 0]);
        for part in parts {
            frame.extend_from_slice(&part[..part.len().min(2 + MAX_FRAME_BYTES - frame.len())]);
        }
        self.unflushed = frame.len() - 2;
        frame[..2].copy_from_slice(&(self.unflushed as u16).to_be_bytes());
        self.rustls.writer().write_all(&frame)
    }

    pub(crate) fn queue_control(&mut self, frame: ControlFrame, value: u8) {
        if !self.has_sent_close {
            // With no buffer limit, this cannot fail.
            let _ = self.rustls.writer().write_all(&[frame as u8, value]);
        }
    }
}

impl PeerState {
    fn unframe(&mut self, mut plain: &[u8], mut deliver: impl FnMut(&[u8])) {
        loop {
            let (bytes, rest) = plain.split_at(self.left.min(plain.len()));
            self.left -= bytes.len();
            deliver(bytes);
            let Some((&byte, rest)) = rest.split_first() else { return };
            plain = rest;
            match self.half.take() {
                None => self.half = Some(byte),
                Some(high @ ..0x80) => self.left = usize::from(u16::from_be_bytes([high, byte])),
                Some(frame) if frame == ControlFrame::Status as u8 => self.status = Some(byte),
                Some(frame) if frame == ControlFrame::Leaving as u8 => self.leaving.set(true),
                Some(frame) if frame == ControlFrame::Urgent as u8 => self.urgent = Some(byte),
                Some(_) => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_read_however_they_are_split_and_unknown_signals_are_skipped() {
        let wire = b"\x80\x00\x00\x03\x81\x82a\xff\x01\x00\x00\x82!\x00\x01b";
        for size in 1..wire.len() {
            let (mut peer, mut bytes) = (PeerState::default(), Vec::<u8>::new());
            wire.chunks(size).for_each(|part| peer.unframe(part, |part| bytes.extend(part)));
            assert_eq!(bytes, b"\x81\x82ab");
            assert_eq!(
                (peer.status, peer.urgent, peer.leaving.get()),
                (Some(0), Some(b'!'), false)
            );
        }
    }
}
