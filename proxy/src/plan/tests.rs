//! The generated tables, run by a small model of netfilter, against the classifier.

use std::{collections::BTreeSet, net::SocketAddr};

use proptest::prelude::*;
use rhumb_capture::{
    SharedSet,
    nft::{Action, Hook, Match, Table},
};
use rhumb_destination::{Class, Disposition, HandledBy, Object, Source, Target, classify};
use rhumb_fixtures::world::{self, CALLER, NODE, World, address, targets, world};

use super::{ports::protocol_number, *};

const POD: [&str; 2] = ["192.168.0.2", "fd99::2"];
const STRANGER: [&str; 2] = ["192.168.0.3", "fd99::3"];
/// What the node refuses, and whether it has a socket balancer.
const DATA_PLANES: [(Refused, bool); 4] = [
    (Refused::EmptyPorts, false),
    (Refused::Everything, false),
    (Refused::Nothing, false),
    (Refused::Nothing, true),
];

#[derive(Debug, PartialEq)]
enum Fate {
    /// The agent gets a connection that was dialled to this address.
    Agent,
    /// kube-proxy translates it as a flow to this ClusterIP.
    KubeProxy(IpAddr),
    /// It leaves the node for this address.
    Network {
        to: IpAddr,
        masqueraded: bool,
    },
    Refused,
}

struct Flow {
    source: IpAddr,
    original: IpAddr,
    to: Port,
    translated: bool,
}

fn moved(address: IpAddr, net: IpNet) -> IpAddr {
    match (address, net) {
        (IpAddr::V4(a), IpNet::V4(n)) => (a & n.hostmask() | n.network()).into(),
        (IpAddr::V6(a), IpNet::V6(n)) => (a & n.hostmask() | n.network()).into(),
        _ => panic!("a rule mixes families"),
    }
}

/// Runs a flow's first packet through the chains of one hook within some priorities.
fn run(
    tables: &[&Table],
    hook: Hook,
    priorities: std::ops::Range<i32>,
    flow: &mut Flow,
) -> Option<Action> {
    let mut chains: Vec<_> =
        tables.iter().flat_map(|t| t.chains.iter().map(move |chain| (t, chain))).collect();
    chains.retain(|(_, chain)| chain.hook == hook && priorities.contains(&chain.priority));
    chains.sort_by_key(|(_, chain)| chain.priority);
    for (table, chain) in chains {
        let has = |set: &str, ip| {
            table
                .ranges
                .iter()
                .find(|(name, _)| name == set)
                .unwrap()
                .1
                .iter()
                .any(|r| r.contains(&ip))
        };
        let has_port = |set: &str, port| {
            table.ports.iter().find(|(name, _)| name == set).unwrap().1.contains(&port)
        };
        let rule = chain.rules.iter().find(|rule| {
            let mut seen = flow.to;
            let fits =
                !matches!(rule.1, Action::Redirect(to) if to.is_ipv4() != seen.address.is_ipv4());
            fits && rule.0.iter().all(|condition| match condition {
                Match::Protocol(number) => flow.to.protocol == *number,
                Match::MidStream | Match::Mark(_) | Match::Established | Match::OneIn(_) => false,
                Match::New | Match::NotLocal | Match::NotMark(_) => true,
                Match::Port(port) => flow.to.port == *port,
                Match::Ports(ports) => ports.contains(&flow.to.port),
                Match::FirstAndUntranslated => !flow.translated,
                Match::To(net) => net.contains(&flow.to.address),
                Match::OriginallyTo(net) => net.contains(&flow.original),
                Match::FromSet(set) => has(set, flow.source),
                Match::ToSet(set) => has(set, seen.address),
                Match::ToPort(set) => has_port(set, seen),
                Match::SeenIn(net) => {
                    seen.address = moved(seen.address, *net);
                    true
                }
                other => panic!("no outbound plaintext rule has {other:?}"),
            })
        });
        match rule.map(|rule| rule.1.clone()) {
            None | Some(Action::Accept) => {}
            Some(Action::Disguise(net)) => flow.to.address = moved(flow.to.address, net),
            Some(Action::MoveTo(net)) => {
                flow.to.address = moved(flow.to.address, net);
                flow.translated = true;
                return None;
            }
            action => return action,
        }
    }
    None
}

struct Model {
    snapshot: Snapshot,
    config: Config,
    base: Table,
    live: Table,
    node: Table,
    plan: PodPlan,
    refused: Refused,
}

impl Model {
    fn new(
        World { objects, settings }: World,
        refused: Refused,
        has_socket_balancer: bool,
    ) -> Self {
        let mut snapshot: Snapshot = objects.into_iter().collect();
        snapshot.set_socket_balancer(NODE, has_socket_balancer);
        let config = Config::resolve(&settings, &snapshot);
        let mut ports = ServicePorts::default();
        for i in 0..32 {
            ports.refresh(&snapshot, address(i), NODE);
        }
        let policies = &PodPolicies::default();
        let planner = Planner {
            snapshot: &snapshot,
            config: &config,
            ports: &ports,
            declared: &Default::default(),
            policies,
        };
        let plan = planner.pod(&CALLER.into(), &mut CommonPlans::default());
        let addresses = POD.map(|a| a.parse().unwrap());
        let listeners: [SocketAddr; 2] = ["127.0.0.1:1", "[::1]:1"].map(|a| a.parse().unwrap());
        let node =
            planner.node([(&addresses[..], &plan, &plan.bypass)].into_iter(), refused).table();
        let (base, live) = (
            planner.base(&plan, 1).table(),
            planner.live(&plan, 1, &listeners, None).table_for(plan.has_socket_balancer),
        );
        Self { snapshot, config, base, live, node, plan, refused }
    }

    /// Whether kube-proxy knows this port, and if so whether it has endpoints for it.
    fn kube_proxy(&self, address: IpAddr, target: Target) -> Option<bool> {
        let service =
            self.snapshot.service_at(address).filter(|s| s.steward != HandledBy::OtherProxy)?;
        let port = service.port(target.address.port(), target.protocol)?;
        Some(!self.snapshot.backends(service, address, port, Some(NODE)).is_empty())
    }

    fn kube_proxy_refuses(&self, address: IpAddr, target: Target) -> bool {
        let known = self.kube_proxy(address, target);
        let in_range = self.config.service_ranges.iter().any(|range| range.contains(&address));
        match self.refused {
            Refused::Nothing => false,
            Refused::EmptyPorts => known == Some(false),
            Refused::Everything => known == Some(false) || in_range,
        }
    }

    fn fate(&self, sources: [&str; 2], pod: &[&Table], target: Target) -> Fate {
        let (all, original) = (i32::MIN..i32::MAX, target.address.ip());
        let socket_balancer =
            self.kube_proxy(original, target).filter(|_| self.plan.has_socket_balancer);
        if let Some(has_endpoints) = socket_balancer {
            return if has_endpoints { Fate::KubeProxy(original) } else { Fate::Refused };
        }
        let to = Port {
            address: original,
            protocol: protocol_number(target.protocol),
            port: target.address.port(),
        };
        let source = sources[usize::from(original.is_ipv6())].parse().unwrap();
        let mut flow = Flow { source, original, to, translated: false };
        match run(pod, Hook::NatOutput, all.clone(), &mut flow) {
            Some(Action::Redirect(_)) => return Fate::Agent,
            Some(_) => return Fate::Refused,
            None => {}
        }
        let (node, mut flow) =
            (&[&self.node], Flow { original: flow.to.address, translated: false, ..flow });
        run(node, Hook::NatPrerouting, all.clone(), &mut flow);
        let is_taken = !flow.translated && !self.plan.has_socket_balancer;
        if let Some(has_endpoints) = self.kube_proxy(flow.to.address, target).filter(|_| is_taken) {
            return if has_endpoints { Fate::KubeProxy(flow.to.address) } else { Fate::Refused };
        }
        // kube-proxy's filter, at both the priorities that it has had.
        for priorities in [i32::MIN..-110, -110..0] {
            if run(node, Hook::FilterForward, priorities, &mut flow).is_some()
                || self.kube_proxy_refuses(flow.to.address, target)
            {
                return Fate::Refused;
            }
        }
        run(node, Hook::FilterForward, 0..i32::MAX, &mut flow);
        Fate::Network {
            masqueraded: run(node, Hook::NatPostrouting, all, &mut flow).is_some(),
            to: flow.to.address,
        }
    }

    /// What the node does with no mesh.
    fn unmeshed(&self, to: IpAddr, target: Target) -> Fate {
        match self.kube_proxy(to, target) {
            Some(true) => Fate::KubeProxy(to),
            Some(false) => Fate::Refused,
            None if self.kube_proxy_refuses(to, target) => Fate::Refused,
            None => Fate::Network { to, masqueraded: false },
        }
    }
}

proptest! {
    #![proptest_config(world::config())]

    #[test]
    fn the_rules_agree_with_the_classifier(mut world in world(), (refused, has_socket_balancer) in prop::sample::select(&DATA_PLANES[..]), sidecar in prop::bool::weighted(0.2)) {
        for object in &mut world.objects {
            if let Object::Pod(pod) = object && let Some(details) = &mut Arc::make_mut(pod).details {
                details.sidecar = sidecar;
            }
        }
        let model = Model::new(world, refused, has_socket_balancer);
        let pod = CALLER.into();
        for (target, ..) in targets() {
            let verdict = classify(&model.snapshot, &model.config, Source { pod: Some(&pod), node: Some(NODE) }, target);
            let (to, aliased) = (verdict.address, verdict.address != target.address.ip());
            let cloaked = model.plan.cloak.contains(to);
            let wanted = match (verdict.path, model.unmeshed(to, target)) {
                (Disposition::Balanced, _) => Fate::Agent,
                (Disposition::Refused, _) => Fate::Refused,
                (Disposition::PastKubeProxy, _) if !cloaked && model.kube_proxy_refuses(to, target) => Fate::Refused,
                (Disposition::PastKubeProxy, _) => Fate::Network { to, masqueraded: !model.plan.keep_address.contains(to) },
                // A flow for a Service that no proxy took must not reach the address's other owner.
                (Disposition::KubeProxy | Disposition::Sidecar, Fate::Network { .. }) if model.plan.bypass.contains(to) => Fate::Refused,
                (Disposition::KubeProxy | Disposition::AsDialled | Disposition::Sidecar, unmeshed) => unmeshed,
            };
            prop_assert_eq!(&model.fate(POD, &[&model.base, &model.live], target), &wanted, "{:?} {:?}", target, verdict);

            // With no agent, nothing external changes, and Services go to kube-proxy or nowhere.
            let alone = model.fate(POD, &[&model.base], target);
            match verdict.reason.class() {
                Class::Service if aliased && alone == Fate::Refused => {}
                Class::Service if wanted == Fate::Agent => prop_assert_eq!(alone, Fate::KubeProxy(to)),
                _ => prop_assert_eq!(alone, wanted),
            }

            let stranger = if aliased { Fate::Refused } else { model.unmeshed(to, target) };
            prop_assert_eq!(model.fate(STRANGER, &[], target), stranger);
        }
    }

    #[test]
    fn ports_kept_up_to_date_equal_ports_made_anew(old in world(), new in world()) {
        let refreshed = |mut ports: ServicePorts, world: &World| {
            let snapshot = world.objects.iter().cloned().collect();
            for i in 0..32 { ports.refresh(&snapshot, address(i), NODE); }
            ports
        };
        let mut kept = refreshed(refreshed(ServicePorts::default(), &old), &new);
        let mut anew = refreshed(ServicePorts::default(), &new);
        anew.take_edits();

        // The edits lead to the same sets, and none is made in vain.
        let mut shared = BTreeSet::new();
        for (set, port, is_member) in kept.take_edits() {
            let is_news = if is_member { shared.insert((set, port)) } else { shared.remove(&(set, port)) };
            prop_assert!(is_news);
        }
        let all = anew.balanced.iter().chain(anew.passed.iter()).map(|port| (SharedSet::Services, *port));
        let balanced = anew.balanced.iter().map(|port| (SharedSet::Balanced, *port));
        prop_assert_eq!(shared, all.chain(balanced).collect::<BTreeSet<_>>());
        prop_assert_eq!(kept, anew);
    }
}
