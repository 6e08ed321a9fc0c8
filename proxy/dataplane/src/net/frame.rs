//! The frames that two agents exchange inside TLS. It does no I/O.
//!
//! Each frame starts with two bytes. Under 0x8000 they count the application's bytes that follow.
//! Otherwise the first is a [`ControlFrame`], and the second its value. An unknown one is skipped.

use std::io::IoSlice;

/// The most of the application's bytes in one frame.
const MAX_FRAME_BYTES: usize = 0x7fff;
/// The most of them that are encrypted, or decrypted, for one system call.
pub(crate) const MAX_BYTES_AT_ONCE: usize = 128 << 10;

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

/// Shows `write` the start of `parts` as frames, and returns how many of their bytes that is. None is copied.
pub(crate) fn data_frames<E>(
    parts: &[IoSlice<'_>],
    write: impl FnOnce(&[IoSlice<'_>]) -> Result<(), E>,
) -> Result<usize, E> {
    let count = parts.iter().map(|part| part.len()).sum::<usize>().min(MAX_BYTES_AT_ONCE);
    // Every frame but the last is full.
    let [full, last] =
        [MAX_FRAME_BYTES, count % MAX_FRAME_BYTES].map(|bytes| (bytes as u16).to_be_bytes());
    let (mut slices, mut done) =
        (Vec::with_capacity(parts.len() + 2 * count.div_ceil(MAX_FRAME_BYTES)), 0);
    for part in parts {
        let mut rest = &part[..part.len().min(count - done)];
        while !rest.is_empty() {
            let offset = done % MAX_FRAME_BYTES;
            if offset == 0 {
                slices.push(IoSlice::new(if count - done >= MAX_FRAME_BYTES {
                    &full
                } else {
                    &last
                }));
            }
            let piece;
            (piece, rest) = rest.split_at(rest.len().min(MAX_FRAME_BYTES - offset));
            slices.push(IoSlice::new(piece));
            done += piece.len();
        }
    }
    write(&slices).map(|()| count)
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

    #[test]
    fn frames_hold_the_start_of_their_parts_wherever_those_end() {
        let mut bytes = vec![0; MAX_BYTES_AT_ONCE + 9];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        let near_a_frame = [0, 1, MAX_FRAME_BYTES - 1, MAX_FRAME_BYTES, MAX_FRAME_BYTES + 1];
        for (first, second) in near_a_frame.into_iter().flat_map(|a| near_a_frame.map(|b| (a, b))) {
            for length in [first + second, bytes.len()] {
                let parts = [0..first, first..first + second, first + second..length];
                let (mut reader, mut read) = (FrameReader::default(), Vec::<u8>::new());
                let count = data_frames(&parts.map(|part| IoSlice::new(&bytes[part])), |frames| {
                    for frame in frames {
                        reader.read(frame, |piece| match piece {
                            Piece::Data(part) => read.extend(part),
                            Piece::Control(..) => panic!("a control frame"),
                        });
                    }
                    Ok::<(), ()>(())
                });
                assert_eq!((count, reader.left), (Ok(length.min(MAX_BYTES_AT_ONCE)), 0));
                assert!(read == bytes[..read.len()] && Ok(read.len()) == count);
            }
        }
    }
}
