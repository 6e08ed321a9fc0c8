//! Who a pod is, and whether it has to prove it.
//!
//! An [`Identity`] is a namespace and a ServiceAccount. Certificates carry it as a SPIFFE ID, and
//! AuthorizationPolicies name callers by it.

use std::{
    collections::HashSet,
    fmt,
    str::FromStr,
    sync::{LazyLock, Mutex, PoisonError},
};

use arcstr::ArcStr;

use crate::domain::Domain;

/// A ServiceAccount, written `namespace/name`. Equal ones share their text.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Identity(ArcStr);

/// Whether traffic between pods uses mTLS, from the weakest to the strongest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum MtlsMode {
    /// Never.
    Off,
    /// Between pods that both accept it. Others get in as plaintext.
    #[default]
    Permissive,
    /// Between pods that both accept it. Plaintext TCP is refused.
    Strict,
}

impl Identity {
    /// Fails if either part is no Kubernetes name.
    pub fn new(namespace: &str, service_account: &str) -> Result<Self, String> {
        match [namespace, service_account].into_iter().find(|part| !is_name(part)) {
            Some(part) => Err(format!("{part:?} is not a Kubernetes name")),
            None => Ok(Self(interned(&format!("{namespace}/{service_account}")))),
        }
    }

    /// Parses `spiffe://TRUST_DOMAIN/ns/NAMESPACE/sa/NAME`. Another trust domain's is an error.
    pub fn from_uri(uri: &str, trust_domain: &Domain) -> Result<Self, String> {
        let parts = (uri.strip_prefix("spiffe://"))
            .and_then(|rest| rest.strip_prefix(trust_domain.as_str())?.strip_prefix("/ns/"))
            .and_then(|rest| rest.split_once("/sa/"));
        parts.and_then(|(namespace, name)| Self::new(namespace, name).ok()).ok_or_else(|| {
            format!("{uri:?} is not of the form spiffe://{trust_domain}/ns/NAMESPACE/sa/NAME")
        })
    }

    /// The SPIFFE ID.
    pub fn uri(&self, trust_domain: &Domain) -> String {
        format!("spiffe://{trust_domain}/ns/{}/sa/{}", self.namespace(), self.service_account())
    }

    /// The namespace.
    pub fn namespace(&self) -> &str {
        self.0.split_once('/').map_or("", |(namespace, _)| namespace)
    }

    /// The ServiceAccount's name.
    pub fn service_account(&self) -> &str {
        self.0.split_once('/').map_or("", |(_, name)| name)
    }
}

/// Whether this can name a namespace or a ServiceAccount, and so be a segment of a SPIFFE ID.
pub(crate) fn is_name(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    text.len() <= 253
        && text.starts_with(is_plain)
        && text.chars().all(|c| is_plain(c) || c == '-' || c == '.')
}

fn interned(text: &str) -> ArcStr {
    static ALL: LazyLock<Mutex<HashSet<ArcStr>>> = LazyLock::new(Mutex::default);
    let mut all = ALL.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(known) = all.get(text) {
        return known.clone();
    }
    // Those that nobody holds go when the table is full, and it is left at least half empty.
    if all.len() == all.capacity() {
        all.retain(|known| ArcStr::strong_count(known) > Some(1));
        let held = all.len();
        all.reserve(held);
    }
    let new = ArcStr::from(text);
    all.insert(new.clone());
    new
}

impl FromStr for Identity {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts =
            text.split_once('/').ok_or_else(|| format!("{text:?} is not NAMESPACE/NAME"))?;
        Self::new(parts.0, parts.1)
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl FromStr for MtlsMode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        [Self::Off, Self::Permissive, Self::Strict]
            .into_iter()
            .find(|mode| mode.to_string().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| format!("{text:?} is not off, permissive or strict"))
    }
}

impl fmt::Display for MtlsMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Off => "off",
            Self::Permissive => "permissive",
            Self::Strict => "strict",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_exact_spiffe_id_of_the_trust_domain_is_an_identity() {
        let (domain, web) = ("cluster.local".parse().unwrap(), Identity::new("sa", "web").unwrap());
        assert_eq!(web.uri(&domain), "spiffe://cluster.local/ns/sa/sa/web");
        let parsed = Identity::from_uri(&web.uri(&domain), &domain).unwrap();
        assert!(ArcStr::ptr_eq(&parsed.0, &web.0));
        for uri in [
            "spiffe://cluster.local.example/ns/shop/sa/web",
            "spiffe://other/ns/shop/sa/web",
            "https://cluster.local/ns/shop/sa/web",
            "spiffe://cluster.local/ns/shop/sa/web/more",
            "spiffe://cluster.local/ns/shop/sa/..",
            "spiffe://cluster.local/ns//sa/web",
            "spiffe://cluster.local/ns/shop/sa/web?x",
        ] {
            assert!(Identity::from_uri(uri, &domain).is_err(), "{uri}");
        }
    }
}
