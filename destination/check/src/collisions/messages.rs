//! Collisions as findings.
//!
//! It puts the verdicts of [`super::evaluate`] into the sentences that `rhumb check` prints.

use std::collections::BTreeSet;

use rhumb_destination_core::{Protocol, ServicePort};

use super::{
    evaluate::{Breaks, Conflict, HostVerdict, origin},
    rule::Rule,
};
use crate::{
    context::Context,
    finding::{
        Finding,
        Level::{Fail, Ok, Warn},
    },
    format::pluralize,
    hosts::host::{Host, short},
    platform::range_fix,
};

const BY_NAME: &str =
    "call the host by a name in externalDomains, and list that name with its address";
const FOR_EVERY_POD: &str = ", in a policy with no selector";

pub(crate) fn findings(
    context: &Context<'_>,
    hosts: &[Host],
    verdicts: &[HostVerdict<'_>],
) -> Vec<Finding> {
    let has_linkerd = context.has_linkerd;
    let mut found = Vec::new();
    let [mut later, mut reserved, mut dropped, mut fixed, mut pods] = [const { Vec::new() }; 5];
    let [mut presumed, mut only_by_name] = [const { Vec::new() }; 2];
    let mut origins = BTreeSet::new();
    let addresses = |is_wanted: fn(&HostVerdict<'_>) -> bool| {
        BTreeSet::from_iter(verdicts.iter().filter(|one| is_wanted(one)).map(|one| one.at))
    };
    let named = addresses(|one| one.is_fixed && one.host.label.is_some());
    let in_domain = addresses(|one| one.is_fixed_by_name());
    for one in verdicts {
        let is_placeholder = matches!(one.conflict, Conflict::Service(service, _) if context.is_placeholder(service));
        match (&one.conflict, one.breaks) {
            _ if one.is_fixed => {
                origins
                    .extend(one.rules.iter().filter(|p| p.spec.selects_all()).map(|p| origin(p)));
                fixed.push(one);
            }
            (Conflict::PodRange, _) => pods.push(one),
            (_, Breaks::Never) => reserved.push(one),
            (Conflict::Service(..), Breaks::Today) if is_placeholder => dropped.push(one),
            (Conflict::Service(..), _)
                if needs_name(context, one) && in_domain.contains(&one.at) =>
            {
                only_by_name.push(one);
            }
            (Conflict::Free, _) if one.host.is_presumed => presumed.push(one),
            (Conflict::Free, _) => later.push(one),
            (Conflict::Dropped, _) => dropped.push(one),
            (Conflict::Service(..) | Conflict::Pod(_), _) => found.push(collision(context, one)),
        }
    }
    found.sort_by_key(|finding| std::cmp::Reverse(finding.level));
    let is_sure = dropped.iter().any(|one| is_sure(one));
    let scope = if dropped.iter().any(|one| one.is_scoped()) { FOR_EVERY_POD } else { "" };
    let more = if found.is_empty() && dropped.is_empty() { "host" } else { "more host" };
    let is_bare = |one: &&HostVerdict<'_>| {
        has_linkerd
            && one.host.label.is_none()
            && !named.contains(&one.at)
            && !one.host.is_presumed
            && matches!(one.conflict, Conflict::Service(..))
    };
    let bare = listed(&fixed.iter().copied().filter(is_bare).collect::<Vec<_>>());
    let origins = Vec::from_iter(origins).join(" and ");
    let (dropped, later, reserved, fixed, pods) =
        (listed(&dropped), listed(&later), listed(&reserved), listed(&fixed), listed(&pods));
    let presumed = listed(&presumed);
    let only_by_name =
        Vec::from_iter(BTreeSet::from_iter(only_by_name.iter().map(|one| short(one.at))));
    let hosts_in = |items: &[String]| pluralize(items.len(), "host");
    let groups = [
        Finding::new(
            if is_sure { Fail } else { Warn },
            "dropped",
            format!("kube-proxy drops calls to {} in the Service range", hosts_in(&dropped)),
        )
        .about(&dropped)
        .fix(format!(
            "cover each with exclude or externalDomains, and set cloak: true{scope}. NetworkPolicy \
            then cannot match those calls by the host's real address",
        )),
        Finding::new(
            Warn,
            "later",
            format!(
                "{} could collide with a future Service; see rhumb reserve",
                pluralize(later.len(), more)
            ),
        )
        .about(&later),
        Finding::new(Warn, "later", "a host in these ipBlocks could collide with a future Service")
            .about(presumed)
            .fix("if an unlisted host is there, list it with --hosts"),
        Finding::new(
            Warn,
            "pod-range",
            format!("{} in a pod range; rhumb cannot fix a collision with a pod", hosts_in(&pods)),
        )
        .about(&pods),
        Finding::new(Ok, "reserved", format!("{} with a reserved address", hosts_in(&reserved)))
            .about(&reserved),
        Finding::new(Ok, "fixed", format!("enrolled pods reach {} by {origins}", hosts_in(&fixed)))
            .about(&fixed),
        Finding::new(
            Ok,
            "fixed",
            format!("enrolled pods reach {} only by name", hosts_in(&only_by_name)),
        )
        .about(&only_by_name),
        Finding::new(Warn, "linkerd", "pods with Linkerd's sidecar must call these by name")
            .about(bare)
            .fix("once they do, list each name with its address"),
    ];
    found.extend(groups.into_iter().filter_map(Finding::if_any));
    found.extend(unchecked(context, hosts, verdicts.is_empty()).into_iter().flatten());
    found
}

/// Whether the host is known to be there, and no rule was meant for it.
fn is_sure(one: &HostVerdict<'_>) -> bool {
    !one.host.is_presumed && !one.is_scoped()
}

/// Whether it has no name, and no exclusion can lead to it.
fn needs_name(context: &Context<'_>, one: &HostVerdict<'_>) -> bool {
    one.host.name.is_none() && (one.is_pinned() || !context.can_fix(one))
}

fn listed(all: &[&HostVerdict<'_>]) -> Vec<String> {
    let line = |one: &&HostVerdict<'_>| match (&one.host.label, one.host.range) {
        (Some(label), Some(range)) => format!("{label} at {}", short(range)),
        _ if one.host.is_presumed => format!("{} in {}", one.host, one.host.source),
        _ => one.host.to_string(),
    };
    let mut seen = BTreeSet::new();
    all.iter().map(line).filter(|line| seen.insert(line.clone())).collect()
}

fn collision(context: &Context<'_>, one: &HostVerdict<'_>) -> Finding {
    let is_network = one.host.range != Some(one.at);
    let who = match &one.host.label {
        Some(label) if !is_network => label.clone(),
        _ if one.at.addr().is_ipv6() => format!("[{}]", short(one.at)),
        _ => short(one.at),
    };
    let called: Vec<_> = one.host.ports.iter().map(ToString::to_string).collect();
    let message = match &one.conflict {
        Conflict::Service(service, _) if one.breaks == Breaks::Linkerd => {
            format!(
                "{who} breaks only under Linkerd, which gives every port to Service {}",
                service.name
            )
        }
        Conflict::Service(service, ports) if ports.is_empty() => {
            format!(
                "{who}:{} is refused, since Service {} has its address",
                called.join(","),
                service.name
            )
        }
        Conflict::Service(service, ports) => {
            let at = format!("{who}:{}", numbers(ports));
            match ports.iter().all(|port| context.lacks_endpoints(service, one.at.addr(), port)) {
                true => {
                    format!("{at} is refused for Service {}, which has no endpoints", service.name)
                }
                false => format!("{at} reaches Service {}", service.name),
            }
        }
        Conflict::Pod(pod) => format!("{who} reaches pod {pod}, and rhumb cannot fix that"),
        Conflict::PodRange | Conflict::Dropped | Conflict::Free => who,
    };
    let mut notes = vec![match is_network {
        true => format!("in {}, from {}", one.host, one.host.source),
        false if one.host.label.is_some() => {
            format!("at {}, from {}", short(one.at), one.host.source)
        }
        false => format!("from {}", one.host.source),
    }];
    notes.extend(one.rules.iter().map(|policy| match policy.spec.selects_all() {
        _ if context.config.settings.disabled => {
            format!("the rule in {} is switched off", origin(policy))
        }
        _ if context.lacks_range(one) => {
            format!("the rule in {} needs the Service range", origin(policy))
        }
        true if one.needs_cloak => format!("the rule in {} needs the cloak", origin(policy)),
        true => format!("the rule in {} cannot work here", origin(policy)),
        false => format!("{} has a rule, only for the pods that it selects", origin(policy)),
    }));
    let cloak = if one.needs_cloak { ", cloak: true" } else { "" };
    let scope = if one.is_scoped() { FOR_EVERY_POD } else { "" };
    let fix = match Rule::of(one) {
        _ if one.is_of_pods() => "give the host or the pod range other addresses".into(),
        _ if context.cilium.has_bpf_host_routing => {
            "turn Cilium's BPF host routing off, or create the Service again with another ClusterIP"
                .into()
        }
        _ if !context.can_fix(one) => {
            format!("Cilium's socket balancer takes that address; {BY_NAME}")
        }
        _ if context.config.settings.disabled && !one.rules.is_empty() => {
            "turn the kill switch off: set enabled: true in the chart".into()
        }
        _ if context.lacks_range(one) && !one.rules.is_empty() => {
            range_fix(context.inventory).into()
        }
        Some(rule) if one.host.is_presumed => {
            format!("if a host outside is there, {rule}{cloak}{scope}")
        }
        Some(rule) => format!("{rule}{cloak}{scope}"),
        None => format!(
            "no exclusion takes that Service's address, because the API server and the cluster \
             DNS are never excluded; {BY_NAME}"
        ),
    };
    let is_broken = is_sure(one) && (one.breaks == Breaks::Today || context.has_linkerd);
    Finding::new(if is_broken { Fail } else { Warn }, "collision", message).about(notes).fix(fix)
}

fn numbers(ports: &[&ServicePort]) -> String {
    let has_tcp = |number| ports.iter().any(|p| p.number == number && p.protocol == Protocol::Tcp);
    let each = ports.iter().filter_map(|port| match port.protocol {
        Protocol::Tcp => Some(port.number.to_string()),
        other => (!has_tcp(port.number)).then(|| format!("{}/{other}", port.number)),
    });
    each.collect::<Vec<_>>().join(",")
}

/// What could not be checked, or had nothing to check.
fn unchecked(context: &Context<'_>, hosts: &[Host], is_clear: bool) -> [Option<Finding>; 4] {
    let listed = || hosts.iter().filter(|host| !host.is_presumed);
    let cited = |host: &Host| format!("{host}, from {}", host.source);
    let unknown: Vec<_> = listed().filter(|host| host.range.is_none()).map(cited).collect();
    let wide = listed().filter(|host| host.range.is_some_and(|range| context.is_too_wide(range)));
    let known: BTreeSet<_> = listed().filter_map(|host| host.range).collect();
    let wide = Finding::new(
        Warn,
        "too-wide",
        "these hold the whole Service range, so any Service may collide with a host in them",
    )
    .about(wide.map(cited))
    .fix("replace these entries with the hosts' names, addresses or subnets")
    .if_any();
    let is_clear = is_clear && wide.is_none() && context.inventory.has_all("Service", "services");
    let has_list = hosts.iter().any(|host| !host.is_mentioned);
    [
        wide,
        Finding::new(
            Warn,
            "unresolved",
            format!("no address is known for {}", pluralize(unknown.len(), "name")),
        )
        .about(unknown)
        .fix("add each name to a --hosts file, on one line with its address")
        .if_any(),
        (is_clear && !known.is_empty()).then(|| {
            Finding::new(
                Ok,
                "collision",
                format!("no collision among {}", pluralize(known.len(), "outside address")),
            )
        }),
        (!has_list).then(|| {
            Finding::new(Warn, "hosts", "only hosts that the cluster itself mentions were checked")
                .fix("list the company's hosts with --hosts FILE")
        }),
    ]
}
