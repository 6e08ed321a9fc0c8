//! What the OutboundPolicies that select one pod add up to.
//!
//! Most pods are selected by the same few policies. So a caller that has many pods uses [`PolicySet`] as a key,
//! and merges each set once.

use std::{
    hash::{Hash, Hasher},
    sync::Arc,
};

use rhumb_policy::IpSet;

use crate::{
    config::Config,
    name::{Name, Uid},
    object::OutboundPolicy,
    snapshot::Snapshot,
};

/// The policies that select a pod. Two that share their policies' memory are compared without reading them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PolicySet(Vec<Arc<OutboundPolicy>>);

/// A [`PolicySet`], merged. Every field but `excluded` is inside the Service ranges that have aliases.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodPolicy {
    /// Every address that is excluded.
    pub excluded: IpSet,
    /// The excluded addresses that have to go past kube-proxy.
    pub bypass: IpSet,
    /// The outside hosts that see the pod's own address.
    pub keep_address: IpSet,
    /// The outside hosts that may be cloaked.
    pub cloak: IpSet,
    /// Whether an address or a name can lead out of the cluster from inside a Service range.
    pub has_overlap_rule: bool,
    /// The [digest](PolicySet::digest) of `excluded`.
    pub digest: Option<String>,
}

impl PolicySet {
    /// With no pod, it is the policies that apply to all.
    pub fn of(config: &Config, snapshot: &Snapshot, pod: Option<&Name>) -> Self {
        Self(config.policies_for(snapshot, pod).cloned().collect())
    }

    /// The result depends only on the policies, and on the config's settings and aliases.
    pub fn merge(&self, config: &Config) -> PodPolicy {
        let aliased: IpSet = config.aliases.iter().map(|range| range.real).collect();
        let each: Vec<_> = self.0.iter().map(|policy| policy.spec.excluded()).collect();
        // What the policies that pass a test can reach. A name can lead to any address of the range.
        let reach = |is_for_all: bool, counts: fn(&OutboundPolicy) -> bool| {
            let policies = || self.0.iter().zip(&each).filter(|(policy, _)| counts(policy));
            if is_for_all || policies().any(|(policy, _)| !policy.spec.external_domains.is_empty())
            {
                return aliased.clone();
            }
            IpSet::union_of(policies().map(|(_, excluded)| excluded.clone())).intersection(&aliased)
        };
        let excluded = IpSet::union_of(each.iter().cloned());
        let bypass = excluded.intersection(&aliased);
        let has_domains = self.0.iter().any(|policy| !policy.spec.external_domains.is_empty());
        PodPolicy {
            keep_address: reach(config.settings.keep_pod_address, |policy| {
                policy.spec.keep_pod_address
            }),
            cloak: reach(config.settings.cloak, |policy| policy.spec.cloak),
            has_overlap_rule: !bypass.is_empty() || (has_domains && !aliased.is_empty()),
            digest: digest(&excluded),
            excluded,
            bypass,
        }
    }

    /// A short text that differs whenever the excluded addresses do. None if there are none.
    pub fn digest(&self) -> Option<String> {
        digest(&IpSet::union_of(self.0.iter().map(|policy| policy.spec.excluded())))
    }
}

impl Hash for PolicySet {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.iter().for_each(|policy| policy.name.hash(state));
    }
}

fn digest(excluded: &IpSet) -> Option<String> {
    let ranges = excluded.ranges().map(|range| format!("{}-{} ", range.start(), range.end()));
    let text: String = ranges.collect();
    (!text.is_empty()).then(|| format!("{:016x}", Uid::from(text.as_str()).0))
}
