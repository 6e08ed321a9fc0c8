//! Reads the files that users write: bytes to text, text to YAML or JSON documents.
//!
//! Manifests, masquerade files, host lists and PEM files all come through here, so they share one size
//! limit, one set of encodings and one form of error.

pub(crate) mod document;
pub(crate) mod error;
pub(crate) mod json;
pub(crate) mod locate;
pub(crate) mod text;

pub use error::{Error, LineError};
pub use json::{Json, JsonText};
pub use text::{decode, decode_lossy, read};
