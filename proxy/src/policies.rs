//! Merges each pod's OutboundPolicies, once for all the pods that have the same ones.
//!
//! [`crate::cache`] calls it when the policies or the node's pods have changed. A set of policies that is as it
//! was keeps its result, so the pods' plans can be seen to be unchanged without reading them.

use std::{collections::HashMap, net::IpAddr, sync::Arc};

use rhumb_dataplane::PodPolicies;
use rhumb_destination::{Config, Name, PodPolicy, PolicySet, Snapshot};
use rhumb_policy::IpSet;

#[derive(Default)]
pub(crate) struct PolicyCache {
    /// What the rest was made from.
    config: Arc<Config>,
    merged: HashMap<PolicySet, Arc<PodPolicy>>,
    /// What any policy excludes, whether or not it selects a pod of this node.
    excluded: IpSet,
}

impl PolicyCache {
    pub(crate) fn refresh<'a>(
        &mut self,
        config: &Arc<Config>,
        snapshot: &Snapshot,
        pods: impl Iterator<Item = &'a Name>,
    ) -> PodPolicies {
        if (&config.settings, &config.aliases) != (&self.config.settings, &self.config.aliases) {
            self.merged.clear();
        }
        if config.policies != self.config.policies {
            self.excluded =
                IpSet::union_of(config.policies.iter().map(|policy| policy.spec.excluded()));
        }
        self.config = config.clone();
        let mut earlier = std::mem::take(&mut self.merged);
        let merge = |pod: &Name| {
            let set = PolicySet::of(config, snapshot, Some(pod));
            let policy = self.merged.entry(set).or_insert_with_key(|set| {
                earlier.remove(set).unwrap_or_else(|| set.merge(config).into())
            });
            (pod.clone(), policy.clone())
        };
        pods.map(merge).collect()
    }

    /// Whether any policy excludes the address.
    pub(crate) fn excludes(&self, address: IpAddr) -> bool {
        self.excluded.contains(address)
    }

    /// Whether any pod's flows may be cloaked.
    pub(crate) fn has_cloak(&self) -> bool {
        self.merged.values().any(|policy| !policy.cloak.is_empty())
    }
}
