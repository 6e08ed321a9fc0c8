//! The names that pods have looked up and that led to a Service which they do not name.
//!
//! The workers notice them in DNS answers. Each is logged once, listed by `rhumb status`, and becomes an
//! Event on its Service.

use rhumb_dataplane::ClusterState;
use rhumb_destination::{Collision, DnsRewrite, Snapshot};

use crate::reconcile::pods::PodSet;

/// A wildcard record can give one ClusterIP endless names.
const MAX_PER_ADDRESS: usize = 8;
const MAX_COLLISIONS: usize = 256;

/// The collisions that the operator has been told of.
#[derive(Default)]
pub(crate) struct Collisions(Vec<Collision>);

impl Collisions {
    pub(crate) fn all(&self) -> &[Collision] {
        &self.0
    }

    /// Those that some enrolled pod would still meet.
    pub(crate) fn current<'a>(
        &'a self,
        cluster: &'a ClusterState,
        pods: &'a PodSet,
    ) -> impl Iterator<Item = &'a Collision> {
        self.0.iter().filter(|collision| is_current(collision, cluster, pods))
    }

    /// Adds and logs a collision if it is new and there is room, and says whether it did.
    pub(crate) fn record(
        &mut self,
        collision: Collision,
        cluster: &ClusterState,
        pods: &PodSet,
    ) -> bool {
        if self.0.contains(&collision) {
            return false;
        }
        if !self.has_room_for(&collision) {
            self.forget_fixed(cluster, pods);
        }
        if !self.has_room_for(&collision) {
            return false;
        }
        tracing::warn!("{collision}");
        self.0.push(collision);
        true
    }

    /// Forgets the collisions that a policy, or the deletion of a Service, has put right.
    pub(crate) fn forget_fixed(&mut self, cluster: &ClusterState, pods: &PodSet) {
        // With no pod to check by, nothing is known to be right, and each Job would report it anew.
        if pods.enrolled().next().is_some() {
            self.0.retain(|collision| is_current(collision, cluster, pods));
        }
    }

    /// Whether the Service of any collision no longer has its address, so that [`Self::forget_fixed`] is due.
    pub(crate) fn has_lost_service(&self, snapshot: &Snapshot, pods: &PodSet) -> bool {
        let is_lost = |collision: &Collision| snapshot.service_at(collision.address).is_none();
        self.0.iter().any(is_lost) && pods.enrolled().next().is_some()
    }

    fn has_room_for(&self, collision: &Collision) -> bool {
        let alike = self.0.iter().filter(|known| known.address == collision.address).count();
        alike < MAX_PER_ADDRESS && self.0.len() < MAX_COLLISIONS
    }
}

fn is_current(
    Collision { name, address, .. }: &Collision,
    cluster: &ClusterState,
    pods: &PodSet,
) -> bool {
    pods.enrolled().any(|pod| {
        let rewrite = cluster.resolver(Some(pod)).classify_record(name.as_str(), *address);
        matches!(rewrite, DnsRewrite::Collision(_))
    })
}
