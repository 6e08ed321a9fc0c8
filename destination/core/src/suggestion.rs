//! Suggests the word that a mistyped one was meant to be.

/// How alike two words must be, from 0 to 1, for one to be taken as a slip for the other.
const MIN_LIKENESS: f64 = 0.6;
/// A comparison takes time for each byte, and a value may be very long.
const MAX_COMPARED_BYTES: usize = 100;

/// The candidate that `word` is most likely a slip for.
pub(crate) fn closest<'a>(
    word: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let word = word[..word.floor_char_boundary(MAX_COMPARED_BYTES)].to_lowercase();
    let rated = candidates
        .into_iter()
        .map(|candidate| (strsim::normalized_damerau_levenshtein(&word, candidate), candidate));
    rated
        .filter(|(likeness, _)| *likeness >= MIN_LIKENESS)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}
