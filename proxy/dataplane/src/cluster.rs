//! The cluster as the workers see it.
//!
//! The control loop publishes a new one after each update. Workers need it for DNS lookups, for calls to a pod's own
//! address, for routes' backends, and for taps. Any other call to a Service needs only the [`crate::ServiceTable`].

use std::{collections::BTreeMap, sync::Arc};

use rhumb_destination_core::{Config, Name, PodPolicy, Resolver, Snapshot};

/// The merged policy of each pod of the node.
pub type PodPolicies = BTreeMap<Name, Arc<PodPolicy>>;

/// The cluster and the policy in force. A clone takes constant time.
#[derive(Clone, Default)]
pub struct ClusterState {
    /// The cluster's objects.
    pub snapshot: Snapshot,
    /// The policy in force.
    pub config: Arc<Config>,
    /// What that comes to for each pod, so that no worker has to work it out.
    pub policies: Arc<PodPolicies>,
}

impl ClusterState {
    /// The view of DNS that a pod has. With no pod, only policies with no selector apply.
    pub fn resolver<'a>(&'a self, pod: Option<&'a Name>) -> Resolver<'a> {
        Resolver { snapshot: &self.snapshot, config: &self.config, pod }
    }
}
