//! The `OutboundPolicy` resource: which addresses belong to the network outside the cluster.
//!
//! This crate only parses and validates it. `rhumb-destination-core` merges the policies with the
//! flags, and classifies by the result.

use std::{fmt, net::IpAddr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{cidr::Cidr, domain::Domain, error::FieldError, ipset::IpSet, selector::Selector};

/// Which addresses belong to the network outside the cluster, and for which pods.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct OutboundSpec {
    /// The namespaces whose pods the policy applies to. Empty means all.
    pub namespace_selector: Selector,
    /// The pods that the policy applies to. Empty means all.
    pub pod_selector: Selector,
    /// Addresses that lead out of the cluster, even where a Service has the same address.
    pub exclude: Vec<Exclusion>,
    /// Domains whose names lead out of the cluster, even where a Service has the same address.
    pub external_domains: Vec<Domain>,
    /// Accept exclusions that cover a whole Service range.
    pub shadow_all_services: bool,
    /// Show the external host the pod's address instead of the node's.
    pub keep_pod_address: bool,
    /// Hide these flows' destination from kube-proxy's filter, and so from NetworkPolicy too.
    pub cloak: bool,
}

/// A range of external addresses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an entry such as `cidr: 10.0.121.0/24`")]
pub struct Exclusion {
    /// A CIDR, or one address.
    pub cidr: Cidr,
    /// Parts of the CIDR that stay with the cluster.
    #[serde(default)]
    pub except: Vec<Cidr>,
}

impl OutboundSpec {
    /// Checks what the types cannot.
    pub fn validate(&self) -> Result<(), FieldError> {
        self.namespace_selector.validate("spec.namespaceSelector")?;
        self.pod_selector.validate("spec.podSelector")?;
        for (i, Exclusion { cidr, except }) in self.exclude.iter().enumerate() {
            if let Some(j) = except.iter().position(|hole| hole == cidr || !cidr.contains(&**hole))
            {
                return Err(FieldError {
                    path: format!("spec.exclude[{i}].except[{j}]"),
                    cause: format!("{} is not a smaller range inside {cidr}", except[j]),
                });
            }
        }
        Ok(())
    }

    /// Whether the policy applies to every pod.
    pub fn selects_all(&self) -> bool {
        self.namespace_selector.is_empty() && self.pod_selector.is_empty()
    }

    /// Whether the policy's `cloak` and `keepPodAddress` reach an address. A name can lead to any.
    pub fn reaches(&self, address: IpAddr) -> bool {
        !self.external_domains.is_empty()
            || self.exclude.iter().any(|exclusion| exclusion.contains(address))
    }

    /// Every address that the policy excludes.
    pub fn excluded(&self) -> IpSet {
        let (whole, with_holes): (Vec<_>, Vec<_>) =
            self.exclude.iter().partition(|one| one.except.is_empty());
        let whole = whole.into_iter().map(|one| *one.cidr).collect();
        IpSet::union_of(with_holes.into_iter().map(Exclusion::addresses).chain([whole]))
    }
}

impl Exclusion {
    /// Whether `address` is inside the CIDR and outside every exception.
    pub fn contains(&self, address: IpAddr) -> bool {
        self.cidr.contains(&address) && !self.except.iter().any(|hole| hole.contains(&address))
    }

    /// The CIDR less its exceptions.
    pub fn addresses(&self) -> IpSet {
        IpSet::from(*self.cidr).without(&self.except.iter().map(|hole| **hole).collect())
    }
}

impl From<Cidr> for Exclusion {
    fn from(cidr: Cidr) -> Self {
        Self { cidr, except: Vec::new() }
    }
}

impl fmt::Display for Exclusion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.cidr)?;
        for (i, hole) in self.except.iter().enumerate() {
            write!(f, "{} {hole}", if i == 0 { " except" } else { "," })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn spec(value: serde_json::Value) -> OutboundSpec {
        serde_json::from_value(value).unwrap()
    }

    #[test]
    fn an_exception_narrows_only_its_own_exclusion() {
        let spec = spec(json!({"exclude": [
            {"cidr": "10.0.121.0/24", "except": ["10.0.121.8/29"]},
            {"cidr": "10.0.121.9"},
        ]}));
        let excluded = [7, 8, 9, 16].map(|n| spec.excluded().contains([10, 0, 121, n].into()));
        assert_eq!(excluded, [true, false, true, true]);
    }

    #[test]
    fn an_exception_must_lie_strictly_inside() {
        for hole in ["10.0.122.0/29", "10.0.121.0/24", "10.0.0.0/8", "fd00::/64"] {
            let spec = spec(json!({"exclude": [{"cidr": "10.0.121.0/24", "except": [hole]}]}));
            assert_eq!(spec.validate().unwrap_err().path, "spec.exclude[0].except[0]", "{hole}");
        }
    }

    #[test]
    fn a_requirement_needs_the_values_its_operator_takes() {
        let spec =
            spec(json!({"podSelector": {"matchExpressions": [{"key": "a", "operator": "In"}]}}));
        assert_eq!(spec.validate().unwrap_err().path, "spec.podSelector.matchExpressions[0]");
    }
}
