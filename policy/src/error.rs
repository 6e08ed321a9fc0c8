//! The error that every validation returns: which field is wrong, and why.
//!
//! It carries a path and no line. Whoever read the file turns the path into a line number.

/// A field whose value is well formed, but wrong.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{path}: {cause}")]
pub struct FieldError {
    /// The field, such as `spec.exclude[0].except[1]`.
    pub path: String,
    /// What is wrong with it.
    pub cause: String,
}
