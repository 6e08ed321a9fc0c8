//! The cluster as the workers see it.
//!
//! The control loop publishes a new one after each update. Workers need it for DNS lookups, for calls
//! to a pod's own address, and for taps. A call to a Service needs only the [`crate::ServiceTable`].

use std::sync::Arc;

use rhumb_destination_core::{Config, Name, Resolver, Snapshot};

/// The cluster and the policy in force. A clone takes constant time.
#[derive(Clone, Default)]
pub struct ClusterState {
    /// The cluster's objects.
    pub snapshot: Snapshot,
    /// The policy in force.
    pub config: Arc<Config>,
}

impl ClusterState {
    /// The view of DNS that a pod has. With no pod, only policies with no selector apply.
    pub fn resolver<'a>(&'a self, pod: Option<&'a Name>) -> Resolver<'a> {
        Resolver { snapshot: &self.snapshot, config: &self.config, pod }
    }
}
