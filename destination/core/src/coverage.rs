//! Finds the policy that would leave some pod with no Service address at all.
//!
//! [`crate::Config::resolve`] adds the policies one at a time. A policy counts together with those that have
//! its selectors, and those that have none. A policy that has none counts together with all the others.
//! Each is added in time that depends on its own size, and not on how many came before it.

use std::{collections::HashMap, net::IpAddr, ops::RangeInclusive};

use ipnet::IpNet;
use rangemap::RangeInclusiveSet;
use rhumb_policy::{IpSet, OutboundSpec, Selector};

/// Addresses of one family, as numbers.
type Addresses = RangeInclusiveSet<u128>;

/// What the policies so far exclude of each Service range.
pub(crate) struct Coverage<'a>(Vec<RangeCoverage<'a>>);

struct RangeCoverage<'a> {
    range: IpNet,
    /// What the policies with no selector exclude.
    for_every_pod: Addresses,
    /// The policies with each pair of selectors. Under None are all policies, whatever their selectors.
    groups: HashMap<Option<[&'a Selector; 2]>, Group>,
}

#[derive(Default)]
struct Group {
    excluded: Addresses,
    /// Every address of the range below this one is known to be excluded, so no search goes over those twice.
    first_gap: u128,
}

impl<'a> Coverage<'a> {
    /// For adding any of these policies. A range that not even all of them cover needs no watching.
    pub(crate) fn new(
        service_ranges: &[IpNet],
        policies: impl Iterator<Item = &'a OutboundSpec>,
    ) -> Self {
        let all = IpSet::union_of(policies.map(OutboundSpec::excluded));
        let is_at_risk = |range: &&IpNet| IpSet::from(**range).without(&all).is_empty();
        let empty = |&range| RangeCoverage {
            range,
            for_every_pod: Addresses::new(),
            groups: HashMap::new(),
        };
        Self(service_ranges.iter().filter(is_at_risk).map(empty).collect())
    }

    /// Adds a policy, unless it would exclude the last of a Service range. The error is that range.
    pub(crate) fn add(&mut self, spec: &'a OutboundSpec) -> Result<(), IpNet> {
        let group = (!spec.selects_all()).then_some([&spec.namespace_selector, &spec.pod_selector]);
        let mut additions = Vec::new();
        for coverage in &mut self.0 {
            let inside = spec.excluded().intersection(&IpSet::from(coverage.range));
            let own: Addresses = inside.ranges().map(numbers).collect();
            let first_gap = coverage.first_gap(group, &own).ok_or(coverage.range)?;
            additions.push((own, first_gap));
        }
        for (coverage, (own, first_gap)) in self.0.iter_mut().zip(additions) {
            coverage.groups.entry(None).or_default().excluded.extend(own.iter().cloned());
            let entry = coverage.groups.entry(group).or_default();
            entry.first_gap = first_gap;
            match group {
                Some(_) => entry.excluded.extend(own),
                None => coverage.for_every_pod.extend(own),
            }
        }
        Ok(())
    }
}

impl<'a> RangeCoverage<'a> {
    /// The first address of the range that would still not be excluded, if `own` joined the group.
    fn first_gap(&mut self, group: Option<[&'a Selector; 2]>, own: &Addresses) -> Option<u128> {
        let group = self.groups.entry(group).or_default();
        let range = numbers(self.range.network()..=self.range.broadcast());
        let sets = [own, &group.excluded, &self.for_every_pod];
        let mut next = group.first_gap.max(*range.start());
        while let Some(covered) = sets.iter().find_map(|set| set.get(&next)) {
            next = covered.end().checked_add(1).filter(|next| range.contains(next))?;
        }
        Some(next)
    }
}

fn numbers(addresses: RangeInclusive<IpAddr>) -> RangeInclusive<u128> {
    let number = |address: &IpAddr| match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    };
    number(addresses.start())..=number(addresses.end())
}
