//! The frames that two agents exchange inside TLS. It does no I/O.
//!
//! Each frame starts with two bytes. Under 0x8000 they count the application's bytes that follow.
//! Otherwise the first is a [`ControlFrame`], and the second its value. An unknown one is skipped.

use std::io::IoSlice;

/// The most of the application's bytes in one frame.
const MAX_FRAME_BYTES: usize = 0x7fff;
/// The length of a frame's start.
pub(crate) const HEAD_BYTES: usize = 2;

/// What the agents tell each other.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub(crate) enum ControlFrame {
    /// The receiver's first frame, which says what it has done with the connection.
    Status = 0x80,
    /// The receiver is about to stop, so the connection should take no new request.
    Leaving = 0x81,
    /// A byte of TCP urgent data.
    Urgent = 0x82,
    /// The application has ended its stream. In `rhumb/1`, close_notify says that.
    End = 0x83,
    /// More of the application's bytes have been passed on, so the sender may send as many more.
    /// `rhumb/1` has no window.
    WindowUpdate = 0x84,
}

/// A control frame, or some of a data frame.
#[derive(Debug, PartialEq)]
pub(crate) enum Piece<'a> {
    Data(&'a [u8]),
    Control(ControlFrame, u8),
}

/// Reads frames, however their bytes are split.
#[derive(Default)]
pub(crate) struct FrameReader {
    /// Half of a frame's start.
    half: Option<u8>,
    /// What is left of a frame's bytes.
    left: usize,
}

impl ControlFrame {
    const ALL: [Self; 5] =
        [Self::Status, Self::Leaving, Self::Urgent, Self::End, Self::WindowUpdate];
}

/// The start of `parts`, as one frame.
pub(crate) fn data_frame(parts: &[IoSlice<'_>]) -> Vec<u8> {
    let count = parts.iter().map(|part| part.len()).sum::<usize>().min(MAX_FRAME_BYTES);
    let mut frame = Vec::with_capacity(HEAD_BYTES + count);
    frame.extend((count as u16).to_be_bytes());
    for part in parts {
        frame.extend_from_slice(&part[..part.len().min(HEAD_BYTES + count - frame.len())]);
    }
    frame
}

impl FrameReader {
    pub(crate) fn read(&mut self, mut plain: &[u8], mut deliver: impl FnMut(Piece<'_>)) {
        loop {
            let (bytes, rest) = plain.split_at(self.left.min(plain.len()));
            self.left -= bytes.len();
            if !bytes.is_empty() {
                deliver(Piece::Data(bytes));
            }
            let Some((&byte, rest)) = rest.split_first() else { return };
            plain = rest;
            match self.half.take() {
                None => self.half = Some(byte),
                Some(high @ ..0x80) => self.left = usize::from(u16::from_be_bytes([high, byte])),
                Some(code) => {
                    if let Some(frame) = ControlFrame::ALL.into_iter().find(|f| *f as u8 == code) {
                        deliver(Piece::Control(frame, byte));
                    }
                }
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
            let (mut reader, mut bytes, mut controls) =
                (FrameReader::default(), Vec::<u8>::new(), Vec::new());
            for part in wire.chunks(size) {
                reader.read(part, |piece| match piece {
                    Piece::Data(part) => bytes.extend(part),
                    Piece::Control(frame, value) => controls.push((frame, value)),
                });
            }
            assert_eq!(bytes, b"\x81\x82ab");
            assert_eq!(controls, [(ControlFrame::Status, 0), (ControlFrame::Urgent, b'!')]);
        }
    }
}
