//! Tells a mistake in the user's flags or files, which exits with code 2, from any other failure.

/// An error in the user's flags or files, as against one in the machine.
#[derive(Debug)]
pub struct BadInput(String);

pub fn bad_input(cause: impl ToString) -> anyhow::Error {
    BadInput(cause.to_string()).into()
}

impl std::fmt::Display for BadInput {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for BadInput {}
