//! Writes AuthorizationPolicies that let in the callers which have been seen, and no others.
//!
//! It goes only by what the servers' own agents have let in, so a caller that was refused earns nothing. [`Plan`] is
//! the decisions, `selector` picks each workload's labels, and `yaml` writes the result.

mod selector;
mod yaml;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use rhumb_policy::PortSet;
use serde::Serialize;
use smol_str::SmolStr;

use self::selector::{Labels, Selection};
pub use self::yaml::span;
use crate::{
    call::Side,
    pages::{Edge, EdgesPage, Workload},
    party::{OTHER_HOSTS, Party},
    sides::ClientSides,
};

/// The policies, in an order that is safe to apply. It prints as YAML.
pub struct Plan {
    policies: Vec<Policy>,
    /// What strict mode would cut.
    pub strict_cuts: Vec<StrictCut>,
    /// The workloads that no selector can pick out.
    unlabelled: Vec<SmolStr>,
    /// How long the workloads have been watched: the shortest time and the longest.
    watched_seconds: [f64; 2],
}

/// Plaintext calls that strict mode would refuse.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct StrictCut {
    /// The caller.
    pub from: SmolStr,
    /// The workload that it calls.
    pub to: SmolStr,
    /// On which port.
    pub port: u16,
    /// How many are open now.
    pub open_connections: u64,
    /// Whether its new connections would be refused too. If not, only the open ones are at stake.
    pub stays_plaintext: bool,
    /// The commands that prevent it.
    pub fix: Vec<String>,
}

struct Policy {
    workload: SmolStr,
    selector: Labels,
    /// None for the policy that closes all other ports.
    port: Option<u16>,
    /// On the node of its pods that has watched it for the least time, and on any that has for the longest.
    watched_seconds: [f64; 2],
    /// Each has the callers that it is there for.
    service_accounts: BTreeMap<SmolStr, BTreeSet<SmolStr>>,
    addresses: BTreeMap<IpAddr, String>,
    /// Whether it has callers that are not pods, and so may get others like them.
    has_outsiders: bool,
    /// Why enforcing it would not be safe. With any, it only audits.
    doubts: BTreeSet<String>,
}

/// One caller of one port, from all of the server's nodes.
#[derive(Default)]
struct Caller {
    identities: BTreeSet<SmolStr>,
    sources: BTreeSet<IpAddr>,
    open_sources: BTreeSet<IpAddr>,
    open_plaintext: u64,
    stays_plaintext: bool,
    needs_exemption: bool,
}

type Callers<'a> = BTreeMap<&'a SmolStr, Caller>;

impl Plan {
    /// For the workloads that `is_wanted`. `is_complete` says that every agent has answered.
    pub fn new(
        pages: &[EdgesPage],
        is_wanted: impl Fn(&Workload) -> bool,
        is_complete: bool,
    ) -> Self {
        let (mut workloads, callers) = (join_workloads(pages), join_callers(pages));
        workloads.retain(|name, workload| workload.has_pod || callers.contains_key(name));
        let mut plan = Self {
            policies: Vec::new(),
            strict_cuts: Vec::new(),
            unlabelled: Vec::new(),
            watched_seconds: [f64::MAX, 0.0],
        };
        for workload in workloads.values().filter(|workload| is_wanted(workload)) {
            let watched = [least_watched(pages, workload), workload.watched_seconds];
            let [shortest, longest] = plan.watched_seconds;
            plan.watched_seconds = [shortest.min(watched[0]), longest.max(watched[1])];
            let no_ports = BTreeMap::new();
            let ports = callers.get(&workload.name).unwrap_or(&no_ports);
            plan.strict_cuts.extend(strict_cuts(workload, ports));
            match selector::choose(workload, workloads.values()) {
                Some(selection) => plan.policies.extend(policies(
                    workload,
                    &selection,
                    ports,
                    watched,
                    is_complete,
                )),
                None => plan.unlabelled.push(workload.name.clone()),
            }
        }
        // One policy has all the callers of its port, so none depends on another. Those that allow nobody come last.
        plan.policies.sort_by_key(|policy| policy.port.is_none());
        plan
    }

    /// The sentence that comes before [`Self::strict_cuts`].
    pub fn strict_heading(&self) -> &'static str {
        match self.strict_cuts.is_empty() {
            true => "Strict mode would cut none of these calls.",
            false => "Strict mode would cut these calls. Before you turn it on:",
        }
    }
}

/// The pods of a StatefulSet need not have the same callers, so one node's long watch does not speak for another's.
fn least_watched(pages: &[EdgesPage], workload: &Workload) -> f64 {
    let on_nodes = pages.iter().flat_map(|page| &page.workloads);
    let with_pods = on_nodes.filter(|other| other.name == workload.name && other.has_pod);
    with_pods.map(|other| other.watched_seconds).fold(workload.watched_seconds, f64::min)
}

fn join_workloads(pages: &[EdgesPage]) -> BTreeMap<&SmolStr, Workload> {
    let mut joined = BTreeMap::new();
    for workload in pages.iter().flat_map(|page| &page.workloads) {
        let all = joined.entry(&workload.name).or_insert_with(|| workload.clone());
        all.labels.retain(|key, value| workload.labels.get(key) == Some(value));
        all.has_pod |= workload.has_pod;
        all.has_mtls |= workload.has_mtls;
        all.may_lack_callers |= workload.may_lack_callers;
        all.watched_seconds = all.watched_seconds.max(workload.watched_seconds);
    }
    joined
}

/// By workload and port.
fn join_callers(pages: &[EdgesPage]) -> BTreeMap<&SmolStr, BTreeMap<u16, Callers<'_>>> {
    let all = || pages.iter().flat_map(|page| &page.edges);
    let sides = ClientSides::among(all().map(|edge| &edge.link));
    let mut joined = BTreeMap::<_, BTreeMap<_, Callers<'_>>>::new();
    for edge @ Edge { link, .. } in
        all().filter(|edge| edge.link.side == Side::Server && !edge.link.is_own_node)
    {
        let callers = joined.entry(&link.to).or_default().entry(link.port).or_default();
        let caller = callers.entry(sides.caller(link)).or_default();
        caller.identities.extend((!link.identity.is_empty()).then(|| link.identity.clone()));
        if !link.mtls {
            caller.sources.extend(&edge.sources);
            caller.open_sources.extend(&edge.open_sources);
            caller.open_plaintext += edge.total.open;
            caller.stays_plaintext |= edge.stays_plaintext;
            caller.needs_exemption |= edge.needs_exemption;
        }
    }
    joined
}

fn policies(
    workload: &Workload,
    selection: &Selection,
    ports: &BTreeMap<u16, Callers<'_>>,
    watched_seconds: [f64; 2],
    is_complete: bool,
) -> Vec<Policy> {
    let doubts = [
        (!is_complete).then(|| "not every agent was asked, so it may have other callers".into()),
        workload.may_lack_callers.then(|| "some of its callers may have gone unrecorded".into()),
        selection.also_selects.as_ref().map(|other| format!("its labels also select {other}")),
    ];
    let empty = |port| Policy {
        workload: workload.name.clone(),
        selector: selection.labels.clone(),
        port,
        watched_seconds,
        has_outsiders: false,
        service_accounts: BTreeMap::new(),
        addresses: BTreeMap::new(),
        doubts: doubts.iter().flatten().cloned().collect(),
    };
    let mut policies = Vec::new();
    for (port, callers) in ports {
        let mut policy = empty(Some(*port));
        callers.iter().for_each(|(name, caller)| policy.allow(name, caller, workload.has_mtls));
        policies.push(policy);
    }
    // Where a policy is enforced, one that audits counts for nothing.
    let mut closing = empty(None);
    if closing.doubts.is_empty() && policies.iter().any(|policy| !policy.doubts.is_empty()) {
        closing
            .doubts
            .insert("enforcing it would override the policies that audit its ports".into());
    }
    policies.push(closing);
    policies
}

impl Policy {
    fn allow(&mut self, name: &SmolStr, caller: &Caller, server_has_mtls: bool) {
        let mut allow_addresses = |addresses: &BTreeSet<IpAddr>, note: String| {
            self.addresses.extend(addresses.iter().map(|address| (*address, note.clone())));
        };
        self.has_outsiders |= Party::of(name).namespace().is_none();
        match Party::of(name) {
            Party::Host(OTHER_HOSTS) => {
                self.doubts.insert(
                    "it has too many outside callers to list; add their ranges to cidrs".into(),
                );
            }
            Party::Host(_) => allow_addresses(&caller.sources, "outside the mesh".into()),
            Party::Node(_) => {
                allow_addresses(&caller.sources, format!("{name}, or a client that it masquerades"))
            }
            Party::Workload { .. } => {
                allow_addresses(
                    &caller.open_sources,
                    format!("{name}: plaintext that is still open"),
                );
                for identity in &caller.identities {
                    self.service_accounts.entry(identity.clone()).or_default().insert(name.clone());
                }
                if !server_has_mtls {
                    self.doubts.insert(
                        "it has no mTLS, so its callers have no identity; enrol it with mTLS"
                            .into(),
                    );
                } else if caller.stays_plaintext {
                    self.doubts.insert(format!("{name} calls in plaintext, with no identity"));
                }
            }
        }
    }
}

fn strict_cuts(workload: &Workload, ports: &BTreeMap<u16, Callers<'_>>) -> Vec<StrictCut> {
    let (open_ports, _) = PortSet::read(&workload.plaintext_ports, |_| None);
    let at_stake = ports.iter().filter(|(port, _)| !open_ports.contains(**port));
    let cut = at_stake.flat_map(|(port, callers)| {
        callers.iter().map(move |(from, caller)| (*port, *from, caller))
    });
    let cut = Vec::from_iter(
        cut.filter(|(.., caller)| caller.stays_plaintext || caller.open_plaintext > 0),
    );
    // One annotation has to name every port that stays open.
    let to_exempt = cut.iter().filter(|(.., caller)| caller.needs_exemption);
    let to_open = BTreeSet::from_iter(to_exempt.map(|(port, ..)| port.to_string()));
    let kept = Some(open_ports.to_string()).filter(|ports| !ports.is_empty());
    let annotation = Vec::from_iter(kept.into_iter().chain(to_open)).join(",");
    let describe = |(port, from, caller): (u16, &SmolStr, &Caller)| StrictCut {
        from: from.clone(),
        to: workload.name.clone(),
        port,
        open_connections: caller.open_plaintext,
        stays_plaintext: caller.stays_plaintext,
        fix: match Party::of(from) {
            Party::Workload { namespace, kind, name } if !caller.needs_exemption => {
                let enrol = format!(
                    "kubectl label namespace {namespace} rhumb.dev/mesh=enabled --overwrite"
                );
                let restart = match kind {
                    "deploy" | "sts" | "ds" => {
                        format!("kubectl -n {namespace} rollout restart {kind}/{name}")
                    }
                    _ => format!("# then have {from} connect again"),
                };
                let steps = [
                    caller.stays_plaintext.then_some(enrol),
                    (caller.open_plaintext > 0).then_some(restart),
                ];
                steps.into_iter().flatten().collect()
            }
            _ => Vec::from_iter(annotate(&workload.name, &annotation)),
        },
    };
    cut.into_iter().map(describe).collect()
}

/// The command that leaves these ports of a workload open to plaintext.
fn annotate(workload: &str, ports: &str) -> Option<String> {
    let Party::Workload { namespace, kind, name } = Party::of(workload) else { return None };
    Some(match kind {
        "deploy" | "sts" | "ds" | "rollout" => {
            let metadata = format!(
                r#"{{"metadata": {{"annotations": {{"rhumb.dev/plaintext-ports": "{ports}"}}}}}}"#
            );
            format!(
                r#"kubectl -n {namespace} patch {kind}/{name} --type merge -p '{{"spec": {{"template": {metadata}}}}}'"#
            )
        }
        "pod" => format!(
            "kubectl -n {namespace} annotate pod/{name} --overwrite rhumb.dev/plaintext-ports={ports}"
        ),
        _ => format!("# annotate the pods of {workload} with rhumb.dev/plaintext-ports={ports}"),
    })
}
