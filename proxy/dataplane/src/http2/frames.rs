//! Finds the frames in an HTTP/2 byte stream (RFC 9113, section 4.1). It does no I/O.
//!
//! Only the frames that [`super::io`] looks into are gathered. All others pass as they come, and whatever
//! is wrong with a frame is left for h2 to find.

pub(crate) const HEADERS: u8 = 1;
pub(crate) const SETTINGS: u8 = 4;
pub(crate) const PING: u8 = 6;
pub(crate) const GOAWAY: u8 = 7;
pub(crate) const CONTINUATION: u8 = 9;

/// The flag of a SETTINGS or PING frame that answers another.
pub(crate) const ACK: u8 = 0x1;
pub(crate) const END_HEADERS: u8 = 0x4;

/// The longest payload that every peer must take, and that the agent takes.
pub(crate) const MAX_PAYLOAD_BYTES: usize = 16 << 10;
const HEAD_BYTES: usize = 9;

/// The start of a frame.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Head {
    pub(crate) kind: u8,
    pub(crate) flags: u8,
    pub(crate) stream: u32,
}

/// The next part of the byte stream.
pub(crate) enum Piece<'a> {
    /// Some of a frame that is not looked into, or of the client's preface.
    Bytes(&'a [u8]),
    /// A whole frame, and its payload.
    Frame(Head, &'a [u8]),
}

/// Splits one direction of a connection.
pub(crate) struct Splitter {
    /// The kinds of frame to gather.
    kinds: &'static [u8],
    /// What has come of a frame's head, or of a frame that is being gathered.
    partial: Vec<u8>,
    /// How many of the next bytes pass as they come.
    passing: usize,
    is_paused: bool,
}

impl Head {
    /// Gives `out` a frame with this head.
    pub(crate) fn write(self, payload: &[u8], out: &mut impl FnMut(&[u8])) {
        let [_, high, middle, low] = (payload.len() as u32).to_be_bytes();
        out(&[high, middle, low, self.kind, self.flags]);
        out(&self.stream.to_be_bytes());
        out(payload);
    }

    /// The head at the start of `bytes`, and the length of its payload.
    fn read(bytes: &[u8]) -> Option<(Self, usize)> {
        let [high, middle, low, kind, flags, stream @ ..] = *bytes.first_chunk::<HEAD_BYTES>()?;
        let head = Self { kind, flags, stream: u32::from_be_bytes(stream) };
        Some((head, u32::from_be_bytes([0, high, middle, low]) as usize))
    }
}

impl Splitter {
    /// For a stream whose first frame comes after `preface_bytes`.
    pub(crate) fn new(kinds: &'static [u8], preface_bytes: usize) -> Self {
        Self { kinds, partial: Vec::new(), passing: preface_bytes, is_paused: false }
    }

    /// Whether all that has been given out so far ends with a whole frame.
    pub(crate) fn is_between_frames(&self) -> bool {
        self.passing == 0
    }

    /// Whether all that has been taken in so far ends with a whole frame.
    pub(crate) fn is_empty(&self) -> bool {
        self.passing == 0 && self.partial.is_empty()
    }

    pub(crate) fn feed<E>(
        &mut self,
        input: &[u8],
        out: impl FnMut(Piece<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.feed_until(input, || false, out)
    }

    /// Whether it has input left over, which a feed of nothing gives out.
    pub(crate) fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// Like [`Self::feed`], but it pauses after a gathered frame if `is_full`.
    pub(crate) fn feed_until<E>(
        &mut self,
        input: &[u8],
        is_full: impl Fn() -> bool,
        mut out: impl FnMut(Piece<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut joined = std::mem::take(&mut self.partial);
        let mut rest = input;
        self.is_paused = false;
        if !joined.is_empty() {
            joined.extend_from_slice(input);
            rest = &joined;
        }
        loop {
            let (passed, next) = rest.split_at(self.passing.min(rest.len()));
            self.passing -= passed.len();
            rest = next;
            if !passed.is_empty() {
                out(Piece::Bytes(passed))?;
            }
            let Some((head, length)) = Head::read(rest) else { break };
            if !self.kinds.contains(&head.kind) || length > MAX_PAYLOAD_BYTES {
                self.passing = HEAD_BYTES + length;
                continue;
            }
            let Some((frame, next)) = rest.split_at_checked(HEAD_BYTES + length) else { break };
            out(Piece::Frame(head, &frame[HEAD_BYTES..]))?;
            rest = next;
            if !rest.is_empty() && is_full() {
                self.is_paused = true;
                break;
            }
        }
        self.partial = rest.to_vec();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wanted_frames_are_found_however_the_bytes_are_split_and_nothing_is_lost() {
        let mut wire = b"preface".to_vec();
        for (kind, payload) in [(0, &[PING; 30][..]), (PING, b"12345678"), (0, b""), (PING, b"")] {
            Head { kind, flags: 1, stream: 3 }.write(payload, &mut |bytes| wire.extend(bytes));
        }
        for size in 1..wire.len() {
            let (mut splitter, mut copy, mut pings) = (Splitter::new(&[PING], 7), Vec::new(), 0);
            for part in wire.chunks(size) {
                let fed = splitter.feed(part, |piece| {
                    match piece {
                        Piece::Bytes(bytes) => copy.extend(bytes),
                        Piece::Frame(head, payload) => {
                            pings += 1;
                            head.write(payload, &mut |bytes| copy.extend(bytes));
                        }
                    }
                    Ok::<(), ()>(())
                });
                fed.unwrap();
            }
            assert_eq!((&copy, pings, splitter.is_empty()), (&wire, 2, true));
        }
    }
}
