//! Errors in a user's file, with the file's name and the line.
//!
//! Every reader of a user's file reports through [`Error`], so that all such messages have one form.

use std::{
    fmt,
    path::{Path, PathBuf},
};

/// What is wrong with a file or the flags, and where.
#[derive(Debug, PartialEq, Eq)]
pub struct Error {
    /// The file. None if the error is in the flags.
    pub file: Option<PathBuf>,
    /// The line, from 1, if the error has one.
    pub line: Option<usize>,
    /// The cause.
    pub cause: String,
}

/// What is wrong with one file.
#[derive(Debug)]
pub struct LineError {
    /// The line, from 1, if the error has one.
    pub line: Option<usize>,
    /// What is wrong.
    pub cause: String,
}

impl Error {
    /// An error in `file`.
    pub fn in_file(file: &Path, line: Option<usize>, cause: impl ToString) -> Self {
        Self { file: Some(file.into()), line, cause: cause.to_string() }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = match (&self.file, self.line) {
            (Some(file), Some(line)) => format!("{}:{line}: {}", file.display(), self.cause),
            (Some(file), None) => format!("{}: {}", file.display(), self.cause),
            (None, _) => self.cause.clone(),
        };
        // File names and quoted keys are the user's text, and must not steer a terminal.
        text.chars().try_for_each(|c| match c.is_control() {
            true => write!(f, "{}", c.escape_default()),
            false => write!(f, "{c}"),
        })
    }
}

impl std::error::Error for Error {}
