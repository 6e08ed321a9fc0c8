//! The one function that says what a target is. The kernel rules are tested against it.
//!
//! It reads a [`Snapshot`] and a [`Config`], and nothing else. `rhumb explain` prints its verdict.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use rhumb_policy::Exclusion;

use crate::{
    alias::replace_prefix,
    config::Config,
    endpoints::Backend,
    name::Name,
    object::{AppProtocol, HandledBy, OutboundPolicy, Protocol, Service, ServicePort},
    snapshot::Snapshot,
};

/// Who is calling. Either part may be unknown.
#[derive(Clone, Copy, Debug, Default)]
pub struct Source<'a> {
    /// The pod, which selects policies.
    pub pod: Option<&'a Name>,
    /// Its node, which selects endpoints.
    pub node: Option<&'a str>,
}

/// What was dialled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Target {
    /// The address and port.
    pub address: SocketAddr,
    /// The transport.
    pub protocol: Protocol,
}

/// What a target is, what happens to a flow to it, and why.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    /// The row of the classification that matched.
    pub reason: Reason,
    /// What happens.
    pub path: Disposition,
    /// The address meant: the one dialled, or the one that it is an alias of.
    pub address: IpAddr,
    /// The Service, if the class is service and there is one.
    pub service: Option<Name>,
    /// The pod, if the class is endpoint.
    pub pod: Option<Name>,
    /// The exclusion that matched.
    pub rule: Option<Rule>,
    /// The Service that has the same address and port, and is not reached.
    pub shadows: Option<Name>,
}

/// What a target is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// A Service.
    Service,
    /// One pod.
    Endpoint,
    /// Something outside the cluster.
    External,
}

/// The rows of the classification, in the order that they are tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// An external alias.
    ExternalAlias,
    /// A Service alias.
    ServiceAlias,
    /// The API server's or the cluster DNS's ClusterIP and port.
    ClusterService,
    /// A live pod's address.
    PodAddress,
    /// Inside an exclusion.
    Excluded,
    /// A ClusterIP and one of its ports.
    ClusterIp,
    /// Anything else.
    Unmatched,
}

/// What happens to a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposition {
    /// The agent takes it and picks endpoints.
    Balanced,
    /// The node's Service proxy takes it, or refuses it if there is no endpoint.
    KubeProxy,
    /// It stays in the kernel, and is kept out of kube-proxy's hands.
    PastKubeProxy,
    /// It stays in the kernel, untouched.
    AsDialled,
    /// The pod's Linkerd or Istio proxy decides.
    Sidecar,
    /// It is refused, since it could only reach the wrong host.
    Refused,
}

/// An exclusion, and the policy that has it.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// The policy.
    pub policy: Arc<OutboundPolicy>,
    /// The entry that matched.
    pub exclusion: Exclusion,
}

/// Classifies a target. The first row that matches wins.
pub fn classify(
    snapshot: &Snapshot,
    config: &Config,
    caller: Source<'_>,
    target: Target,
) -> Verdict {
    let mut verdict = by_rows(snapshot, config, caller, target);
    if caller.pod.is_some_and(|pod| snapshot.has_other_mesh(pod)) {
        verdict = beside_other_mesh(snapshot, verdict);
    }
    if caller.pod.is_some_and(|pod| snapshot.has_socket_balancer(pod)) {
        verdict = snapshot.under_socket_balancer(verdict, target.address.ip().to_canonical());
    }
    verdict
}

impl Config {
    /// Whether rhumb gives a pod's call its node's address, as it takes that past kube-proxy to an outside host.
    pub fn hides_pod_address(
        &self,
        snapshot: &Snapshot,
        pod: Option<&Name>,
        verdict: &Verdict,
    ) -> bool {
        let keeps_it = |policy: &Arc<OutboundPolicy>| {
            policy.spec.keep_pod_address && policy.spec.reaches(verdict.address)
        };
        verdict.path == Disposition::PastKubeProxy
            && verdict.pod.is_none()
            && !self.settings.keep_pod_address
            && !self.policies_for(snapshot, pod).any(keeps_it)
    }
}

fn beside_other_mesh(snapshot: &Snapshot, verdict: Verdict) -> Verdict {
    // Another mesh takes every port of a ClusterIP for the Service's, and sends each that it has there.
    let is_cluster_ip = snapshot.service_at(verdict.address).is_some();
    match (verdict.reason, verdict.shadows.clone()) {
        (Reason::ExternalAlias, _) => verdict,
        (Reason::ServiceAlias, _) => Verdict { path: Disposition::Refused, ..verdict },
        (Reason::Excluded, None) if is_cluster_ip && verdict.path == Disposition::PastKubeProxy => {
            verdict
        }
        (Reason::Excluded, service @ Some(_)) => Verdict {
            reason: Reason::ClusterIp,
            path: Disposition::Sidecar,
            service,
            rule: None,
            shadows: None,
            ..verdict
        },
        _ => Verdict { path: Disposition::Sidecar, shadows: None, ..verdict },
    }
}

fn by_rows(snapshot: &Snapshot, config: &Config, caller: Source<'_>, target: Target) -> Verdict {
    let dialled = target.address.ip().to_canonical();
    let alias = config.aliases.iter().find_map(|range| {
        [(range.external, Reason::ExternalAlias), (range.service, Reason::ServiceAlias)]
            .into_iter()
            .find(|(aliases, _)| aliases.contains(&dialled))
            .map(|(_, reason)| (reason, replace_prefix(range.real, dialled)))
    });
    let address = alias.map_or(dialled, |(_, real)| real);
    let owner = snapshot
        .service_at(address)
        .and_then(|service| Some((service, service.port(target.address.port(), target.protocol)?)));
    let owner_name = owner.map(|(service, _)| service.name.clone());

    let verdict = |reason, path| Verdict {
        reason,
        path,
        address,
        service: None,
        pod: None,
        rule: None,
        shadows: None,
    };
    let to_service = |reason| {
        let path = owner.map_or(Disposition::Refused, |(service, port)| {
            match caller.pod.is_some_and(|pod| snapshot.skipped_ports(pod).contains(port.number)) {
                true => Disposition::KubeProxy,
                false => snapshot.path_to(service, address, port, caller.node),
            }
        });
        Verdict { service: owner_name.clone(), ..verdict(reason, path) }
    };
    let around_service = |reason| {
        let path = match (config.aliases_of(address), owner) {
            (Some(_), _) => Disposition::PastKubeProxy,
            // With no alias there is no way round, and kube-proxy would take the flow.
            (None, Some(_)) => Disposition::Refused,
            (None, None) => Disposition::AsDialled,
        };
        Verdict { shadows: owner_name.clone(), ..verdict(reason, path) }
    };

    match alias {
        Some((reason @ Reason::ServiceAlias, _)) => return to_service(reason),
        Some((reason, _)) => return around_service(reason),
        None => {}
    }
    if owner.is_some_and(|(service, _)| service.steward == HandledBy::Cluster) {
        return to_service(Reason::ClusterService);
    }
    if let Some(pod) = snapshot.pod_at(address) {
        return Verdict { pod: Some(pod.name.clone()), ..around_service(Reason::PodAddress) };
    }
    let rule = config.policies_for(snapshot, caller.pod).find_map(|policy| {
        let exclusion = policy.spec.exclude.iter().find(|exclusion| exclusion.contains(address))?;
        Some(Rule { policy: policy.clone(), exclusion: exclusion.clone() })
    });
    match (rule, owner) {
        (rule @ Some(_), _) => Verdict { rule, ..around_service(Reason::Excluded) },
        (None, Some(_)) => to_service(Reason::ClusterIp),
        (None, None) => verdict(Reason::Unmatched, Disposition::AsDialled),
    }
}

impl Snapshot {
    /// Who carries a flow that is meant for this ClusterIP and port, unless its pod skips the port.
    pub fn path_to(
        &self,
        service: &Service,
        cluster_ip: IpAddr,
        port: &ServicePort,
        node: Option<&str>,
    ) -> Disposition {
        // With no endpoint and no route it is left to kube-proxy, so that `connect()` fails as it would anyway.
        let is_routed = || {
            service.routes_on(port).next().is_some()
                && self.app_protocol(service, port, &[]) != AppProtocol::Opaque
        };
        let balanced = service.steward == HandledBy::Mesh && port.protocol == Protocol::Tcp && {
            let backends = self.backends(service, cluster_ip, port, node);
            (!backends.is_empty() || is_routed())
                && !backends.iter().any(|backend| self.is_contested(backend))
        };
        if balanced { Disposition::Balanced } else { Disposition::KubeProxy }
    }

    /// Whether an endpoint's address is also a ClusterIP. kube-proxy translates a flow once, and so takes
    /// it to the host that has that address. If the agent dialled it, it would reach the Service.
    pub fn is_contested(&self, backend: &Backend) -> bool {
        self.service_at(backend.address.ip()).is_some()
    }
}

impl Reason {
    /// The class of the targets that match this row.
    pub fn class(self) -> Class {
        match self {
            Self::ServiceAlias | Self::ClusterService | Self::ClusterIp => Class::Service,
            Self::PodAddress => Class::Endpoint,
            Self::ExternalAlias | Self::Excluded | Self::Unmatched => Class::External,
        }
    }
}

impl std::str::FromStr for Target {
    type Err = String;

    /// Parses `ADDRESS:PORT`, and optionally `/tcp`, `/udp` or `/sctp`.
    fn from_str(text: &str) -> Result<Self, String> {
        let (address, protocol) = text.trim().split_once('/').unwrap_or((text.trim(), "tcp"));
        let protocol = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp]
            .into_iter()
            .find(|known| known.to_string().eq_ignore_ascii_case(protocol));
        match (address.parse::<SocketAddr>(), protocol) {
            (Ok(address), Some(protocol)) => Ok(Self { address, protocol }),
            (Ok(_), None) => Err("the protocol must be tcp, udp or sctp".into()),
            _ => Err(match address.parse::<IpAddr>() {
                Ok(ip) => format!("the port matters too, as in {}", SocketAddr::new(ip, 443)),
                Err(_) => {
                    "expected an address or name and a port, such as 10.0.121.215:443 or [fd00::a]:443"
                        .into()
                }
            }),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address, self.protocol)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ExternalAlias => "an external alias",
            Self::ServiceAlias => "a Service alias",
            Self::ClusterService => "the API server or the cluster DNS, which is never excluded",
            Self::PodAddress => "a live pod's address",
            Self::Excluded => "inside an exclusion",
            Self::ClusterIp => "a ClusterIP and one of its ports",
            Self::Unmatched => "no pod, exclusion or Service port has it",
        })
    }
}

impl fmt::Display for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Service => "service",
            Self::Endpoint => "endpoint",
            Self::External => "external",
        })
    }
}

impl fmt::Display for Disposition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Balanced => "balanced",
            Self::KubeProxy => "kube-proxy",
            Self::PastKubeProxy => "past-kube-proxy",
            Self::AsDialled => "as-dialled",
            Self::Sidecar => "sidecar",
            Self::Refused => "refused",
        })
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.policy.name.as_str() {
            "" => write!(f, "{} {}", self.policy.origin(), self.exclusion),
            _ => write!(f, "{}: exclude {}", self.policy.origin(), self.exclusion),
        }
    }
}
