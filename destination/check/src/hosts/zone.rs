//! The address records of a zone file (RFC 1035), or of what `dig` prints.
//!
//! hickory's parser is not used: it gives no line for an error, needs the origin and a TTL, and
//! stops at a type of record that it does not know.

use std::net::IpAddr;

use ipnet::IpNet;

use super::host::{Found, Host, LineError};

const OTHER_TYPES: [&str; 8] = ["CNAME", "NS", "MX", "TXT", "PTR", "SRV", "CAA", "HINFO"];

pub(crate) fn recognises(text: &str) -> bool {
    let (mut has_address, mut is_marked, mut has_stranger) = (false, false, false);
    for line in text.lines() {
        let code = line.split([';', '#']).next().unwrap_or(line).to_ascii_uppercase();
        let words: Vec<_> = code.split_whitespace().collect();
        let Some(first) = words.first() else { continue };
        if ["$ORIGIN", "$TTL", "$INCLUDE", "$GENERATE"].contains(first) {
            return true;
        }
        let is_address = matches!(words[..], [.., kind, data] if is_address_type(kind) && data.parse::<IpAddr>().is_ok());
        has_address |= is_address;
        is_marked |=
            words.contains(&"SOA") || (is_address && words.iter().rev().nth(2) == Some(&"IN"));
        has_stranger |= !is_address && !words.iter().any(|word| OTHER_TYPES.contains(word));
    }
    // `Rack A 10.0.1.1` reads as a record, so the other lines must too.
    has_address && (is_marked || !has_stranger)
}

pub(crate) fn parse(text: &str) -> Result<Vec<Found>, LineError> {
    let (mut found, mut origin, mut owner) = (Vec::new(), None::<String>, None::<String>);
    for Entry { line, is_indented, words } in entries(text)? {
        let Some((first, rest)) = words.split_first() else { continue };
        match (first.to_ascii_uppercase().as_str(), rest) {
            ("$ORIGIN", [name]) => {
                origin = Some(complete(name, origin.as_deref()).unwrap_or(name.clone() + "."));
                continue;
            }
            ("$TTL", _) => continue,
            ("$INCLUDE" | "$GENERATE", _) => {
                let cause =
                    format!("{first} is not followed; expand the zone with named-compilezone");
                return Err((line, cause));
            }
            _ if first.starts_with('$') => {
                return Err((line, format!("{first:?} is not $ORIGIN NAME or $TTL TIME")));
            }
            _ => {}
        }
        // A whole file may have been indented, and then no line inherits its owner.
        let has_owner = !is_indented
            || (!is_preamble(first) && rest.iter().take(3).any(|word| is_address_type(word)));
        if has_owner {
            owner = Some(complete(first, origin.as_deref()).unwrap_or(first.clone()));
        }
        let mut record =
            words[usize::from(has_owner)..].iter().skip_while(|word| is_preamble(word));
        let kind = record.next().ok_or((line, format!("{first:?} is not a whole record")))?;
        if kind.eq_ignore_ascii_case("SOA") && origin.is_none() {
            origin = owner.clone().filter(|owner| owner.ends_with('.'));
        }
        if !is_address_type(kind) {
            match kind.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
                true => continue,
                false => {
                    return Err((line, format!("{kind:?} is not a type of record, such as A")));
                }
            }
        }
        let data = record.next().map_or("", String::as_str);
        let address: IpAddr = data
            .parse()
            .map_err(|_| (line, format!("{data:?} is not an address such as 10.0.121.215")))?;
        let label = owner.as_deref().filter(|owner| *owner != "@");
        let mut host = Host::new(label, Some(IpNet::from(address.to_canonical()).into()), &[]);
        host.name = host.name.filter(|_| label.is_some_and(|label| label.ends_with('.')));
        found.push((line, host));
    }
    Ok(found)
}

/// The whole name, if it can be known.
fn complete(name: &str, origin: Option<&str>) -> Option<String> {
    match name {
        "@" => origin.map(String::from),
        _ if name.ends_with('.') => Some(name.into()),
        _ => Some(format!("{name}.{}", origin?.trim_start_matches('.'))),
    }
}

fn is_address_type(word: &str) -> bool {
    word.eq_ignore_ascii_case("A") || word.eq_ignore_ascii_case("AAAA")
}

/// A TTL, the class, or the age that Windows gives a dynamic record.
fn is_preamble(word: &str) -> bool {
    let is_ttl = word.starts_with(|c: char| c.is_ascii_digit())
        && word.chars().all(|c| c.is_ascii_digit() || "smhdwSMHDW".contains(c));
    is_ttl || word.eq_ignore_ascii_case("IN") || word.starts_with('[')
}

/// A directive or record, which parentheses may spread over several lines.
struct Entry {
    line: usize,
    is_indented: bool,
    words: Vec<String>,
}

fn entries(text: &str) -> Result<Vec<Entry>, LineError> {
    let (mut entries, mut is_open) = (Vec::<Entry>::new(), false);
    for (line, row) in (1..).zip(text.lines()).filter(|(_, row)| !row.starts_with('#')) {
        if !is_open {
            entries.push(Entry {
                line,
                is_indented: row.starts_with(char::is_whitespace),
                words: vec![],
            });
        }
        let (mut code, mut is_quoted, mut characters) = (String::new(), false, row.chars());
        while let Some(character) = characters.next() {
            match character {
                '\\' => code.extend(characters.next().map(|_| '_')),
                '"' => is_quoted = !is_quoted,
                _ if is_quoted => {}
                ';' => break,
                '(' | ')' => {
                    is_open = character == '(';
                    code.push(' ');
                }
                _ => code.push(character),
            }
        }
        if let Some(entry) = entries.last_mut() {
            entry.words.extend(code.split_whitespace().map(String::from));
        }
    }
    match entries.last() {
        Some(entry) if is_open => Err((entry.line, "this record's ( is never closed".into())),
        _ => Ok(entries),
    }
}
