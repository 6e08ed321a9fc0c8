//! Decides what a pod is told for one address record: the address itself, or an alias.
//!
//! It is pure, like the classifier. [`super::message`] calls it for each record of a response.

use std::{fmt, net::IpAddr, sync::Arc};

use rhumb_policy::Domain;

use crate::{
    config::Config,
    name::Name,
    object::{HandledBy, OutboundPolicy, Service},
    pod_policy::PodPolicy,
    snapshot::Snapshot,
};

/// One pod's view of DNS.
#[derive(Clone, Copy)]
pub struct Resolver<'a> {
    /// The cluster.
    pub snapshot: &'a Snapshot,
    /// The policy in force.
    pub config: &'a Config,
    /// The pod. With none, only policies with no selector apply.
    pub pod: Option<&'a Name>,
}

/// Who in a pod has made a lookup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Asker {
    /// One of its own programs.
    Pod,
    /// A container or virtual machine that it routes for. The agent carries none of its calls.
    Guest,
}

/// What a pod is told of one address record.
#[derive(Clone, Debug, PartialEq)]
pub enum DnsRewrite {
    /// The address that the nameserver gave.
    Same,
    /// An alias, so that it reaches the owner that the name means.
    Alias(IpAddr),
    /// Nothing yet: the name is a Service's that the snapshot lacks, and the address leads on-prem.
    Unsure,
    /// The address that the nameserver gave, though this Service has it and no rule says who is meant.
    Collision(Name),
}

/// A name that resolved to the ClusterIP of a Service that it does not name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Collision {
    /// The name.
    pub name: Domain,
    /// The address.
    pub address: IpAddr,
    /// The Service.
    pub service: Name,
}

impl<'a> Resolver<'a> {
    /// Checks an address record by its own owner name.
    pub fn classify_record(self, name: &str, address: IpAddr) -> DnsRewrite {
        self.classify_record_with(None, Asker::Pod, name, address)
    }

    /// With `policy`, which must be the pod's, it need not go through every exclusion.
    pub(super) fn classify_record_with(
        self,
        policy: Option<&PodPolicy>,
        asker: Asker,
        name: &str,
        address: IpAddr,
    ) -> DnsRewrite {
        let Self { snapshot, config, pod } = self;
        let Some(aliases) =
            config.aliases_of(address).filter(|_| snapshot.pod_at(address).is_none())
        else {
            return DnsRewrite::Same;
        };
        let excluded = match policy {
            Some(policy) => policy.excluded.contains(address),
            None => config
                .policies_for(snapshot, pod)
                .any(|policy| policy.spec.exclude.iter().any(|e| e.contains(address))),
        };
        // A sidecar sends the bare address to the Service whatever we say, and knows no Service alias.
        let has_sidecar = pod.is_some_and(|pod| snapshot.has_other_mesh(pod));
        let socket_balanced = pod.filter(|pod| snapshot.has_socket_balancer(pod));
        let named = self.service_named(name);
        match named.as_ref().map(|name| snapshot.service(name)) {
            Some(Some(service)) if service.cluster_ips.contains(&address) => {
                let needs_alias = match socket_balanced {
                    Some(pod) => {
                        asker == Asker::Pod && snapshot.is_all_proxied(service, address, pod)
                    }
                    None => excluded && service.steward != HandledBy::Cluster,
                };
                return if needs_alias && !has_sidecar {
                    DnsRewrite::Alias(aliases.service_alias(address))
                } else {
                    DnsRewrite::Same
                };
            }
            // A Service that the snapshot has with another ClusterIP has been made anew.
            Some(known)
                if config.settings.cluster_domain.covers(name)
                    && known.is_none_or(|s| !s.cluster_ips.is_empty()) =>
            {
                return if excluded && !has_sidecar {
                    DnsRewrite::Unsure
                } else {
                    DnsRewrite::Same
                };
            }
            _ => {}
        }
        let owner = snapshot.service_at(address);
        let is_pinned = owner.is_some_and(|service| service.steward == HandledBy::Cluster);
        // These take the bare address before the pod's exclusion can.
        let is_taken_first = has_sidecar || socket_balanced.is_some();
        match owner {
            // The other mesh carries this as it did before enrolment, unless only the cloak gets it through.
            None if has_sidecar && !config.cloaks(snapshot, pod, address) => DnsRewrite::Same,
            _ if self.domain_rule(name).is_some() || (excluded && is_taken_first && !is_pinned) => {
                DnsRewrite::Alias(aliases.external_alias(address))
            }
            Some(service) if !excluded || is_pinned => DnsRewrite::Collision(service.name.clone()),
            _ => DnsRewrite::Same,
        }
    }

    /// The entry of `externalDomains` that covers a name, and its policy.
    pub(crate) fn domain_rule(self, name: &str) -> Option<(&'a Arc<OutboundPolicy>, &'a Domain)> {
        let cluster = &self.config.settings.cluster_domain;
        // `local` must not take in `cluster.local`, though a headless Service can be listed by name.
        let applies = |domain: &&Domain| {
            domain.covers(name) && (!cluster.covers(name) || cluster.covers(domain.as_str()))
        };
        self.config
            .policies_for(self.snapshot, self.pod)
            .find_map(|policy| Some((policy, policy.spec.external_domains.iter().find(applies)?)))
    }

    /// The Service that a pod would find by this name, with its search list.
    pub(crate) fn search(self, name: &str) -> Option<(String, &'a Arc<Service>)> {
        let domain = &self.config.settings.cluster_domain;
        let namespace = self.pod.map_or("default", Name::namespace);
        let tried = [
            format!("{name}.{namespace}.svc.{domain}"),
            format!("{name}.svc.{domain}"),
            format!("{name}.{domain}"),
            name.into(),
        ];
        tried.into_iter().find_map(|full| {
            let service = self
                .snapshot
                .service(&self.service_named(&full).filter(|_| domain.covers(&full))?)?;
            Some((full, service))
        })
    }

    /// The Service that `SERVICE.NAMESPACE.svc.DOMAIN` would be. Any domain will do, since only the
    /// snapshot can confirm it, and clusters have other domains than the operator says.
    fn service_named(self, name: &str) -> Option<Name> {
        let mut labels = name.split('.');
        let (service, namespace) = (labels.next()?, labels.next()?);
        (labels.next()? == "svc").then(|| Name::new(namespace, service))
    }
}

impl fmt::Display for Collision {
    /// What is wrong, and the line of configuration that puts it right.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, address, service } = self;
        let domain = domain_for(name);
        write!(
            f,
            "{name} resolves to {address}, so it reaches Service {service}; if it means a host outside the cluster, set externalDomains: [{domain}]"
        )
    }
}

/// The entry of `externalDomains` to suggest for a name.
pub fn domain_for(name: &Domain) -> &str {
    // Not what looks like a public suffix, such as `com` or `co.uk`, and not every Service of a namespace.
    let parent = name.as_str().split_once('.').map(|(_, parent)| parent);
    parent
        .filter(|parent| {
            parent.split('.').any(|label| label.len() > 4) && !parent.contains(".svc.")
        })
        .unwrap_or(name.as_str())
}
