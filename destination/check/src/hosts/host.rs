//! Lists of hosts outside the cluster: a plain list, hosts file, zone file or spreadsheet export.
//!
//! Every format is parsed to the same [`Host`], which the collision check and `reserve` then use.

use std::fmt;

use rhumb_policy::{Cidr, Domain};

use super::item::{Item, Ports};

/// The longest line of a list, and the longest value in JSON. It has room for 60,000 addresses.
pub(crate) const MAX_LINE_BYTES: usize = 1 << 20;

/// A host or network outside the cluster that pods may call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    /// What it is called, if anything.
    pub(crate) label: Option<String>,
    /// Its whole DNS name. A short one is only a label, since a search list completes it.
    pub(crate) name: Option<Domain>,
    /// The short names that its line of a hosts file also gives it.
    pub(crate) other_names: Vec<String>,
    /// Whether it stands for every name under `name`.
    pub(crate) is_wildcard: bool,
    /// None until the name has been looked up.
    pub(crate) range: Option<Cidr>,
    /// The ports that it is called on. None listed means any.
    pub(crate) ports: Vec<Ports>,
    /// Who mentions it.
    pub(crate) source: String,
    /// Whether it comes from the cluster, and not from the user.
    pub(crate) is_mentioned: bool,
    /// Whether it is only a range that a NetworkPolicy allows, and may have no host in it.
    pub(crate) is_presumed: bool,
    /// Whether it stands in a file outside the fields that were understood, and may be only a remark.
    pub(crate) is_unparsed: bool,
}

/// A line, from 1, and what is wrong with it.
pub(crate) type LineError = (usize, String);

/// A host, and its line.
pub(crate) type Found = (usize, Host);

impl Host {
    /// Parses one address, range, name or URL, with or without a port.
    pub fn parse(text: &str) -> Result<Vec<Self>, String> {
        let source = |host| Self { source: "the command line".into(), ..host };
        Ok(Self::of(None, Item::parse(text)?).into_iter().map(source).collect())
    }

    pub(crate) fn new(label: Option<&str>, range: Option<Cidr>, ports: &[Ports]) -> Self {
        let name = label.and_then(|label| label.parse::<Domain>().ok());
        let is_wildcard = label.is_some_and(|label| label.starts_with("*."));
        Self {
            is_wildcard,
            label: name.as_ref().map(Domain::as_str).or(label).map(String::from),
            name: name.filter(|name| is_wildcard || name.as_str().contains('.')),
            other_names: Vec::new(),
            range,
            ports: ports.into(),
            source: String::new(),
            is_mentioned: false,
            is_presumed: false,
            is_unparsed: false,
        }
    }

    /// A host for each range of `item`, or one that is yet to be looked up.
    pub(crate) fn of(label: Option<&str>, item: Item) -> Vec<Self> {
        match item {
            Item::Name(name, ports) => vec![Self::new(Some(name.as_str()), None, &ports)],
            Item::Ranges(ranges, ports) => {
                ranges.into_iter().map(|range| Self::new(label, Some(range), &ports)).collect()
            }
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.label, self.range) {
            (Some(label), _) => f.write_str(label),
            (None, Some(range)) => f.write_str(&short(range)),
            (None, None) => Ok(()),
        }
    }
}

/// A range as people write it: one address has no prefix length.
pub(crate) fn short(range: Cidr) -> String {
    match range.prefix_len() == range.max_prefix_len() {
        true => range.addr().to_string(),
        false => range.to_string(),
    }
}
