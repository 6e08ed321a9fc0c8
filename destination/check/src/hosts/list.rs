//! Plain lists, hosts files, and tables whose headings are missing or unknown.
//!
//! [`super::file`] uses it for any file that is neither a zone file nor a table that it knows.

use std::ops::Range;

use rhumb_policy::lookalike;

use super::{
    host::{Found, Host, LineError},
    item::{Item, resembles_address},
    span::joined,
};

/// U+FFFD stands for a code page's own quote or non-breaking space.
const QUOTES: [char; 9] =
    ['\u{fffd}', '"', '\'', '(', ')', '\u{2018}', '\u{2019}', '\u{201c}', '\u{201d}'];
/// Words that lead to a person or a page, and that no hosts file has for a name.
const POINTERS: [&str; 8] = ["see", "ask", "contact", "owner", "by", "per", "cc", "ref"];
/// The most names in a line that is read as a hosts file's.
const MAX_NAMES: usize = 36;

pub(crate) fn parse(text: &str) -> Result<Vec<Found>, LineError> {
    let mut found = Vec::new();
    for (line, row) in (1..).zip(text.lines()) {
        let row = row.split('#').next().unwrap_or(row).trim();
        let whole = joined(row).map_err(|cause| (line, cause))?;
        let words: Vec<_> = words(&whole).collect();
        let hosts = hosts(&words);
        let is_address = |word: &&str| matches!(Item::parse(word), Ok(Item::Ranges(..)));
        // A title may have a date or a name in it, but a row of data starts with a host or has an address.
        let is_title = found.is_empty()
            && !words.iter().any(is_address)
            && words
                .first()
                .is_some_and(|first| !first.contains(['.', ':']) || first.ends_with(':'))
            && words.len() > 1;
        match hosts {
            _ if is_title || words.is_empty() => {}
            Ok(hosts) if hosts.is_empty() => {
                return Err((
                    line,
                    format!("{row:?} has no address or host name; start a note with #"),
                ));
            }
            Ok(hosts) => found.extend(
                hosts
                    .into_iter()
                    .map(|host| (line, Host { other_names: other_names(&words, &host), ..host })),
            ),
            Err(cause) => return Err((line, cause)),
        }
    }
    Ok(found)
}

/// The words of a row or cell, less list marks and rules.
pub(crate) fn words(row: &str) -> impl Iterator<Item = &str> {
    row.split(|c: char| c.is_whitespace() || ",;|".contains(c))
        .map(|word| word.trim_matches(QUOTES))
        .filter(|word| word.contains(char::is_alphanumeric))
}

/// The places of the words that stand next to a row's addresses, with no note between.
fn beside_addresses(words: &[&str]) -> Range<usize> {
    let is_address = |word: &&str| matches!(Item::parse(word), Ok(Item::Ranges(..)));
    let (Some(first), Some(last)) =
        (words.iter().position(is_address), words.iter().rposition(is_address))
    else {
        return 0..words.len();
    };
    let is_whole = |word: &&&str| Item::parse(word).is_ok_and(|item| item.is_plain());
    // A hosts file may have short names among the whole ones.
    let is_alias = |word: &&&str| {
        first == 0 && !POINTERS.contains(&word.to_lowercase().as_str()) && Item::parse(word).is_ok()
    };
    let before = words[..first].iter().rev().take_while(is_whole).count();
    let mut after = &words[last + 1..];
    // Two short words in a row are prose.
    while let [word, rest @ ..] = after
        && (is_whole(&word)
            || (is_alias(&word) && rest.first().is_some_and(|next| is_whole(&next))))
    {
        after = rest;
    }
    first - before..words.len() - after.len()
}

/// The short names in a line of a hosts file. Several short words may be prose, so then only the start of the host's
/// own name counts.
fn other_names(words: &[&str], host: &Host) -> Vec<String> {
    let ([address, rest @ ..], Some(label)) = (words, &host.label) else { return Vec::new() };
    // A longer line is a list, and reading it again for each of its hosts would be slow.
    if rest.len() > MAX_NAMES || !matches!(Item::parse(address), Ok(Item::Ranges(..))) {
        return Vec::new();
    }
    let names = rest.iter().map(|word| word.to_ascii_lowercase());
    let mut names: Vec<_> =
        names.filter(|name| !name.contains(['.', ':']) && name != label).collect();
    if names.len() > 1 {
        names.retain(|name| label.split('.').next() == Some(name));
    }
    names
}

/// A row's addresses go with its names. Other words beside them are notes.
fn hosts(words: &[&str]) -> Result<Vec<Host>, String> {
    let (mut addresses, mut names, mut label) = (Vec::new(), Vec::new(), None);
    let beside = beside_addresses(words);
    for (i, word) in words.iter().enumerate() {
        let is_meant = resembles_address(word)
            || (word.contains('.') && word.chars().any(|c| lookalike(c).is_some()));
        match Item::parse(word) {
            Ok(item @ Item::Ranges(..)) => addresses.push(item),
            Ok(Item::Name(name, _))
                if name.as_str().split('.').all(|l| l.parse::<u32>().is_ok()) => {}
            Ok(item) if item.is_plain() && !beside.contains(&i) && i > 0 => {}
            Ok(item) if item.is_plain() || words.len() == 1 => names.push(item),
            Ok(_) => label = label.or(Some(*word)),
            Err(cause) if is_meant || words.len() == 1 => return Err(cause),
            Err(cause) if word.contains('.') && addresses.is_empty() && names.is_empty() => {
                return Err(cause);
            }
            Err(_) => {}
        }
    }
    // Several of both are a list, not a pair.
    if addresses.is_empty() || names.is_empty() || (addresses.len() > 1 && names.len() > 1) {
        let label = label.filter(|_| names.is_empty());
        return Ok(addresses.into_iter().chain(names).flat_map(|i| Host::of(label, i)).collect());
    }
    let pairs = names.iter().flat_map(|name| addresses.iter().map(move |address| (name, address)));
    Ok(pairs
        .flat_map(|(name, address)| match name {
            Item::Name(name, ports) => Host::of(Some(name.as_str()), address.clone().on(ports)),
            Item::Ranges(..) => Vec::new(),
        })
        .collect())
}
