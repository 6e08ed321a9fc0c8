//! Picks the labels by which a policy selects a workload's pods, now and after its next rollout.

use std::collections::BTreeMap;

use smol_str::SmolStr;

use crate::{pages::Workload, party::Party};

pub(super) type Labels = BTreeMap<SmolStr, SmolStr>;

/// The labels that usually make up a workload's own selector.
const USUAL: [&str; 7] = [
    "app.kubernetes.io/name",
    "app.kubernetes.io/instance",
    "app.kubernetes.io/component",
    "app",
    "component",
    "k8s-app",
    "name",
];
/// A label whose key has one of these in it differs from pod to pod, or from release to release.
const CHANGING: [&str; 11] = [
    "hash",
    "revision",
    "version",
    "generation",
    "chart",
    "pod-name",
    "index",
    "job-name",
    "controller-uid",
    "rhumb.dev/",
    "topology.kubernetes.io/",
];

pub(super) struct Selection {
    pub(super) labels: Labels,
    /// Another workload that they select too.
    pub(super) also_selects: Option<SmolStr>,
}

/// None if the workload has no lasting label. An empty selector would take its whole namespace.
pub(super) fn choose<'a>(
    workload: &Workload,
    all: impl Iterator<Item = &'a Workload> + Clone,
) -> Option<Selection> {
    let namespace = Party::of(&workload.name).namespace();
    let neighbours = all.filter(|other| {
        other.name != workload.name && Party::of(&other.name).namespace() == namespace
    });
    let by = |is_kept: fn(&str) -> bool| {
        let mut labels = workload.labels.clone();
        labels.retain(|key, _| is_kept(key));
        let has_all = |other: &&Workload| {
            labels.iter().all(|(key, value)| other.labels.get(key) == Some(value))
        };
        let also_selects = neighbours.clone().find(has_all).map(|other| other.name.clone());
        (!labels.is_empty()).then_some(Selection { labels, also_selects })
    };
    let usual = by(|key| USUAL.contains(&key)).filter(|selection| selection.also_selects.is_none());
    usual.or_else(|| by(|key| !CHANGING.iter().any(|word| key.contains(word))))
}
