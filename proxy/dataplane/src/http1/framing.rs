//! Finds where a message ends (RFC 9112, sections 6 and 7), without changing a byte of it.
//!
//! It accepts only the one spelling that every server reads alike. At any other it gives up, and
//! the connection is then shared with nobody, so a disagreement cannot reach another client.

/// How much of a message is still to come.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Framing {
    /// Bytes that belong to it, whatever they are.
    opaque: u64,
    then: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    End,
    /// The end cannot be known.
    Lost,
    ChunkStart,
    ChunkSize(u64),
    Extension(u64),
    SizeLineEnd(u64),
    AfterData,
    /// At the start of a trailer field, or of the blank line after them.
    TrailerStart,
    Trailer,
    /// A line feed must come, and then this.
    LineFeed(Next),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Next {
    Chunk,
    Trailer,
    End,
}

impl Framing {
    pub(crate) fn sized(total: u64) -> Self {
        Self { opaque: total, then: Stage::End }
    }

    /// A message whose head has this many bytes, and whose body is chunked.
    pub fn chunked(head: u64) -> Self {
        Self { opaque: head, then: Stage::ChunkStart }
    }

    /// Allows for a head whose length has changed.
    pub(crate) fn resize_head(&mut self, from: usize, to: usize) {
        self.opaque = self.opaque.saturating_sub(from as u64).saturating_add(to as u64);
    }

    /// Whether the whole message has passed.
    pub fn is_done(self) -> bool {
        self.opaque == 0 && self.then == Stage::End
    }

    /// Whether the chunks were malformed, so that the message's end cannot be found.
    pub fn is_lost(self) -> bool {
        self.then == Stage::Lost
    }

    /// How many bytes are still to come, if that is known already.
    pub(crate) fn length(self) -> Option<u64> {
        (self.then == Stage::End).then_some(self.opaque)
    }

    /// How many of the next bytes need not be looked at.
    pub(crate) fn opaque(self) -> u64 {
        self.opaque
    }

    /// Passes over `count` such bytes.
    pub(crate) fn skip(&mut self, count: u64) {
        self.opaque -= count;
    }

    /// Passes over the leading bytes that belong to the message, and counts them.
    pub fn take(&mut self, bytes: &[u8]) -> usize {
        let mut taken = 0;
        loop {
            let skipped = self.opaque.min((bytes.len() - taken) as u64);
            self.skip(skipped);
            taken += skipped as usize;
            match bytes.get(taken) {
                Some(&byte) if !matches!(self.then, Stage::End | Stage::Lost) => self.step(byte),
                _ => return taken,
            }
            taken += 1;
        }
    }

    fn step(&mut self, byte: u8) {
        use Stage::*;
        let digit = char::from(byte).to_digit(16).map(u64::from);
        self.then = match (self.then, byte, digit) {
            (ChunkStart, _, Some(digit)) => ChunkSize(digit),
            (ChunkSize(size), _, Some(digit)) if size >> 56 == 0 => ChunkSize(size << 4 | digit),
            (ChunkSize(size), b';', _) => Extension(size),
            (ChunkSize(size) | Extension(size), b'\r', _) => SizeLineEnd(size),
            (SizeLineEnd(0), b'\n', _) => TrailerStart,
            (SizeLineEnd(size), b'\n', _) => {
                self.opaque = size;
                AfterData
            }
            (AfterData, b'\r', _) => LineFeed(Next::Chunk),
            (TrailerStart, b'\r', _) => LineFeed(Next::End),
            (Trailer, b'\r', _) => LineFeed(Next::Trailer),
            (LineFeed(Next::Chunk), b'\n', _) => ChunkStart,
            (LineFeed(Next::Trailer), b'\n', _) => TrailerStart,
            (LineFeed(Next::End), b'\n', _) => End,
            (_, b'\n' | 0, _) | (TrailerStart, b' ' | b'\t', _) => Lost,
            (Extension(size), ..) => Extension(size),
            (TrailerStart | Trailer, ..) => Trailer,
            _ => Lost,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_end_is_found_however_the_bytes_are_split() {
        let request =
            b"HEAD5;ext=a1\r\n0\r\n\r\n\r\n1A\r\nabcdefghijklmnopqrstuvwxyz\r\n0\r\nA: b\r\n\r\n";
        let stream = [&request[..], b"GET / HTTP/1.1\r\n\r\n"].concat();
        for size in 1..stream.len() {
            let mut framing = Framing::chunked(4);
            assert_eq!(
                stream.chunks(size).map(|part| framing.take(part)).sum::<usize>(),
                request.len()
            );
            assert!(framing.is_done());
        }
    }

    #[test]
    fn chunks_that_servers_read_in_different_ways_have_no_end() {
        for body in [
            "1\nx\r\n0\r\n\r\n",
            "1;a\nx\r\n0\r\n\r\n",
            "1\rx\r\n0\r\n\r\n",
            "1\r\nxy\r\n0\r\n\r\n",
            "1\r\nx\n0\r\n\r\n",
            " 1\r\nx\r\n0\r\n\r\n",
            "1 \r\nx\r\n0\r\n\r\n",
            "0x1\r\nx\r\n0\r\n\r\n",
            "-1\r\n",
            "\r\n\r\n",
            "10000000000000001\r\nx\r\n0\r\n\r\n",
            "0\r\n\n",
            "0\r\nA: b\n\r\n",
            "0\r\nA: b\r\n \r\n\r\n",
        ] {
            let mut framing = Framing::chunked(0);
            framing.take(body.as_bytes());
            assert!(framing.is_lost(), "{body:?}");
        }
    }
}
