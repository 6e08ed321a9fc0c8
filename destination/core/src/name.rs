//! How objects are named and told apart.
//!
//! A [`Name`] is the key of every object in the snapshot. A [`Uid`] tells a new object from an older
//! one of the same name.

use std::{fmt, str::FromStr};

use arcstr::ArcStr;

/// An object's name: `namespace/name`, or just `name` where the kind has no namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(
    // One word, since an agent holds four of these for every pod of the cluster.
    ArcStr,
);

impl Name {
    /// The name of an object in a namespace.
    pub fn new(namespace: &str, name: &str) -> Self {
        Self(format!("{namespace}/{name}").into())
    }

    /// The whole name.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The namespace, or nothing.
    pub fn namespace(&self) -> &str {
        &self.0[..self.0.bytes().position(|byte| byte == b'/').unwrap_or_default()]
    }

    /// The name without its namespace.
    pub fn local(&self) -> &str {
        self.0.split_once('/').map_or(&self.0, |(_, name)| name)
    }

    /// Whether `part` is safe as one part of a name, in logs, metrics and URLs alike.
    pub fn is_valid_part(part: &str) -> bool {
        (1..=253).contains(&part.len())
            && part.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._".contains(&b))
    }
}

impl From<&str> for Name {
    fn from(whole: &str) -> Self {
        Self(whole.into())
    }
}

impl FromStr for Name {
    type Err = String;

    /// Parses `namespace/name`.
    fn from_str(text: &str) -> Result<Self, String> {
        text.split_once('/')
            .filter(|(namespace, name)| Self::is_valid_part(namespace) && Self::is_valid_part(name))
            .map(|_| text.into())
            .ok_or_else(|| format!("{text:?} is not NAMESPACE/NAME, such as shop/test"))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// A digest of a UID, which tells a pod from an earlier one with the same name or address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Uid(pub u64);

impl From<&str> for Uid {
    fn from(uid: &str) -> Self {
        Self::of_bytes(uid.as_bytes())
    }
}

impl Uid {
    /// FNV-1a, which unlike the standard hasher is the same in every release.
    pub fn of_bytes(bytes: &[u8]) -> Self {
        Self(bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        }))
    }
}
