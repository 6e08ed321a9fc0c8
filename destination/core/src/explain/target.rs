//! Explaining a name: what the pod is told, and then where that leads.
//!
//! It parses what the user asked about, applies the DNS rewrite, and leaves the address to
//! [`super::address`].

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use rhumb_policy::Domain;

use super::{address::UnknownPod, explanation::Explanation};
use crate::{
    classify::Target,
    config::Config,
    dns::resolver::{Collision, DnsRewrite, Resolver},
    explain,
    name::Name,
    object::Protocol,
    snapshot::Snapshot,
};

/// What `explain` is asked about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ExplainTarget {
    /// An address.
    Address(Target),
    /// A name, its port and its transport.
    Name(Domain, u16, Protocol),
}

/// Why there is no explanation.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum ExplainError {
    #[error("--from: {0}")]
    Pod(#[from] UnknownPod),
    #[error("{0} is not the name of a ClusterIP, so its address has to come from DNS")]
    Unresolved(Domain),
    #[error("the pod is told that {0} does not exist: no ready pod has that locality name")]
    NoSuchName(Domain),
    #[error("the lookup fails: {0} names a Service that does not exist, at an excluded address")]
    Unsure(Domain),
}

impl ExplainTarget {
    /// Explains it. `resolved` is what DNS gives for a name that the snapshot cannot resolve.
    pub fn explain(
        &self,
        snapshot: &Snapshot,
        config: &Config,
        from: Option<&Name>,
        resolved: Option<IpAddr>,
    ) -> Result<Explanation, ExplainError> {
        let name = match self {
            Self::Address(target) => return Ok(explain(snapshot, config, from, *target)?),
            Self::Name(name, ..) => name,
        };
        let resolver = Resolver { snapshot, config, pod: from };
        let locality = config
            .settings
            .locality_domain
            .as_ref()
            .and_then(|domain| Some((domain.prefix_of(name.as_str())?, domain)));
        let service = resolver
            .search(name.as_str())
            .and_then(|(full, service)| Some((full, *service.cluster_ips.first()?)));
        let (full, address) = match (locality, service, resolved) {
            (Some((prefix, domain)), ..) => {
                let host = resolver
                    .hosts(prefix, domain)
                    .into_iter()
                    .next()
                    .ok_or_else(|| ExplainError::NoSuchName(name.clone()))?;
                (None, host.address)
            }
            (None, Some((full, address)), None) => (Some(full), address),
            (None, service, Some(address)) => {
                (Some(service.map_or_else(|| name.to_string(), |(full, _)| full)), address)
            }
            (None, None, None) => return Err(ExplainError::Unresolved(name.clone())),
        };
        self.explain_record(resolver, (full.as_deref(), address))
    }

    /// Explains a name by the address record that DNS gave for it, at the end of any CNAME chain.
    /// A record with no owner is one that the agent made itself.
    pub fn explain_record(
        &self,
        resolver: Resolver<'_>,
        (full, address): (Option<&str>, IpAddr),
    ) -> Result<Explanation, ExplainError> {
        let Resolver { snapshot, config, pod: from } = resolver;
        let (name, port, protocol) = match self {
            Self::Address(target) => return Ok(explain(snapshot, config, from, *target)?),
            Self::Name(name, port, protocol) => (name, *port, *protocol),
        };
        let (given, note) =
            match full.map_or(DnsRewrite::Same, |full| resolver.classify_record(full, address)) {
                DnsRewrite::Same => (address, None),
                DnsRewrite::Alias(alias) => (alias, None),
                DnsRewrite::Unsure => return Err(ExplainError::Unsure(name.clone())),
                DnsRewrite::Collision(service) => {
                    let name = full.and_then(|owner| owner.parse().ok()).unwrap_or(name.clone());
                    (address, Some(Collision { name, address, service }.to_string()))
                }
            };
        let mut explanation = explain(
            snapshot,
            config,
            from,
            Target { address: SocketAddr::new(given, port), protocol },
        )?;
        if let Some((policy, domain)) = full.and_then(|full| resolver.domain_rule(full)) {
            explanation.rule = Some(match policy.name.as_str() {
                "" => format!("--external-domain {domain}"),
                _ => format!("{}: externalDomains \"{domain}\"", policy.origin()),
            });
        }
        explanation.notes.extend(note);
        explanation.name = Some(name.to_string());
        explanation.dns = Some(given.to_string());
        Ok(explanation)
    }
}

impl FromStr for ExplainTarget {
    type Err = String;

    /// Parses `ADDRESS:PORT` or `NAME:PORT`, and optionally `/tcp`, `/udp` or `/sctp`.
    fn from_str(text: &str) -> Result<Self, String> {
        let (host, rest) = text.trim().split_once(':').unwrap_or((text.trim(), ""));
        match (text.parse(), host.parse::<Domain>()) {
            (Ok(target), _) => Ok(Self::Address(target)),
            (Err(_), Ok(name)) if !rest.contains(':') => {
                let Target { address, protocol } = format!("0.0.0.0:{rest}")
                    .parse()
                    .map_err(|_| format!("expected a port, as in {name}:443 or {name}:53/udp"))?;
                Ok(Self::Name(name, address.port(), protocol))
            }
            (Err(error), _) => Err(error),
        }
    }
}

impl fmt::Display for ExplainTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(target) => target.fmt(f),
            Self::Name(name, port, protocol) => write!(f, "{name}:{port}/{protocol}"),
        }
    }
}
