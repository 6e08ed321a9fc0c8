//! Prints an error together with its causes.
//!
//! The errors of tonic and kube keep their real cause several levels down, where `Display` alone would
//! hide it.

/// An error and its causes, which the network crates leave out of their own messages.
pub(crate) fn describe(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in
        std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string)
    {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
