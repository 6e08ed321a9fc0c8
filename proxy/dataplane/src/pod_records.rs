//! What is kept of each pod for as long as it has any traffic: its quota and its certificate.
//!
//! A pod that leaves the mesh and comes back while it still has connections keeps its record. The metrics list
//! the pods from here.

use std::sync::{Arc, Mutex, Weak};

use rhumb_destination_core::Name;

use crate::{
    identity::store::TlsState,
    quota::{NodeQuota, PodQuota},
    sync::lock,
};

/// The records of a node's pods.
pub struct PodRecords {
    /// The room that they share.
    pub quota: Arc<NodeQuota>,
    pods: Mutex<Vec<Weak<PodRecord>>>,
}

pub(crate) struct PodRecord {
    /// Its network namespace, which tells it from a later pod of the same name.
    netns: u64,
    pub(crate) quota: Arc<PodQuota>,
    pub(crate) tls: Arc<TlsState>,
}

impl PodRecords {
    /// With no pod yet.
    pub fn new(quota: Arc<NodeQuota>) -> Arc<Self> {
        Arc::new(Self { quota, pods: Mutex::default() })
    }

    pub(crate) fn of(&self, pod: &Name, netns: u64) -> Arc<PodRecord> {
        let is_same = |record: &Arc<PodRecord>| (&record.quota.pod, record.netns) == (pod, netns);
        self.all().into_iter().find(is_same).unwrap_or_else(|| {
            let quota = PodQuota::new(pod.clone(), self.quota.clone());
            let record =
                Arc::new(PodRecord { netns, quota, tls: TlsState::new(pod.clone()).into() });
            let mut pods = lock(&self.pods);
            pods.retain(|other| other.upgrade().is_some_and(|other| other.quota.pod != *pod));
            pods.push(Arc::downgrade(&record));
            record
        })
    }

    pub(crate) fn all(&self) -> Vec<Arc<PodRecord>> {
        lock(&self.pods).iter().filter_map(Weak::upgrade).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_is_shared_while_it_is_held_and_listed_no_longer() {
        let records = PodRecords::new(NodeQuota::new(1000, 1000));
        let [first, again] = [(); 2].map(|()| records.of(&"a/a".into(), 0));
        assert!(Arc::ptr_eq(&first, &again));
        drop((first, again));
        assert!(records.all().is_empty());
    }
}
