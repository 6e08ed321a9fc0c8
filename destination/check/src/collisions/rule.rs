//! The line of an OutboundPolicy that fixes one collision.
//!
//! A finding quotes it, and [`crate::fix`] merges all of them into one policy.

use std::fmt;

use rhumb_destination_core::domain_for;
use rhumb_policy::Cidr;

use super::evaluate::HostVerdict;
use crate::hosts::host::short;

/// One line of a policy.
pub(crate) enum Rule<'a> {
    Domain(&'a str),
    Exclude(Cidr),
}

impl<'a> Rule<'a> {
    /// A name is the better rule, since it takes no address from a Service.
    pub(crate) fn of(verdict: &HostVerdict<'a>) -> Option<Self> {
        match &verdict.host.name {
            _ if verdict.is_of_pods() => None,
            Some(name) if verdict.host.is_wildcard => Some(Self::Domain(name.as_str())),
            Some(name) => Some(Self::Domain(domain_for(name))),
            None if verdict.is_pinned() => None,
            None => verdict.host.range.map(Self::Exclude),
        }
    }
}

impl fmt::Display for Rule<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Domain(domain) => write!(f, "externalDomains: [{domain}]"),
            Self::Exclude(range) => write!(f, "exclude: [{{cidr: {}}}]", short(*range)),
        }
    }
}
