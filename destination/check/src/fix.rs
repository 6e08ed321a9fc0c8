//! The policy that fixes the collisions, and what it and those in force would cost.
//!
//! It is made from the verdicts of [`crate::collisions`], and is what `rhumb check -o policy` prints.

use std::collections::BTreeSet;

use rhumb_destination_core::{API_VERSION, HandledBy, OutboundPolicy};
use rhumb_policy::{IpSet, OutboundSpec};
use serde_json::{Value, json};

use crate::{
    collisions::{
        evaluate::{Breaks, HostVerdict, origin},
        rule::Rule,
    },
    context::Context,
    data_plane::ProxyMode,
    finding::{Finding, Level::Warn},
    format::pluralize,
    hosts::host::short,
    network_policy,
};

/// The limit in the CustomResourceDefinition.
const MAX_EXCLUSIONS: usize = 4096;

/// A policy for all that those in force leave broken.
pub(crate) struct SuggestedPolicy(pub(crate) OutboundPolicy);

impl SuggestedPolicy {
    pub(crate) fn new(context: &Context<'_>, verdicts: &[HostVerdict<'_>]) -> Self {
        let (mut domains, mut nets, mut cloak) = (BTreeSet::new(), Vec::new(), false);
        // An ipBlock may have no host in it, and an exclusion on a guess would cut a Service off.
        let is_due = |one: &&HostVerdict<'_>| {
            // It has a rule already, which waits for something other than a policy.
            let is_idle = (context.config.settings.disabled || context.lacks_range(one))
                && !one.rules.is_empty();
            !one.is_fixed && !is_idle && !one.host.is_presumed && one.breaks != Breaks::Never
        };
        for one in verdicts.iter().filter(is_due).filter(|one| context.can_fix(one)) {
            match Rule::of(one) {
                Some(Rule::Domain(domain)) => {
                    domains.insert(domain);
                }
                Some(Rule::Exclude(range)) => nets.push(*range),
                None => continue,
            }
            cloak |= one.needs_cloak;
        }
        let is_covered = |domain: &&str| {
            domain.match_indices('.').any(|(dot, _)| domains.contains(&domain[dot + 1..]))
        };
        let widest = domains.iter().copied().filter(|domain| !is_covered(domain));
        let spec = OutboundSpec {
            external_domains: widest.filter_map(|domain| domain.parse().ok()).collect(),
            exclude: IpSet::from_iter(nets).cidrs().into_iter().map(Into::into).collect(),
            cloak,
            ..OutboundSpec::default()
        };
        // Applying it must not replace a policy that is there.
        let taken: BTreeSet<_> =
            context.inventory.all("OutboundPolicy").map(|(name, _)| name.as_str()).collect();
        let names = ["on-prem".to_owned()].into_iter().chain((2..).map(|n| format!("on-prem-{n}")));
        let name =
            names.into_iter().find(|name| !taken.contains(name.as_str())).unwrap_or_default();
        Self(OutboundPolicy { name: name.as_str().into(), spec })
    }

    pub(crate) fn manifest(&self) -> Option<Value> {
        let OutboundPolicy { name, spec } = &self.0;
        let exclude: Vec<_> =
            spec.exclude.iter().map(|entry| json!({"cidr": short(entry.cidr)})).collect();
        let mut fields = json!({"externalDomains": spec.external_domains, "exclude": exclude, "cloak": spec.cloak});
        let fields = fields.as_object_mut()?;
        fields.retain(|_, value| *value != json!([]) && *value != false);
        (!fields.is_empty()).then(|| {
            json!({"apiVersion": API_VERSION, "kind": "OutboundPolicy", "metadata": {"name": name.as_str()}, "spec": fields})
        })
    }

    pub(crate) fn findings(
        &self,
        context: &Context<'_>,
        verdicts: &[HostVerdict<'_>],
    ) -> Vec<Finding> {
        let in_force = context.config.policies.iter().map(|policy| (&**policy, origin(policy)));
        let policies: Vec<_> = in_force.chain([(&self.0, "the policy below".into())]).collect();
        let mut found: Vec<_> =
            policies.iter().filter_map(|(policy, name)| shadows(context, policy, name)).collect();
        found.extend(self.shadows_all(context));
        if self.0.spec.exclude.len() > MAX_EXCLUSIONS {
            let message = format!(
                "the policy below will be refused: it has over {MAX_EXCLUSIONS} exclusions"
            );
            found.push(
                Finding::new(Warn, "too-wide", message)
                    .fix("replace the listed addresses with the hosts' names or subnets"),
            );
        }
        found.extend(
            context
                .config
                .policies
                .iter()
                .filter_map(|policy| uncloaked(context, policy, verdicts)),
        );
        if self.manifest().is_some() && !context.config.settings.keep_pod_address {
            let message = "with the policy below, its hosts in the Service range see each call come from the node's address, \
                not the pod's";
            let fix =
                "if their firewalls allow the pods' addresses, add keepPodAddress: true to it";
            found.push(Finding::new(Warn, "source-address", message).fix(fix));
        }
        let is_asked_for =
            context.config.settings.cloak || policies.iter().any(|(policy, _)| policy.spec.cloak);
        if is_asked_for && context.may_need_cloak() {
            found.push(cloak(context, &self.0));
        }
        found
    }

    /// With no selector, the policy counts together with every other that may not shadow all Services.
    fn shadows_all(&self, context: &Context<'_>) -> Option<Finding> {
        if context.config.settings.shadow_all_services || self.manifest().is_none() {
            return None;
        }
        let counted =
            context.policies_with(&self.0).filter(|policy| !policy.spec.shadow_all_services);
        let excluded = IpSet::union_of(counted.map(|policy| policy.spec.excluded()));
        let ranges = context.config.service_ranges.iter();
        Finding::new(
            Warn,
            "too-wide",
            "the policy below will be refused: with any in force, it excludes a whole Service range",
        )
        .about(ranges.filter(|range| IpSet::from(**range).without(&excluded).is_empty()))
        .fix("replace the widest listed subnets with the hosts' names, addresses or smaller subnets")
        .if_any()
    }
}

fn shadows(context: &Context<'_>, policy: &OutboundPolicy, name: &str) -> Option<Finding> {
    let mut under = context.inventory.snapshot.shadowed_by(policy);
    under.retain(|(_, service)| !context.is_placeholder(service));
    // A socket balancer takes the ClusterIPs that it knows before an exclusion can.
    if context.cilium.balances_pods_sockets {
        under.retain(|(_, service)| service.steward == HandledBy::OtherProxy);
    }
    let message = format!(
        "the exclusions in {name} shadow {}: enrolled pods reach these only by name, \
         because calls to their ClusterIPs leave the cluster",
        pluralize(under.len(), "Service")
    );
    Finding::new(Warn, "shadowed", message)
        .about(under.iter().map(|(address, service)| format!("{} at {address}", service.name)))
        .if_any()
}

/// Where a policy in force needs the cloak, though no listed host shows it.
fn uncloaked(
    context: &Context<'_>,
    policy: &OutboundPolicy,
    verdicts: &[HostVerdict<'_>],
) -> Option<Finding> {
    let is_told = verdicts.iter().any(|one| {
        one.needs_cloak && !one.is_fixed && one.rules.iter().any(|p| p.name == policy.name)
    });
    if is_told || !context.may_need_cloak() || policy.spec.cloak || context.config.settings.cloak {
        return None;
    }
    let fix = "cloak: true. NetworkPolicy and other firewall rules on the node then \
        cannot match those calls by the host's real address";
    if context.mode == Some(ProxyMode::Nftables) {
        let cloaked = IpSet::union_of(context.cloaking().map(|other| context.aliased_by(other)));
        let is_bare = !context.aliased_by(policy).without(&cloaked).is_empty();
        let message = format!("in nftables mode, the rules in {} need the cloak", origin(policy));
        return is_bare.then(|| Finding::new(Warn, "cloak", message).fix(fix));
    }
    let under = context.inventory.snapshot.shadowed_by(policy);
    let empty = under.iter().filter(|(address, service)| {
        !context.cloaks(*address)
            && service.ports.iter().any(|port| context.lacks_endpoints(service, *address, port))
    });
    let message = format!(
        "kube-proxy refuses these Services' ports, which have no endpoints, despite {}",
        origin(policy)
    );
    Finding::new(Warn, "cloak", message)
        .about(empty.map(|(address, service)| format!("{} at {address}", service.name)))
        .fix(fix)
        .if_any()
}

fn cloak(context: &Context<'_>, suggested: &OutboundPolicy) -> Finding {
    let aliased = context.aliased_with(suggested);
    let policies = context.inventory.all("NetworkPolicy");
    let changed =
        policies.filter(|(_, policy)| network_policy::is_changed(context, policy, &aliased));
    let names: Vec<_> = changed.map(|(name, _)| format!("NetworkPolicy {name}")).collect();
    let flows = match context.mode {
        Some(ProxyMode::Nftables) => "every call to a host in the Service range",
        _ => "calls to the address and port of a Service with no endpoints",
    };
    let state =
        if suggested.spec.cloak { "the policy below needs the cloak" } else { "the cloak is on" };
    let message = format!(
        "{state}: for {flows}, NetworkPolicy and other firewall rules on the node see \
         an alias, a substitute address, and cannot match the host's real one. A rule that \
         blocks the host may let these calls through, and one that allows it may drop them"
    );
    let aliases: Vec<_> =
        context.config.aliases.iter().map(|range| range.external.to_string()).collect();
    match names.is_empty() {
        true => Finding::new(Warn, "cloak", message),
        false => Finding::new(Warn, "cloak", message).about(names).fix(format!(
            "where these allow or deny a host by ipBlock, add its alias in {}, and for a range add all its aliases",
            aliases.join(" or ")
        )),
    }
}
