//! The classifier against a model that uses no index and no shared code.

use proptest::prelude::*;
use rhumb_destination::*;

use crate::world::{self, CALLER, NODE, World, address, targets, world};

/// The row, and the Service or pod that is reached.
fn model(
    World { objects, settings }: &World,
    target: Target,
    index: u8,
    alias: Option<u8>,
) -> (Reason, Option<Name>) {
    let in_range = settings.service_cidrs.iter().any(|range| range.contains(&address(index)));
    let ip = if in_range { address(index) } else { target.address.ip() };
    let service = objects.iter().find_map(|object| match object {
        Object::Service(s) if s.cluster_ips.contains(&ip) => s
            .ports
            .iter()
            .any(|p| (p.number, p.protocol) == (target.address.port(), target.protocol))
            .then_some(s),
        _ => None,
    });
    let name = service.map(|service| service.name.clone());
    let mut pods: Vec<_> = (objects.iter())
        .filter_map(|object| match object {
            Object::Pod(pod) if pod.addresses.contains(&ip) => {
                Some((pod.terminating, pod.name.clone()))
            }
            _ => None,
        })
        .collect();
    pods.sort();
    let excluded = settings.exclude.iter().any(|cidr| cidr.contains(&ip))
        || objects.iter().any(|object| {
            let Object::Policy(policy) = object else { return false };
            let selectors = [&policy.spec.namespace_selector, &policy.spec.pod_selector];
            selectors
                .iter()
                .all(|selector| selector.match_labels.values().all(|team| team == "shop"))
                && policy.spec.exclude.iter().any(|e| {
                    e.cidr.contains(&ip) && e.except.iter().all(|hole| !hole.contains(&ip))
                })
        });
    match alias.filter(|_| in_range) {
        Some(241) => (Reason::ExternalAlias, None),
        Some(_) => (Reason::ServiceAlias, name),
        None if service.is_some_and(|s| s.steward == HandledBy::Cluster) => {
            (Reason::ClusterService, name)
        }
        None if !pods.is_empty() => (Reason::PodAddress, Some(pods[0].1.clone())),
        None if excluded => (Reason::Excluded, None),
        None if service.is_some() => (Reason::ClusterIp, name),
        None => (Reason::Unmatched, None),
    }
}

proptest! {
    #![proptest_config(world::config())]

    #[test]
    fn the_classifier_agrees_with_a_naive_model(world in world()) {
        let snapshot: Snapshot = world.objects.iter().cloned().collect();
        let config = Config::resolve(&world.settings, &snapshot);
        prop_assert_eq!(&config.problems, &[]);
        let pod = CALLER.into();
        for (target, index, alias) in targets() {
            let verdict = classify(&snapshot, &config, Source { pod: Some(&pod), node: Some(NODE) }, target);
            prop_assert_eq!(verdict.rule.is_some(), verdict.reason == Reason::Excluded);
            let got = (verdict.reason, verdict.service.or(verdict.pod));
            prop_assert_eq!(got, model(&world, target, index, alias), "{:?}", target);
        }
    }

    #[test]
    fn changes_lead_to_the_same_snapshot_in_any_order(old in world(), new in world(), turn in 0..50usize) {
        let [mut snapshot, wanted] = [old, new].map(|world| world.objects.into_iter().collect::<Snapshot>());
        let mut changes = snapshot.changes_to(&wanted);
        let turn = turn.min(changes.len());
        changes.rotate_left(turn);
        changes[..turn].reverse();
        for change in changes {
            snapshot.apply(change);
        }
        prop_assert_eq!(snapshot, wanted);
    }
}
