//! Between an AuthorizationPolicy and the protocol's form of it.
//!
//! It is the part of [`super::convert`] for that one kind.

use rhumb_policy::{Allow, AuthorizationSpec, Enforcement};

use super::{
    fields::{decode_selector, encode_selector, parsed, texts},
    wire,
};

pub(crate) fn encode(spec: &AuthorizationSpec) -> wire::AuthorizationPolicy {
    wire::AuthorizationPolicy {
        pod_selector: Some(encode_selector(&spec.pod_selector)),
        ports: texts(&spec.ports),
        service_accounts: spec.allow.service_accounts.clone(),
        namespaces: spec.allow.namespaces.clone(),
        cidrs: texts(&spec.allow.cidrs),
        audit: spec.mode == Enforcement::Audit,
    }
}

/// Never fails, since a policy that was skipped would leave its ports open. One that a later
/// release wrote allows nobody wherever it might apply.
pub(crate) fn decode(policy: wire::AuthorizationPolicy) -> AuthorizationSpec {
    let selector = decode_selector(policy.pod_selector.unwrap_or_default());
    let ports = parsed(&policy.ports);
    let allow = match selector.as_ref().and(ports.as_ref()) {
        Ok(_) => Allow {
            service_accounts: policy.service_accounts,
            namespaces: policy.namespaces,
            cidrs: policy.cidrs.iter().flat_map(|cidr| cidr.parse()).collect(),
        },
        Err(cause) => {
            tracing::warn!(cause, "cannot read an AuthorizationPolicy, so it allows nobody");
            Allow::default()
        }
    };
    AuthorizationSpec {
        pod_selector: selector.unwrap_or_default(),
        ports: ports.unwrap_or_default(),
        allow,
        mode: if policy.audit { Enforcement::Audit } else { Enforcement::Enforce },
    }
}
