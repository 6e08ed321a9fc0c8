//! The `AuthorizationPolicy` resource: who may connect to a pod.
//!
//! This crate only parses and validates it. `rhumb-destination-core` applies it to a pod and a caller.

use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    cidr::Cidr,
    error::FieldError,
    identity::{Identity, is_name},
    ports::PortRange,
    selector::Selector,
};

/// Who may open TCP connections to some pods of this namespace. Policies add up.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct AuthorizationSpec {
    /// The pods that the policy protects. Empty means all in the namespace.
    pub pod_selector: Selector,
    /// Their own ports, as numbers or ranges such as 8000-8100. Empty means all.
    #[schemars(length(max = 256))]
    pub ports: Vec<PortRange>,
    /// Who is let in. Empty means nobody.
    pub allow: Allow,
    /// With enforce, the default, other callers are refused. With audit they are only logged.
    pub mode: Enforcement,
}

/// Callers. One that matches any entry is let in.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Allow {
    /// NAMESPACE/NAME, or NAME in the policy's namespace. Only an mTLS caller can match.
    #[schemars(length(max = 4096))]
    #[schemars(inner(length(max = 317), pattern(r"^([a-z0-9][a-z0-9-]*/)?[a-z0-9][a-z0-9.-]*$")))]
    pub service_accounts: Vec<String>,
    /// Namespaces, or * for all. Only an mTLS caller can match.
    #[schemars(length(max = 4096), inner(length(max = 63), pattern(r"^(\*|[a-z0-9][a-z0-9-]*)$")))]
    pub namespaces: Vec<String>,
    /// Source addresses, with mTLS or without.
    #[schemars(length(max = 4096))]
    pub cidrs: Vec<Cidr>,
}

/// What happens to a caller that is not allowed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs, reason = "documented variants make a schema that Kubernetes refuses")]
pub enum Enforcement {
    #[default]
    Enforce,
    Audit,
}

impl AuthorizationSpec {
    /// Checks what the types cannot.
    pub fn validate(&self) -> Result<(), FieldError> {
        self.pod_selector.validate("spec.podSelector")?;
        let check = |field: &str, list: &[String], form: &str, is_good: fn(&str) -> bool| {
            list.iter().position(|entry| !is_good(entry)).map_or(Ok(()), |i| {
                let cause = format!("{:?} is not {form}", list[i]);
                Err(FieldError { path: format!("spec.allow.{field}[{i}]"), cause })
            })
        };
        let Allow { service_accounts, namespaces, .. } = &self.allow;
        check("serviceAccounts", service_accounts, "NAME or NAMESPACE/NAME", |entry| {
            entry.splitn(2, '/').all(is_name)
        })?;
        check("namespaces", namespaces, "a namespace or *", |entry| entry == "*" || is_name(entry))
    }

    /// Whether the policy is about this port.
    pub fn covers(&self, port: u16) -> bool {
        self.ports.is_empty() || self.ports.iter().any(|range| range.ports().contains(&port))
    }
}

impl Allow {
    /// Whether a policy in `namespace` lets this caller in. A plaintext caller has no identity.
    pub fn matches(&self, namespace: &str, caller: Option<&Identity>, source: IpAddr) -> bool {
        let is_listed = |caller: &Identity| {
            let account = (caller.namespace(), caller.service_account());
            self.namespaces.iter().any(|entry| entry == "*" || entry == account.0)
                || (self.service_accounts.iter())
                    .any(|entry| entry.split_once('/').unwrap_or((namespace, entry)) == account)
        };
        caller.is_some_and(is_listed) || self.cidrs.iter().any(|cidr| cidr.contains(&source))
    }
}
