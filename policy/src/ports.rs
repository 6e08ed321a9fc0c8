//! Sets of port numbers, as annotations list them.
//!
//! Annotations such as the opaque ports use them, and so do the rules of an AuthorizationPolicy.

use std::{fmt, ops::RangeInclusive, str::FromStr};

use serde::{Deserialize, Serialize, de};

use crate::cidr::lookalike;

/// A port, or a range of them such as `8000-8100`. Never empty, and never holds port 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortRange(u16, u16);

/// A set of ports, held as sorted ranges that neither overlap nor touch.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortSet(Vec<PortRange>);

impl PortRange {
    /// None if the range is backwards, or starts at 0.
    pub fn new(first: u16, last: u16) -> Option<Self> {
        (1..=last).contains(&first).then_some(Self(first, last))
    }

    /// The ports in it.
    pub fn ports(self) -> RangeInclusive<u16> {
        self.0..=self.1
    }
}

impl PortSet {
    /// The set with no port.
    pub const EMPTY: &Self = &Self(Vec::new());

    /// Reads a comma-separated list of ports, ranges, and the names that `named` knows.
    /// Bad entries are left out, and the reason for each is returned.
    pub fn read(text: &str, named: impl Fn(&str) -> Option<u16>) -> (Self, Vec<String>) {
        let mut errors = Vec::new();
        let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        let ranges = entries.filter_map(|entry| {
            let by_name = named(entry).and_then(|port| PortRange::new(port, port));
            by_name.or_else(|| entry.parse().map_err(|error| errors.push(error)).ok())
        });
        (ranges.collect(), errors)
    }

    /// Whether the set has no port.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether `port` is in the set.
    pub fn contains(&self, port: u16) -> bool {
        let index = self.0.partition_point(|range| range.1 < port);
        self.0.get(index).is_some_and(|range| range.0 <= port)
    }

    /// The ranges in order.
    pub fn ranges(&self) -> impl Iterator<Item = RangeInclusive<u16>> + '_ {
        self.0.iter().map(|range| range.ports())
    }
}

impl FromIterator<PortRange> for PortSet {
    fn from_iter<I: IntoIterator<Item = PortRange>>(ranges: I) -> Self {
        let mut ranges = Vec::from_iter(ranges);
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let joins = next.0 - 1 <= kept.1;
            if joins {
                kept.1 = kept.1.max(next.1);
            }
            joins
        });
        Self(ranges)
    }
}

impl FromStr for PortRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(character) = text.chars().find_map(lookalike) {
            return Err(format!("{text:?} contains {character}"));
        }
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let ends = first.trim().parse().ok().zip(last.trim().parse().ok());
        ends.and_then(|(first, last)| Self::new(first, last)).ok_or_else(|| {
            format!("{text:?} is not a port from 1 to 65535, nor a range such as 8000-8100")
        })
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self(first, last) if first == last => write!(f, "{first}"),
            Self(first, last) => write!(f, "{first}-{last}"),
        }
    }
}

impl fmt::Display for PortSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(PortRange::to_string).collect::<Vec<_>>().join(","))
    }
}

impl Serialize for PortRange {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self(first, last) if first == last => serializer.serialize_u16(first),
            _ => serializer.collect_str(self),
        }
    }
}

impl<'de> Deserialize<'de> for PortRange {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected a port, or a range such as 8000-8100")]
        enum Written {
            Number(i64),
            Text(String),
        }
        let text = match Written::deserialize(deserializer)? {
            Written::Number(number) => number.to_string(),
            Written::Text(text) => text,
        };
        text.parse().map_err(de::Error::custom)
    }
}

impl schemars::JsonSchema for PortRange {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "PortRange".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        let port = "([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])";
        schemars::json_schema!({
            "x-kubernetes-int-or-string": true,
            "minimum": 1,
            "maximum": 65535,
            "pattern": format!("^{port}(-{port})?$"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_takes_ports_ranges_and_names_and_survives_bad_entries() {
        let text = " 25, 8000 - 8100,,8101,db,65535, 0,9-8,70000,1\u{2013}2,web";
        let (set, errors) = PortSet::read(text, |name| (name == "db").then_some(5432));
        assert_eq!(set.to_string(), "25,5432,8000-8101,65535");
        assert_eq!([24, 25, 8101, 8102].map(|port| set.contains(port)), [false, true, true, false]);
        assert_eq!(errors.len(), 5);
        assert!(errors[3].contains("an en dash"), "{errors:?}");
    }
}
