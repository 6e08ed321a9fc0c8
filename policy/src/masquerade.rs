//! ip-masq-agent's configuration: which destinations see the node's address instead of the pod's.
//!
//! rhumb can take over that job on a node. This module parses the file; the agent writes the rules.

use ipnet::IpNet;
use serde::{Deserialize, de};

use crate::{cidr::Cidr, ipset::IpSet};

const PRIVATE: [&str; 3] = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"];
const LINK_LOCAL: [&str; 2] = ["169.254.0.0/16", "fe80::/10"];
const EVERYTHING: [&str; 2] = ["0.0.0.0/0", "::/0"];
const KEYS: [&str; 6] = [
    "nonMasqueradeCIDRs",
    "masqueradeCIDRs",
    "masqLinkLocal",
    "masqLinkLocalIPv6",
    "resyncInterval",
    "cidrLimit",
];

/// One file, or several merged.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MasqueradeConfig {
    exempt: Vec<Cidr>,
    /// Our own addition: ranges to masquerade inside an exempt one.
    masqueraded: Vec<Cidr>,
    /// For IPv4, and for IPv6.
    link_local: [bool; 2],
    unknown_keys: Vec<String>,
}

impl MasqueradeConfig {
    /// Lists merge by union and flags by OR. With no file at all, the private ranges are exempt.
    pub fn merge(files: impl IntoIterator<Item = Self>) -> Self {
        let merged = files.into_iter().reduce(|mut all, one| {
            all.exempt.extend(one.exempt);
            all.masqueraded.extend(one.masqueraded);
            all.unknown_keys.extend(one.unknown_keys);
            all.link_local = [0, 1].map(|family| all.link_local[family] || one.link_local[family]);
            all
        });
        merged.unwrap_or_else(|| Self {
            exempt: PRIVATE.iter().flat_map(|net| net.parse()).collect(),
            ..Self::default()
        })
    }

    /// The keys that were ignored, as ip-masq-agent ignores them.
    pub fn unknown_keys(&self) -> &[String] {
        &self.unknown_keys
    }

    /// The destinations to masquerade. The most specific range decides, and a tie masquerades.
    ///
    /// IPv6 is left alone unless the configuration mentions it: a file written for IPv4 would
    /// otherwise masquerade all IPv6, from pod to pod too.
    pub fn destinations(&self) -> IpSet {
        let has_ipv6 = self.link_local[1] || self.exempt.iter().any(|cidr| cidr.addr().is_ipv6());
        let mut rules: Vec<(IpNet, bool)> = Vec::new();
        for family in 0..1 + usize::from(has_ipv6) {
            rules.extend(EVERYTHING[family].parse().map(|net| (net, true)));
            rules.extend(
                LINK_LOCAL[family]
                    .parse()
                    .ok()
                    .filter(|_| !self.link_local[family])
                    .map(|net| (net, false)),
            );
        }
        rules.extend(self.exempt.iter().map(|cidr| (**cidr, false)));
        rules.extend(self.masqueraded.iter().map(|cidr| (**cidr, true)));
        rules.sort_by_key(|(net, _)| net.prefix_len());
        rules.into_iter().fold(IpSet::default(), |set, (net, masqueraded)| match masqueraded {
            true => set.union(&net.into()),
            false => set.without(&net.into()),
        })
    }
}

/// Keys are read in any letter case, as Go reads them.
impl<'de> Deserialize<'de> for MasqueradeConfig {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Keys;

        impl<'de> de::Visitor<'de> for Keys {
            type Value = MasqueradeConfig;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("a map with keys such as nonMasqueradeCIDRs")
            }

            fn visit_map<A: de::MapAccess<'de>>(
                self,
                mut map: A,
            ) -> Result<MasqueradeConfig, A::Error> {
                let mut config = MasqueradeConfig::default();
                let mut has_known_key = false;
                while let Some(key) = map.next_key()? {
                    let index = match key {
                        Key::Known(index) => index,
                        Key::Unknown(key) => {
                            config.unknown_keys.push(key);
                            map.next_value::<de::IgnoredAny>()?;
                            continue;
                        }
                    };
                    has_known_key = true;
                    match index {
                        0 => config
                            .exempt
                            .extend(map.next_value::<Option<Vec<Cidr>>>()?.unwrap_or_default()),
                        1 => config
                            .masqueraded
                            .extend(map.next_value::<Option<Vec<Cidr>>>()?.unwrap_or_default()),
                        2 | 3 => {
                            config.link_local[index - 2] |=
                                map.next_value::<Option<bool>>()?.unwrap_or_default()
                        }
                        _ => {
                            map.next_value::<de::IgnoredAny>()?;
                        }
                    }
                }
                // That is some other file, and would masquerade everything.
                match config.unknown_keys.first().filter(|_| !has_known_key) {
                    Some(key) => Err(de::Error::unknown_field(key, &KEYS)),
                    None => Ok(config),
                }
            }
        }

        deserializer.deserialize_map(Keys)
    }
}

/// A key that is at least this like a known one is taken for a slip of it. The same key scores 1.
const NEAR_MISS: f64 = 0.6;

enum Key {
    /// An index into [`KEYS`].
    Known(usize),
    Unknown(String),
}

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let key = String::deserialize(deserializer)?;
        if let Some(index) = KEYS.iter().position(|known| known.eq_ignore_ascii_case(&key)) {
            return Ok(Self::Known(index));
        }
        let is_near = |known: &&str| {
            key.len() <= 2 * known.len()
                && strsim::normalized_damerau_levenshtein(
                    &known.to_lowercase(),
                    &key.to_lowercase(),
                ) >= NEAR_MISS
        };
        match KEYS.iter().any(is_near) {
            true => Err(de::Error::unknown_field(&key, &KEYS)),
            false => Ok(Self::Unknown(key)),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn masquerades(files: &[Value], addresses: &str) -> String {
        let files = files.iter().map(|file| MasqueradeConfig::deserialize(file).unwrap());
        let set = MasqueradeConfig::merge(files).destinations();
        addresses
            .split(' ')
            .filter(|address| set.contains(address.parse().unwrap()))
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[test]
    fn the_defaults_apply_only_with_no_file() {
        let addresses = "10.1.1.1 192.168.1.1 169.254.1.1 198.51.100.1 fd00::1";
        assert_eq!(masquerades(&[], addresses), "198.51.100.1");
        assert_eq!(masquerades(&[json!({})], addresses), "10.1.1.1 192.168.1.1 198.51.100.1");
    }

    #[test]
    fn files_add_up_and_the_most_specific_range_decides() {
        let files = [
            json!({"NonMasqueradeCIDRs": ["10.0.0.0/8", "fd00::/16"], "MASQLINKLOCAL": true, "resyncInterval": "60s"}),
            json!({"nonmasqueradecidrs": ["10.1.1.0/24"], "masqueradeCIDRs": ["10.1.0.0/16"], "masqLinkLocal": false}),
        ];
        let addresses = "10.2.0.1 10.1.0.1 10.1.1.1 169.254.1.1 fd00::1 fd01::1 fe80::1";
        assert_eq!(masquerades(&files, addresses), "10.1.0.1 169.254.1.1 fd01::1");
    }
}
