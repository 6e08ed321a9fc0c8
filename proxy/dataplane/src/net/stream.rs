//! The application's stream on an mTLS connection. It outlasts any one TLS session, and does no I/O.
//!
//! A new handshake starts with a message in the stream, behind whatever has been sent already. If an
//! application stopped reading, and its agent therefore stopped too, that message would never arrive. So a
//! sender keeps within a window, and the receiver reads that much ahead of its application.
//!
//! Neither side relies on the other for this. A receiver that is out of memory stops reading, and TCP then
//! holds the sender back.

use std::{cell::Cell, collections::VecDeque, io::Read, rc::Rc};

use super::frame::{ControlFrame, Piece};
use crate::quota::charge::{BufferCharge, has_spare_memory};

/// The bytes that one count of a window update stands for.
const WINDOW_UNIT: usize = 128 << 10;
const INITIAL_WINDOW: usize = 512 << 10;
/// The most that Linux has in flight on one connection by default.
const MAX_WINDOW: usize = 4 << 20;
/// A window grows by one byte for this many that the application has read. So only a long transfer can
/// leave much in the receiver's memory.
const WINDOW_GROWTH_DIVISOR: usize = 8;
/// The most that is read ahead on one connection: more than the kernel's buffers at both ends hold.
const MAX_UNREAD_BYTES: usize = 16 << 20;

/// Both directions of the stream.
#[derive(Default)]
pub(crate) struct Stream {
    /// What has been decrypted and not yet read.
    unread: VecDeque<u8>,
    charge: BufferCharge,
    pub(crate) status: Option<u8>,
    pub(crate) is_peer_leaving: Rc<Cell<bool>>,
    pub(crate) state: StreamState,
}

/// What another agent needs in order to go on with a stream, apart from its unread bytes.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct StreamState {
    #[prost(bool, tag = 1)]
    pub(crate) has_ended: bool,
    #[prost(bool, tag = 2)]
    pub(crate) has_peer_ended: bool,
    /// The bytes that have been encrypted, and not yet reported as written.
    #[prost(uint64, tag = 3)]
    pub(crate) unreported: u64,
    /// The bytes sent for which no window update has come.
    #[prost(uint64, tag = 4)]
    pub(crate) in_flight: u64,
    #[prost(uint64, tag = 5)]
    window_growth: u64,
    /// The bytes read for which no window update has been sent.
    #[prost(uint64, tag = 6)]
    unacknowledged: u64,
    /// Control frames that wait for a handshake to finish.
    #[prost(bytes, tag = 7)]
    pub(crate) queued_frames: Vec<u8>,
    #[prost(uint32, optional, tag = 8)]
    urgent: Option<u32>,
    /// How many of the unread bytes come before the urgent one.
    #[prost(uint64, tag = 9)]
    before_urgent: u64,
}

impl Stream {
    pub(crate) fn restore(state: StreamState, unread: &[u8]) -> Self {
        let mut stream = Self { state, ..Self::default() };
        stream.keep(unread);
        stream
    }

    pub(crate) fn unread(&self) -> &VecDeque<u8> {
        &self.unread
    }

    /// Whether a read would not wait.
    pub(crate) fn is_readable(&self) -> bool {
        !self.unread.is_empty() || self.state.has_peer_ended
    }

    /// Takes what the peer has sent. Its data goes into `out` as far as it can, and that is counted.
    pub(crate) fn receive(&mut self, piece: Piece<'_>, out: &mut [u8]) -> usize {
        let state = &mut self.state;
        match piece {
            Piece::Data(_) if state.has_peer_ended => {}
            Piece::Data(bytes) => {
                let is_next = self.unread.is_empty() && state.urgent.is_none();
                let count = if is_next { bytes.len().min(out.len()) } else { 0 };
                out[..count].copy_from_slice(&bytes[..count]);
                self.keep(&bytes[count..]);
                return count;
            }
            Piece::Control(ControlFrame::Status, value) => self.status = Some(value),
            Piece::Control(ControlFrame::Leaving, _) => self.is_peer_leaving.set(true),
            Piece::Control(ControlFrame::Urgent, byte) => {
                state.urgent = Some(byte.into());
                state.before_urgent = self.unread.len() as u64;
            }
            Piece::Control(ControlFrame::End, _) => state.has_peer_ended = true,
            Piece::Control(ControlFrame::WindowUpdate, units) => {
                let bytes = state.in_flight.min(u64::from(units) * WINDOW_UNIT as u64);
                state.in_flight -= bytes;
                let grown = state.window_growth + bytes / WINDOW_GROWTH_DIVISOR as u64;
                state.window_growth = grown.min((MAX_WINDOW - INITIAL_WINDOW) as u64);
            }
        }
        0
    }

    /// Moves what has been kept into `out`, up to any urgent byte, and counts it.
    pub(crate) fn read(&mut self, out: &mut [u8]) -> usize {
        if self.unread.is_empty() {
            return 0;
        }
        let room = match self.state.before_urgent {
            0 => out.len(),
            before => out.len().min(before as usize),
        };
        let count = self.unread.read(&mut out[..room]).unwrap_or(0);
        self.state.before_urgent = self.state.before_urgent.saturating_sub(count as u64);
        // An idle connection holds no buffer.
        if self.unread.is_empty() {
            self.unread = VecDeque::new();
            self.charge.resize(0);
        }
        count
    }

    pub(crate) fn has_urgent(&self) -> bool {
        self.state.urgent.is_some()
    }

    /// The urgent byte, once all that came before it has been read.
    pub(crate) fn take_urgent(&mut self) -> Option<u8> {
        let is_due = self.state.before_urgent == 0;
        self.state.urgent.take_if(|_| is_due).map(|byte| byte as u8)
    }

    /// Counts bytes that have been read. Returns the value of a window update, if one is due.
    pub(crate) fn acknowledge(&mut self, count: usize) -> Option<u8> {
        self.state.unacknowledged += count as u64;
        let units = u8::try_from(self.state.unacknowledged / WINDOW_UNIT as u64).unwrap_or(u8::MAX);
        self.state.unacknowledged -= u64::from(units) * WINDOW_UNIT as u64;
        (units > 0 && !self.state.has_peer_ended).then_some(units)
    }

    pub(crate) fn is_window_full(&self) -> bool {
        self.state.in_flight >= INITIAL_WINDOW as u64 + self.state.window_growth
    }

    /// Whether more may be read ahead. `is_needed` says that a handshake is waiting for it.
    pub(crate) fn has_room(&self, is_needed: bool) -> bool {
        self.unread.is_empty()
            || (self.unread.len() < MAX_UNREAD_BYTES && (is_needed || has_spare_memory()))
    }

    fn keep(&mut self, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.unread.extend(bytes);
            self.charge.resize(self.unread.capacity());
        }
    }
}
