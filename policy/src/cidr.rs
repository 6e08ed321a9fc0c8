//! Address ranges as operators write them.
//!
//! Every range in a flag or a resource is parsed here, so that a mistake gets the same error
//! everywhere.

use std::{fmt, net::IpAddr, ops::Deref, str::FromStr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize, de};

/// A network with no host bits set. A bare address means that one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cidr(IpNet);

/// Why a text is not a [`Cidr`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum CidrError {
    #[error("the entry is blank; expected a CIDR such as 10.0.121.0/24")]
    Blank,
    #[error("{text:?} contains {character}")]
    Lookalike { text: String, character: String },
    #[error("{0:?} is not a CIDR such as 10.0.121.0/24, nor an IP address")]
    Address(String),
    #[error("{text:?} needs a prefix length from 0 to {max}")]
    Length { text: String, max: u8 },
    #[error("{0} has host bits set; write {net} for the network or {addr} for the one address", net = .0.trunc(), addr = .0.addr())]
    HostBits(IpNet),
    #[error("{0:?} is an IPv4-mapped address, which never appears in a packet; write it as IPv4")]
    Mapped(String),
}

/// Names a character that word processors and web pages put in place of an ASCII one.
pub fn lookalike(character: char) -> Option<String> {
    let (name, fix) = match character {
        '\u{2013}' => ("an en dash", "write -"),
        '\u{2014}' => ("an em dash", "write -"),
        '\u{2010}'..='\u{2012}' | '\u{2212}' => ("a typographic dash", "write -"),
        '\u{2022}' => ("a bullet", "write -"),
        '\u{2018}' | '\u{2019}' => ("a curly quote", "write '"),
        '\u{201c}'..='\u{201e}' => ("a curly quote", "write \""),
        '\u{a0}' | '\u{2007}' | '\u{202f}' => ("a no-break space", "write a plain space"),
        '\u{200b}'..='\u{200d}' | '\u{feff}' => ("a zero-width character", "delete it"),
        _ => return None,
    };
    Some(format!("{name} (U+{:04X}); {fix}", u32::from(character)))
}

impl FromStr for Cidr {
    type Err = CidrError;

    fn from_str(text: &str) -> Result<Self, CidrError> {
        let text = text.trim();
        if text.is_empty() {
            return Err(CidrError::Blank);
        }
        if let Some(character) = text.chars().find_map(lookalike) {
            return Err(CidrError::Lookalike { text: text.into(), character });
        }
        let (address, length) = text.split_once('/').map_or((text, None), |(a, l)| (a, Some(l)));
        let address: IpAddr = address.parse().map_err(|_| CidrError::Address(text.into()))?;
        if address.to_canonical() != address {
            return Err(CidrError::Mapped(text.into()));
        }
        let host = IpNet::from(address);
        let Some(length) = length else { return Ok(Self(host)) };
        let net = Some(length)
            .filter(|length| length.bytes().all(|b| b.is_ascii_digit()))
            .and_then(|length| IpNet::new(address, length.parse().ok()?).ok())
            .ok_or_else(|| CidrError::Length { text: text.into(), max: host.max_prefix_len() })?;
        if net.trunc() == net { Ok(Self(net)) } else { Err(CidrError::HostBits(net)) }
    }
}

impl From<IpNet> for Cidr {
    fn from(net: IpNet) -> Self {
        Self(net.trunc())
    }
}

impl Deref for Cidr {
    type Target = IpNet;

    fn deref(&self) -> &IpNet {
        &self.0
    }
}

impl fmt::Display for Cidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Serialize for Cidr {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Cidr {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = Option::<String>::deserialize(deserializer)?;
        text.unwrap_or_default().parse().map_err(de::Error::custom)
    }
}

impl schemars::JsonSchema for Cidr {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Cidr".into()
    }

    /// A pattern, since Kubernetes 1.29 has no CIDR functions in its validation rules.
    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        let byte = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])";
        let v4 = format!(r"({byte}\.){{3}}{byte}(/(3[0-2]|[12]?[0-9]))?");
        let v6 = "[0-9a-fA-F]*:[0-9a-fA-F:.]*(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?";
        schemars::json_schema!({"type": "string", "maxLength": 49, "pattern": format!("^({v4}|{v6})$")})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn networks_and_bare_addresses_parse() {
        for (text, want) in [
            ("10.0.121.0/24", "10.0.121.0/24"),
            (" 10.0.121.215\r", "10.0.121.215/32"),
            ("FD00:10::/64", "fd00:10::/64"),
            ("fd00::1", "fd00::1/128"),
            ("0.0.0.0/0", "0.0.0.0/0"),
        ] {
            assert_eq!(text.parse::<Cidr>().unwrap().to_string(), want);
        }
    }

    #[test]
    fn each_mistake_is_named() {
        for (text, cause) in [
            (" ", "blank"),
            ("10.0.121.0/33", "from 0 to 32"),
            ("10.0.121.0/+8", "from 0 to 32"),
            ("fd00::/129", "from 0 to 128"),
            ("10.0.121.5/24", "write 10.0.121.0/24 for the network or 10.0.121.5"),
            ("010.0.121.0/24", "not a CIDR"),
            ("bar.onprem", "not a CIDR"),
            ("::ffff:10.0.0.1", "IPv4-mapped"),
            ("\u{201c}10.0.0.0/8\u{201d}", "a curly quote (U+201C)"),
        ] {
            let message = text.parse::<Cidr>().unwrap_err().to_string();
            assert!(message.contains(cause), "{text}: {message}");
        }
    }
}
