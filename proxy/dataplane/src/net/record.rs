//! Finds the ends of TLS records on the wire.
//!
//! rustls discards what it is given beyond a close_notify, and that may be the start of the next handshake. So
//! [`super::session`] gives it one record at a time.

/// The length of a TLS record's header, which ends with the length of the rest.
const RECORD_HEAD_BYTES: usize = 5;

#[derive(Default)]
pub(crate) struct RecordReader {
    head: [u8; RECORD_HEAD_BYTES],
    head_length: usize,
    /// What is left of the record, once its header is whole.
    left: usize,
}

impl RecordReader {
    /// How many of these bytes belong to the current record.
    pub(crate) fn take(&mut self, wire: &[u8]) -> usize {
        let of_head = wire.len().min(RECORD_HEAD_BYTES - self.head_length);
        self.head[self.head_length..][..of_head].copy_from_slice(&wire[..of_head]);
        self.head_length += of_head;
        if self.head_length < RECORD_HEAD_BYTES {
            return of_head;
        }
        if of_head > 0 {
            self.left = usize::from(u16::from_be_bytes([self.head[3], self.head[4]]));
        }
        let of_rest = self.left.min(wire.len() - of_head);
        self.left -= of_rest;
        if self.left == 0 {
            self.head_length = 0;
        }
        of_head + of_rest
    }
}
