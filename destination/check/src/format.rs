//! Words and YAML for the commands that print findings.
//!
//! The parts of the check share these, so that their counts and lists read alike.

use serde_json::Value;

/// An object as a YAML document.
pub fn yaml(object: &Value) -> String {
    serde_saphyr::to_string(object).expect("plain JSON can be written as YAML")
}

/// `1 host`, `2 hosts`, `2 policies`, `2 addresses`.
pub fn pluralize(count: usize, noun: &str) -> String {
    match noun.strip_suffix('y') {
        _ if count == 1 => format!("1 {noun}"),
        Some(stem) => format!("{count} {stem}ies"),
        None if noun.ends_with('s') => format!("{count} {noun}es"),
        None => format!("{count} {noun}s"),
    }
}

/// A command as a shell would need it typed. A name from a dump may hold anything.
pub(crate) fn shell_words(words: &[&str]) -> String {
    let is_plain = |word: &str| {
        !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./=:".contains(c))
    };
    let quote = |word: &&str| match is_plain(word) {
        true => (*word).to_owned(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    };
    words.iter().map(quote).collect::<Vec<_>>().join(" ")
}
