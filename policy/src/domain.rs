//! DNS domains as operators write them.
//!
//! A [`Domain`] is a suffix that external names end in, or the trust domain of an identity.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::cidr::lookalike;

/// A domain in lower case, with no dot at either end.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Domain(String);

impl Domain {
    /// What precedes the domain in `name`, which is in the same form, if the domain ends it.
    pub fn prefix_of<'a>(&self, name: &'a str) -> Option<&'a str> {
        match name.strip_suffix(&self.0)? {
            "" => Some(""),
            prefix => prefix.strip_suffix('.'),
        }
    }

    /// Whether `name` is the domain, or under it.
    pub fn covers(&self, name: &str) -> bool {
        self.prefix_of(name).is_some()
    }

    /// The domain as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Domain {
    type Err = String;

    /// `onprem`, `.onprem`, `*.onprem` and `OnPrem.` are all the same.
    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().trim_start_matches("*.").trim_matches('.').to_ascii_lowercase();
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
        };
        if let Some(character) = name.chars().find_map(lookalike) {
            Err(format!("{text:?} contains {character}"))
        } else if name.parse::<crate::Cidr>().is_ok() {
            Err(format!("{text:?} is an address, not a domain; exclude it instead"))
        } else if name.len() > 253 || !name.split('.').all(is_label) {
            Err(format!(
                "{text:?} is not a domain such as corp.example; other scripts need the xn-- form"
            ))
        } else {
            Ok(Self(name))
        }
    }
}

impl TryFrom<String> for Domain {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl schemars::JsonSchema for Domain {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Domain".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"type": "string", "maxLength": 255, "pattern": r"^(\*?\.)?[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*\.?$"})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_domain_covers_whole_labels_however_it_is_written() {
        for text in ["onprem", ".onprem", "*.onprem", " OnPrem. "] {
            let domain: Domain = text.parse().unwrap();
            let covered = ["onprem", "a.b.onprem", "notonprem", "onprem.example"]
                .map(|name| domain.covers(name));
            assert_eq!(covered, [true, true, false, false]);
        }
        for text in ["", ".", "a..b", "a b", "10.0.121.215", "https://onprem", "on\u{2013}prem"] {
            assert!(text.parse::<Domain>().is_err(), "{text}");
        }
    }
}
