//! Which policies are accepted, against a model that works each one out from the start.

use std::sync::Arc;

use proptest::prelude::*;
use rhumb_destination::*;
use rhumb_policy::{IpSet, OutboundSpec};

use crate::world::{self, world};

fn refused_by_model(policies: &[OutboundSpec], ranges: &[ipnet::IpNet]) -> Vec<usize> {
    let (mut accepted, mut refused) = (Vec::<&OutboundSpec>::new(), Vec::new());
    for (index, spec) in policies.iter().enumerate() {
        let together = accepted.iter().filter(|other| {
            let is_same = other.pod_selector == spec.pod_selector
                && other.namespace_selector == spec.namespace_selector;
            !other.shadow_all_services && (is_same || other.selects_all() || spec.selects_all())
        });
        let excluded = together.fold(spec.excluded(), |all, other| all.union(&other.excluded()));
        let covers = ranges.iter().any(|range| IpSet::from(*range).without(&excluded).is_empty());
        if covers && !spec.shadow_all_services {
            refused.push(index);
        } else {
            accepted.push(spec);
        }
    }
    refused
}

proptest! {
    #![proptest_config(world::config())]

    #[test]
    fn the_policy_that_would_exclude_the_last_service_address_is_the_one_refused(
        specs in prop::collection::vec((world::policy(), prop::bool::weighted(0.1)), 0..12),
        world in world(),
    ) {
        let specs: Vec<_> = specs.into_iter().map(|(spec, shadow_all_services)| OutboundSpec { shadow_all_services, ..spec }).collect();
        let named = |(index, spec): (usize, &OutboundSpec)| {
            Object::Policy(Arc::new(OutboundPolicy { name: format!("{index:02}").as_str().into(), spec: spec.clone() }))
        };
        let settings = Settings { service_cidrs: world.settings.service_cidrs, ..Settings::default() };
        let config = Config::resolve(&settings, &specs.iter().enumerate().map(named).collect());
        let refused = config.problems.iter().map(|problem| match problem {
            Problem::ShadowsAll { policy, .. } => policy.name.as_str().parse().unwrap(),
            other => panic!("{other}"),
        });
        prop_assert_eq!(refused.collect::<Vec<usize>>(), refused_by_model(&specs, &config.service_ranges));
    }

    #[test]
    fn a_config_changes_only_with_an_object_that_it_depends_on(world in world(), prefix in 0..2usize) {
        let mut settings = world.settings;
        // The second has the pods' and Services' own addresses under it.
        settings.alias_prefixes.external = vec![["241.0.0.0/8", "10.0.0.8/29"][prefix].parse().unwrap()];
        let mut snapshot = Snapshot::default();
        for object in world.objects {
            let before = Config::resolve(&settings, &snapshot);
            snapshot.apply(Change::Put(object.clone()));
            prop_assert!(before.depends_on(&object) || Config::resolve(&settings, &snapshot) == before);
        }
    }
}
