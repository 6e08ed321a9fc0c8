//! From a file to text, however the editor or shell encoded it.
//!
//! Every reader of a user's file starts here.

use std::{borrow::Cow, fs::File, io, io::Read, path::Path};

use super::error::LineError;

/// The largest manifest. A dump of 30,000 pods is about this size.
pub(crate) const MAX_BYTES: usize = 256 << 20;

/// Reads a whole file, and refuses one over 256 MiB without reading the rest.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > MAX_BYTES {
        let limit = MAX_BYTES >> 20;
        return Err(io::Error::other(format!(
            "larger than {limit} MiB; split it into several files"
        )));
    }
    Ok(bytes)
}

/// Decodes UTF-8, or UTF-16 that starts with a byte-order mark, as PowerShell's `>` writes it.
///
/// Bytes that are neither become U+FFFD, and the second value says whether there were any.
pub fn decode_lossy(bytes: &[u8]) -> (Cow<'_, str>, bool) {
    let (text, _encoding, had_errors) = encoding_rs::UTF_8.decode(bytes);
    (text, had_errors)
}

/// Like [`decode_lossy`], for a file in which a changed character could change the meaning.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, LineError> {
    let (text, had_errors) = decode_lossy(bytes);
    if !had_errors {
        return Ok(text);
    }
    let index = text.lines().position(|line| line.contains(char::REPLACEMENT_CHARACTER));
    Err(LineError {
        line: index.map(|index| index + 1),
        cause: "not UTF-8 text; save the file as UTF-8".into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_picks_the_encoding_and_is_dropped() {
        for bytes in [&b"\xef\xbb\xbf\xc3\xa9"[..], b"\xff\xfe\xe9\x00", b"\xfe\xff\x00\xe9"] {
            assert_eq!(decode(bytes).ok().as_deref(), Some("é"));
        }
    }

    #[test]
    fn bytes_that_are_not_text_are_refused_with_their_line() {
        let error = decode(b"kind: Pod\nname: caf\xe9\n").err();
        assert_eq!(error.and_then(|error| error.line), Some(2));
    }
}
