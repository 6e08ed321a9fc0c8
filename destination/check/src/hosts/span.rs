//! Ranges that are written as several words.
//!
//! The list and table parsers join these first, so that [`super::item`] sees each range as one word.

use std::net::{IpAddr, Ipv4Addr};

use super::item::resembles_address;

const DASHES: [&str; 8] = ["-", "\u{2013}", "\u{2014}", "\u{2212}", "~", "to ", "To ", "TO "];

/// Returns `text` with `FIRST - LAST`, `NETWORK /24` and `NETWORK MASK` each as one word.
pub(crate) fn joined(mut text: &str) -> Result<String, String> {
    let mut out = String::new();
    while let Some(start) = text.find(is_of_word) {
        let (word, rest) = first_word(&text[start..]);
        out.extend([&text[..start], word]);
        text = rest;
        if word.parse::<IpAddr>().is_ok()
            && let Some((ending, rest)) = ending(rest)?
        {
            out.push_str(&ending);
            text = rest;
        }
    }
    Ok(out + text)
}

/// What makes a range of the address before `text`, and what follows that.
fn ending(text: &str) -> Result<Option<(String, &str)>, String> {
    let text = text.trim_start();
    if let Some(rest) = DASHES.iter().find_map(|dash| text.strip_prefix(dash)) {
        let (last, rest) = first_word(rest.trim_start());
        let is_meant = last.parse::<IpAddr>().is_ok() || last.parse::<u8>().is_ok();
        if !last.starts_with("255.") && (is_meant || resembles_address(last)) {
            return Ok(Some((format!("-{last}"), rest)));
        }
    }
    if let Some((length, rest)) = text.strip_prefix('/').map(|rest| first_word(rest.trim_start()))
        && length.parse::<u32>().is_ok()
    {
        return Ok(Some((format!("/{length}"), rest)));
    }
    let next = |text| first_word(str::trim_start_matches(text, |c| !is_of_word(c)));
    let (mask, rest) = match next(text) {
        (word, rest) if ["mask", "netmask"].contains(&&*word.to_lowercase()) => next(rest),
        other => other,
    };
    if !mask.starts_with("255.") {
        return Ok(None);
    }
    match mask.parse::<Ipv4Addr>().map(ipnet::ipv4_mask_to_prefix) {
        Ok(Ok(length)) => Ok(Some((format!("/{length}"), rest))),
        _ => Err(format!("{mask:?} is not a mask such as 255.255.255.0")),
    }
}

fn is_of_word(character: char) -> bool {
    character.is_alphanumeric() || ".:".contains(character)
}

fn first_word(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c| !is_of_word(c)).unwrap_or(text.len()))
}
