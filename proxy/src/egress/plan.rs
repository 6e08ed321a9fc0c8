//! From the snapshot to what this node does for each EgressPolicy. Pure.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use ipnet::IpNet;
use rhumb_capture::{
    EgressMark, EgressPath, EgressRules, MarkKind, PolicyRules, Served, SteeredPods,
    nft::{Port, Ranges},
};
use rhumb_destination::{EgressPolicy, Gateway, GatewayFinding, GatewayUpdate, Uid, egress_ranges};
use rhumb_policy::IpSet;

use super::health::Health;
use crate::plan::Planner;

/// This node.
pub(super) struct Node<'a> {
    pub(super) name: &'a str,
    /// Those of its interfaces.
    pub(super) addresses: &'a [IpAddr],
}

/// One policy that this node has a part in.
#[derive(Clone, Debug)]
pub(super) struct PolicyPlan {
    pub(super) policy: Arc<EgressPolicy>,
    pub(super) number: u32,
    /// Whether it selects a pod here. If not, it has no paths.
    pub(super) has_pods: bool,
    pub(super) paths: Vec<PathPlan>,
    /// Set if this node is a gateway.
    pub(super) sources: Option<Vec<IpAddr>>,
    /// Why its tunnel or its route could not be made.
    pub(super) fault: Option<String>,
}

/// One way out, for one family.
#[derive(Clone, Debug)]
pub(super) struct PathPlan {
    pub(super) mark: EgressMark,
    /// As in [`EgressPath`].
    pub(super) address: IpAddr,
    /// The gateway's name, or the next hop.
    pub(super) name: String,
    /// What the hosts see, if that is known here.
    pub(super) source: Option<IpAddr>,
    pub(super) is_cordoned: bool,
    pub(super) health: Health,
}

/// Hands out numbers that are the same on every node and in every run, unless two texts draw the same.
#[derive(Default)]
struct Numbers(BTreeSet<u32>);

/// The policies that select one of `groups`, or this node as a gateway.
pub(super) fn policies(
    planner: &Planner<'_>,
    node: &Node<'_>,
    groups: &BTreeMap<&[String], Vec<IpAddr>>,
) -> Vec<PolicyPlan> {
    let own =
        planner.snapshot.node(node.name).map(|own| own.primary_addresses()).unwrap_or_default();
    let mut oldest_first = Vec::from_iter(planner.snapshot.egress_policies());
    oldest_first.sort_by_key(|policy| &policy.created);
    let (mut policy_numbers, mut path_numbers, mut plans) =
        (Numbers::default(), Numbers::default(), Vec::new());
    for policy in oldest_first {
        let number = policy_numbers.take(&policy.key.to_string());
        let sources = policy.gateway(node.name).map(|_| policy.sources_among(node.addresses, &own));
        let has_pods = groups.keys().any(|names| names.iter().any(|name| *name == policy.name));
        let mut path = |kind: MarkKind, address: IpAddr, name: String| {
            let mark = kind.with(path_numbers.take(&format!("{} {name} {address}", policy.key)));
            PathPlan { mark, address, name, source: None, is_cordoned: false, health: Health::Up }
        };
        let mut paths = Vec::from_iter(
            policy.spec.next_hop.map(|hop| path(MarkKind::NextHop, hop, hop.to_string())),
        );
        for gateway @ Gateway { is_cordoned, .. } in &policy.gateways {
            let (kind, addresses, known_sources) = match sources
                .as_ref()
                .filter(|_| gateway.node == node.name)
            {
                Some(sources) => (MarkKind::Local, sources.clone(), sources),
                None => {
                    (MarkKind::Tunnel, tunnel_addresses(policy, gateway, &own), &gateway.sources)
                }
            };
            paths.extend(addresses.into_iter().map(|address| {
                PathPlan {
                    source: known_sources
                        .iter()
                        .copied()
                        .find(|source| source.is_ipv4() == address.is_ipv4()),
                    is_cordoned: *is_cordoned,
                    ..path(kind, address, gateway.node.to_string())
                }
            }));
        }
        paths.retain(|_| has_pods);
        if has_pods || sources.is_some() {
            plans.push(PolicyPlan {
                policy: policy.clone(),
                number,
                has_pods,
                paths,
                sources,
                fault: None,
            });
        }
    }
    plans
}

/// A gateway's address in each family that the policy and this node have too.
fn tunnel_addresses(policy: &EgressPolicy, gateway: &Gateway, own: &[IpAddr]) -> Vec<IpAddr> {
    let is_shared = |address: &IpAddr| own.iter().any(|own| own.is_ipv4() == address.is_ipv4());
    gateway
        .addresses
        .iter()
        .copied()
        .filter(|address| policy.spec.has_family_of(*address) && is_shared(address))
        .collect()
}

/// The node's rules, less what depends on its platform.
pub(super) fn rules(
    planner: &Planner<'_>,
    node: &Node<'_>,
    groups: &BTreeMap<&[String], Vec<IpAddr>>,
    plans: &[PolicyPlan],
) -> EgressRules {
    let snapshot = planner.snapshot;
    let in_cluster = snapshot.in_cluster(&planner.config.settings);
    let steered = groups.iter().map(|(names, addresses)| {
        let own = Vec::from_iter(
            plans.iter().filter(|plan| names.iter().any(|name| *name == plan.policy.name)),
        );
        let taken = egress_ranges(&Vec::from_iter(own.iter().map(|plan| plan.policy.clone())));
        let hosts =
            own.iter().zip(taken).map(|(plan, hosts)| (plan.number, hosts.ranges().collect()));
        SteeredPods { addresses: ranges_of(addresses.iter()), hosts: hosts.collect() }
    });
    let (own, peers): (Vec<_>, Vec<_>) =
        snapshot.nodes().partition(|other| other.name.as_str() == node.name);
    EgressRules {
        own: own.iter().flat_map(|own| own.primary_addresses()).collect(),
        peers: peers.iter().map(|peer| peer.primary_addresses()).collect(),
        nodes: Arc::new(
            snapshot.nodes().flat_map(|node| &node.addresses).copied().map(Port::host).collect(),
        ),
        in_cluster: in_cluster.ranges.ranges().collect(),
        in_cluster_pods: Arc::new(in_cluster.pods.into_iter().map(Port::host).collect()),
        aliases: planner.aliases(),
        policies: plans.iter().map(PolicyPlan::rules).collect(),
        pods: steered.collect(),
        ..EgressRules::default()
    }
}

impl PolicyPlan {
    pub(super) fn rules(&self) -> PolicyRules {
        let path = |path: &PathPlan| EgressPath {
            mark: path.mark,
            address: path.address,
            is_chosen: self.is_chosen(path),
        };
        let served = self
            .sources
            .clone()
            .map(|sources| Served { hosts: self.policy.spec.hosts().ranges().collect(), sources });
        PolicyRules {
            number: self.number,
            key: self.policy.key,
            paths: self.paths.iter().map(path).collect(),
            served,
        }
    }

    /// New flows take the best paths that there are. A cordoned gateway is better than none, since it has the right address.
    fn is_chosen(&self, path: &PathPlan) -> bool {
        let rank = |path: &PathPlan| {
            (path.health != Health::Down).then_some((path.is_cordoned, path.health))
        };
        let rivals =
            self.paths.iter().filter(|other| other.address.is_ipv4() == path.address.is_ipv4());
        rank(path).is_some() && rank(path) == rivals.filter_map(rank).min()
    }

    /// What this node cannot do as a gateway.
    fn gateway_fault(&self) -> Option<String> {
        let lacking = self.policy.families_lacking(self.sources.as_ref()?);
        let has_ranges = self
            .policy
            .spec
            .gateway
            .as_ref()
            .is_some_and(|gateway| !gateway.source_cidrs.is_empty());
        let place = if has_ranges { "in sourceCIDRs" } else { "that its Node lists" };
        let lack = (!lacking.is_empty())
            .then(|| format!("it has no {} address {place}", lacking.join(" or ")));
        self.fault.clone().or(lack)
    }

    /// What the operator should know about this policy on this node.
    pub(super) fn problems(&self) -> Vec<String> {
        let fault = match self.gateway_fault() {
            Some(fault) => Some(format!("this node is a gateway, but {fault}")),
            None => self.fault.clone(),
        };
        let silent =
            self.paths.iter().filter(|path| path.health == Health::Down && self.fault.is_none());
        let silent =
            silent.map(|path| format!("gateway {} does not answer at {}", path.name, path.address));
        let usable = self.paths.iter().filter(|path| self.is_chosen(path)).map(|path| path.address);
        let lacking = self.policy.families_lacking(&Vec::from_iter(usable));
        let refusal = (self.has_pods && !lacking.is_empty()).then(|| {
            format!(
                "this node has no way out for {}, so those calls are refused",
                lacking.join(" or ")
            )
        });
        let all = fault.into_iter().chain(silent).chain(refusal);
        all.map(|problem| format!("{}: {problem}", self.policy.origin())).collect()
    }

    /// Where the snapshot's reports on the gateways differ from what `node` knows.
    pub(super) fn updates(&self, node: &str) -> impl Iterator<Item = GatewayUpdate> {
        self.policy.gateways.iter().filter_map(move |Gateway { node: gateway, report, .. }| {
            let finding = match self.sources.as_ref().filter(|_| *gateway == node) {
                Some(sources) => {
                    // With no tunnel it serves from no address.
                    let sources = if self.fault.is_some() { Vec::new() } else { sources.clone() };
                    let fault = self.gateway_fault();
                    let is_news =
                        (report.sources.as_ref(), &report.fault) != (Some(&sources), &fault);
                    is_news.then_some(GatewayFinding::Own { sources, fault })
                }
                None => {
                    // A fault of this node's own says nothing of the gateway.
                    let paths = self
                        .paths
                        .iter()
                        .filter(|path| path.name == *gateway && self.fault.is_none());
                    match (paths.map(|path| path.health).min(), &report.unreachable_from) {
                        (Some(Health::Down), None) => Some(GatewayFinding::Answers(false)),
                        (Some(Health::Up) | None, Some(from)) if from == node => {
                            Some(GatewayFinding::Answers(true))
                        }
                        _ => None,
                    }
                }
            };
            Some(GatewayUpdate {
                policy: self.policy.name.clone(),
                gateway: gateway.clone(),
                finding: finding?,
            })
        })
    }

    /// A plan for a policy that this node has no part in.
    pub(super) fn idle(policy: &Arc<EgressPolicy>) -> Self {
        Self {
            policy: policy.clone(),
            number: 0,
            has_pods: false,
            paths: Vec::new(),
            sources: None,
            fault: None,
        }
    }
}

impl Numbers {
    fn take(&mut self, text: &str) -> u32 {
        let draw = |text: &str| Uid::from(text).0 as u32 % EgressMark::NUMBERS;
        let (mut number, mut attempt) = (draw(text), 0);
        while EgressMark::is_reserved(number) || !self.0.insert(number) {
            attempt += 1;
            number = draw(&format!("{attempt} {text}"));
        }
        number
    }
}

fn ranges_of<'a>(addresses: impl Iterator<Item = &'a IpAddr>) -> Ranges {
    IpSet::from_iter(addresses.copied().map(IpNet::from)).ranges().collect()
}

#[cfg(test)]
mod tests {
    use Health::{Down, Unknown, Up};

    use super::*;

    #[test]
    fn new_flows_prefer_a_gateway_that_answers_and_use_a_cordoned_one_only_as_the_last() {
        for (gateways, wanted) in [
            ([(Up, false), (Up, false)], [true, true]),
            ([(Up, false), (Unknown, false)], [true, false]),
            ([(Down, false), (Unknown, false)], [false, true]),
            ([(Up, true), (Unknown, false)], [false, true]),
            ([(Up, true), (Down, false)], [true, false]),
            ([(Down, true), (Down, false)], [false, false]),
        ] {
            let path = |(health, is_cordoned)| PathPlan {
                mark: MarkKind::Tunnel.with(1),
                address: [10, 0, 0, 1].into(),
                name: String::new(),
                source: None,
                is_cordoned,
                health,
            };
            let plan = PolicyPlan {
                paths: gateways.map(path).into(),
                ..PolicyPlan::idle(&Arc::default())
            };
            assert_eq!(
                Vec::from_iter(plan.rules().paths.iter().map(|path| path.is_chosen)),
                wanted,
                "{gateways:?}"
            );
        }
    }

    #[test]
    fn two_texts_that_draw_one_number_get_two() {
        let mut numbers = Numbers::default();
        assert_ne!(numbers.take("same"), numbers.take("same"));
    }
}
