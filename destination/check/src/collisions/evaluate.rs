//! What becomes of a call to each outside host: today, under Linkerd, and under the policy in force.
//!
//! The result is a [`HostVerdict`] for each conflict. [`super::messages`] words them, and
//! [`crate::fix`] works out the policy that ends them.

use std::{collections::BTreeSet, mem::discriminant, net::IpAddr, sync::Arc};

use ipnet::IpNet;
use rhumb_destination_core::{HandledBy, Name, OutboundPolicy, Service, ServicePort};
use rhumb_policy::{Cidr, IpSet};
use serde::Serialize;

use crate::{
    context::Context,
    data_plane::ProxyMode,
    holder::Holder,
    hosts::host::{Host, short},
    json::FIRST_WITH_SERVICE_CIDRS,
    reserve::never_allocated,
};

/// When a call to the host goes wrong, without rhumb.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Breaks {
    /// Now.
    Today,
    /// Only from a pod with Linkerd's sidecar, which takes every port of a ClusterIP.
    Linkerd,
    /// If a Service is given the address.
    Later,
    /// Not while its address stays reserved.
    Never,
}

/// One host's conflict with the cluster, for other programs to read.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Collision {
    host: String,
    /// One address or, for those of a network that no Service has, a CIDR.
    address: String,
    source: String,
    breaks: Breaks,
    service: Option<String>,
    pod: Option<String>,
    needs_cloak: bool,
    /// The rule in force that puts it right for every enrolled pod.
    fixed_by: Option<String>,
}

/// Who or what is in the way.
pub(crate) enum Conflict<'a> {
    /// A Service has the address, and these of its ports are among the host's.
    Service(&'a Service, Vec<&'a ServicePort>),
    /// A pod has it, which nothing in rhumb gets past.
    Pod(&'a Name),
    /// A pod could be given it.
    PodRange,
    /// kube-proxy drops it, since no Service has it.
    Dropped,
    /// It is in the Service range, and nothing has it.
    Free,
}

pub(crate) struct HostVerdict<'a> {
    pub(crate) host: &'a Host,
    /// The part of the host's range that this is about.
    pub(crate) at: Cidr,
    pub(crate) conflict: Conflict<'a>,
    pub(crate) breaks: Breaks,
    /// Whether kube-proxy would refuse the flow even after rhumb had kept it from the Service.
    pub(crate) needs_cloak: bool,
    /// The policies in force whose rules match.
    pub(crate) rules: Vec<Arc<OutboundPolicy>>,
    /// Whether one of those that apply to every pod has the cloak that is needed, if it is.
    pub(crate) is_fixed: bool,
}

pub(crate) fn evaluate<'a>(context: &'a Context<'_>, hosts: &'a [Host]) -> Vec<HostVerdict<'a>> {
    let Context { inventory, config, service_ranges, .. } = context;
    let snapshot = &inventory.snapshot;
    let pod_ranges: IpSet = config.pod_ranges(snapshot).into_iter().collect();
    let (mut verdicts, mut seen) = (Vec::new(), BTreeSet::new());
    for host in hosts.iter().filter(|host| !context.is_inside(host)) {
        let Some(range) = host.range.filter(|range| !context.is_too_wide(*range)) else { continue };
        let is_new = seen.insert((&host.name, range, &host.ports));
        if !is_new {
            continue;
        }
        let mut add =
            |at: IpNet, conflict| verdicts.push(context.evaluate(host, at.into(), conflict));
        let (whole, span) = (IpSet::from(*range), range.network()..=range.broadcast());
        // NetworkPolicies name the cluster's own pods and Services on purpose.
        let pod = snapshot.pods_in(span.clone()).next().filter(|_| !host.is_presumed);
        if let Some((address, pod)) = pod {
            add(address.into(), Conflict::Pod(&pod.name));
        } else if !host.is_presumed && !whole.intersection(&pod_ranges).is_empty() {
            add(*range, Conflict::PodRange);
        }
        let mut taken = Vec::new();
        for (address, service) in snapshot.services_in(span) {
            taken.push(IpNet::from(address));
            if !(host.is_presumed && service.steward == HandledBy::Cluster) {
                let is_called = |port: &&ServicePort| {
                    host.ports.is_empty() || host.ports.iter().any(|ports| ports.covers(port))
                };
                add(
                    address.into(),
                    Conflict::Service(service, service.ports.iter().filter(is_called).collect()),
                );
            }
        }
        if !whole.intersection(service_ranges).without(&taken.into_iter().collect()).is_empty() {
            let drops = context.mode == Some(ProxyMode::Nftables) && context.proxy_knows_range();
            add(*range, if drops { Conflict::Dropped } else { Conflict::Free });
        }
    }
    verdicts.sort_by_key(|one| (one.host.is_presumed, one.breaks, one.at));
    let mut presumed = verdicts.split_off(verdicts.partition_point(|one| !one.host.is_presumed));
    presumed.retain(|guess| !verdicts.iter().any(|listed| listed.settles(guess)));
    verdicts.extend(presumed);
    verdicts
}

impl Context<'_> {
    /// Only with ServiceCIDR objects does kube-proxy know the range. A dump may have left them out.
    fn proxy_knows_range(&self) -> bool {
        let by_default =
            self.inventory.kubernetes().is_some_and(|release| release >= FIRST_WITH_SERVICE_CIDRS);
        self.inventory.served.contains_key("ServiceCIDR")
            || (by_default && !self.inventory.is_live())
    }

    /// Whether it is one of the cluster's own names, which lead to ClusterIPs on purpose.
    fn is_inside(&self, host: &Host) -> bool {
        host.name
            .as_ref()
            .is_some_and(|name| self.config.settings.cluster_domain.covers(name.as_str()))
    }

    /// Whether a range holds a whole Service range, and so says nothing of where hosts are.
    pub(crate) fn is_too_wide(&self, range: Cidr) -> bool {
        range.prefix_len() == 0
            || self.config.service_ranges.iter().any(|ours| range.contains(ours))
    }

    pub(crate) fn lacks_endpoints(
        &self,
        service: &Service,
        at: IpAddr,
        port: &ServicePort,
    ) -> bool {
        self.inventory.has_all("EndpointSlice", "endpointslices")
            && service.steward == HandledBy::Mesh
            && self.inventory.snapshot.backends(service, at, port, None).is_empty()
    }

    fn evaluate<'a>(&self, host: &'a Host, at: Cidr, conflict: Conflict<'a>) -> HostVerdict<'a> {
        let mode = self.mode.unwrap_or(ProxyMode::Iptables);
        let is_nftables = mode == ProxyMode::Nftables;
        let (breaks, needs_cloak) = match &conflict {
            Conflict::Pod(_) => (Breaks::Today, false),
            Conflict::PodRange => (Breaks::Later, false),
            Conflict::Dropped => (Breaks::Today, true),
            Conflict::Free if self.is_reserved(at) => (Breaks::Never, is_nftables),
            Conflict::Free => (Breaks::Later, is_nftables),
            // kube-proxy has no rules for it, and treats its address as one that no Service has.
            Conflict::Service(service, _) if service.steward == HandledBy::OtherProxy => {
                let drops = is_nftables && self.proxy_knows_range();
                let breaks = match self.is_placeholder(service) && !self.has_linkerd {
                    _ if drops => Breaks::Today,
                    true => Breaks::Never,
                    false => Breaks::Linkerd,
                };
                (breaks, is_nftables)
            }
            Conflict::Service(service, ports) => {
                let takes_all = matches!(mode, ProxyMode::Nftables | ProxyMode::Ipvs);
                let is_refused =
                    ports.iter().any(|port| self.lacks_endpoints(service, at.addr(), port));
                let breaks =
                    if takes_all || !ports.is_empty() { Breaks::Today } else { Breaks::Linkerd };
                (breaks, is_nftables || (mode == ProxyMode::Iptables && is_refused))
            }
        };
        let mut verdict = HostVerdict {
            host,
            at,
            conflict,
            breaks,
            needs_cloak,
            rules: Vec::new(),
            is_fixed: false,
        };
        let policies = self.config.policies.iter().zip(&self.excluded);
        let matching =
            policies.filter(|(policy, excluded)| self.matches(policy, excluded, &verdict));
        verdict.rules = matching.map(|(policy, _)| policy.clone()).collect();
        verdict.is_fixed = self.can_fix(&verdict)
            && !self.config.settings.disabled
            && !self.lacks_range(&verdict)
            && verdict.rules.iter().any(|policy| policy.spec.selects_all())
            && (!needs_cloak || self.cloaks(at.network()));
        verdict
    }

    /// Whether kube-proxy has a filter that refuses what goes past it.
    pub(crate) fn may_need_cloak(&self) -> bool {
        !matches!(self.mode, Some(ProxyMode::Ipvs | ProxyMode::Cilium))
    }

    /// Whether any rule could lead to the host under this cluster's Cilium, if it has one.
    pub(crate) fn can_fix(&self, verdict: &HostVerdict<'_>) -> bool {
        let is_on_service_port = matches!(&verdict.conflict, Conflict::Service(service, ports) if service.steward != HandledBy::OtherProxy && !ports.is_empty());
        let is_taken_first =
            self.cilium.balances_pods_sockets && is_on_service_port && verdict.host.name.is_none();
        !self.cilium.has_bpf_host_routing && !is_taken_first
    }

    /// Whether it is about a Service outside the known Service ranges, where no rule works.
    pub(crate) fn lacks_range(&self, verdict: &HostVerdict<'_>) -> bool {
        matches!(verdict.conflict, Conflict::Service(..))
            && !self.service_ranges.contains(verdict.at.addr())
    }

    /// Whether one of a policy's rules leads to the host.
    fn matches(
        &self,
        policy: &OutboundPolicy,
        excluded: &IpSet,
        verdict: &HostVerdict<'_>,
    ) -> bool {
        let wanted = match self.lacks_range(verdict) {
            true => IpSet::from(*verdict.at),
            false => IpSet::from(*verdict.at).intersection(&self.service_ranges),
        };
        let by_address = wanted.without(excluded).is_empty() && !verdict.is_pinned();
        !wanted.is_empty() && !verdict.is_of_pods() && (verdict.is_named_by(policy) || by_address)
    }

    /// Whether none of its addresses is left for a new Service.
    fn is_reserved(&self, range: Cidr) -> bool {
        let span = range.network()..=range.broadcast();
        let held = self.inventory.held.range(span.clone()).map(|(address, _)| *address);
        let taken = self.inventory.snapshot.services_in(span).map(|(address, _)| address);
        let edges = self.config.service_ranges.iter().copied().flat_map(never_allocated);
        let unavailable = held.chain(taken).chain(edges).map(IpNet::from).collect();
        IpSet::from(*range).intersection(&self.service_ranges).without(&unavailable).is_empty()
    }

    /// Whether a Service is only a placeholder that `rhumb reserve` printed.
    pub(crate) fn is_placeholder(&self, service: &Service) -> bool {
        service
            .cluster_ips
            .iter()
            .any(|ip| self.inventory.held.get(ip) == Some(&Holder::Placeholder))
    }
}

impl HostVerdict<'_> {
    /// Whether it is the API server's or the cluster DNS's address and port, which no exclusion takes.
    pub(crate) fn is_pinned(&self) -> bool {
        matches!(&self.conflict, Conflict::Service(service, ports) if service.steward == HandledBy::Cluster && !ports.is_empty())
    }

    /// Whether this listed host says all that a presumed one would. An ipBlock's own ports may say more.
    fn settles(&self, guess: &Self) -> bool {
        self.at.contains(&*guess.at)
            && discriminant(&self.conflict) == discriminant(&guess.conflict)
            && (guess.host.ports.is_empty() || self.breaks <= guess.breaks)
    }

    /// Whether it has rules, and each is only for the pods that its policy selects.
    pub(crate) fn is_scoped(&self) -> bool {
        !self.rules.is_empty() && self.rules.iter().all(|policy| !policy.spec.selects_all())
    }

    /// Whether it is fixed for every pod by a domain, and so on any port.
    pub(crate) fn is_fixed_by_name(&self) -> bool {
        let mut for_all = self.rules.iter().filter(|policy| policy.spec.selects_all());
        self.is_fixed && for_all.any(|policy| self.is_named_by(policy))
    }

    fn is_named_by(&self, policy: &OutboundPolicy) -> bool {
        self.host.name.as_ref().is_some_and(|name| {
            policy.spec.external_domains.iter().any(|domain| domain.covers(name.as_str()))
        })
    }

    pub(crate) fn is_of_pods(&self) -> bool {
        matches!(self.conflict, Conflict::Pod(_) | Conflict::PodRange)
    }
}

impl From<&HostVerdict<'_>> for Collision {
    fn from(verdict: &HostVerdict<'_>) -> Self {
        let rule =
            verdict.rules.iter().find(|policy| verdict.is_fixed && policy.spec.selects_all());
        Self {
            host: verdict.host.to_string(),
            address: short(verdict.at),
            source: verdict.host.source.clone(),
            breaks: verdict.breaks,
            service: match verdict.conflict {
                Conflict::Service(service, _) => Some(service.name.to_string()),
                _ => None,
            },
            pod: if let Conflict::Pod(name) = verdict.conflict {
                Some(name.to_string())
            } else {
                None
            },
            needs_cloak: verdict.needs_cloak,
            fixed_by: rule.map(|policy| origin(policy)),
        }
    }
}

/// The policy with no name is made of flags, which the chart's values become.
pub(crate) fn origin(policy: &OutboundPolicy) -> String {
    if policy.name.as_str().is_empty() {
        "the flags or chart values".into()
    } else {
        policy.origin()
    }
}
