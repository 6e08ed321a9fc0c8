//! The addresses in a file of hosts that its format's parser has passed over.
//!
//! No parser knows every heading. So that a misreading can never give an all-clear, `check` tests these
//! too, if they are in the Service range.

use std::{
    collections::BTreeSet,
    net::{Ipv4Addr, Ipv6Addr},
};

use rhumb_policy::IpSet;

use super::{
    host::{Found, Host},
    item::Item,
};

/// How a format writes a comment. What is commented out was left out on purpose.
#[derive(Clone, Copy)]
pub(crate) enum Comments {
    None,
    /// `#` starts one anywhere.
    Hash,
    /// `#` starts one only in a row's first cell.
    HashInFirstCell,
    /// `;` starts one anywhere, and so does `#`.
    Semicolon,
}

impl Comments {
    fn strip(self, row: &str) -> &str {
        let start = match self {
            Self::None => None,
            Self::Hash => row.find('#'),
            Self::HashInFirstCell if row.trim_start().starts_with('#') => Some(0),
            Self::HashInFirstCell if row.contains([',', ';', '\t', '|']) => None,
            Self::HashInFirstCell => row.find('#'),
            Self::Semicolon => row.find([';', '#']),
        };
        &row[..start.unwrap_or(row.len())]
    }
}

pub(crate) fn find(text: &str, comments: Comments, found: &[Found]) -> Vec<Found> {
    let read: IpSet = found.iter().filter_map(|(_, host)| Some(*host.range?)).collect();
    let lines_read: BTreeSet<_> =
        found.iter().filter(|(_, host)| host.range.is_some()).map(|(line, _)| *line).collect();
    let mut unparsed = Vec::new();
    for (line, row) in (1..).zip(text.lines()) {
        let words =
            comments.strip(row).split(|c: char| !c.is_ascii_alphanumeric() && !".:/".contains(c));
        let items = words.filter(|word| word.contains(['.', ':'])).flat_map(items_in);
        for host in items
            .filter(|item| matches!(item, Item::Ranges(..)))
            .flat_map(|item| Host::of(None, item))
        {
            let Some(range) = host.range.filter(|range| !read.contains(range.addr())) else {
                continue;
            };
            // Beside a host's own address, a network only says where the host is.
            if range.prefix_len() == range.max_prefix_len() || !lines_read.contains(&line) {
                unparsed.push((line, Host { is_unparsed: true, ..host }));
            }
        }
    }
    unparsed
}

/// What a word names, or else the addresses inside it, as in `VIP:10.0.0.1` or `10.0.0.1/10.0.0.2`.
fn items_in(word: &str) -> Vec<Item> {
    if let Ok(item) = Item::parse(word.trim_end_matches('.')) {
        return vec![item];
    }
    let numbers =
        word.split(|c: char| !c.is_ascii_digit() && c != '.').map(|part| part.trim_matches('.'));
    let ipv4 = numbers.filter(|part| part.parse::<Ipv4Addr>().is_ok());
    let ipv6 = word.split('/').flat_map(|part| {
        let without_label = part.split_once(':').map(|(_, rest)| rest);
        let readings = [Some(part), part.strip_suffix(':'), without_label];
        readings.into_iter().flatten().find(|text| text.parse::<Ipv6Addr>().is_ok())
    });
    ipv4.chain(ipv6).filter_map(|address| Item::parse(address).ok()).collect()
}
